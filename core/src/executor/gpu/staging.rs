//! A fixed ring of mapped buffers, through which data reaches the GPU.
//!
//! `Queue::write_buffer` would allocate staging memory that the budget cannot see, and loses the
//! device if that fails.

use wgpu::{Buffer, BufferUsages, MapMode, SubmissionIndex};

use super::{budget::STAGING_BUFFERS, context::Context, mappable::Mappable};
use crate::Result;

/// The first is being filled.
pub(super) struct Staging(Vec<Mappable>);

impl Staging {
    pub async fn new(context: &Context, bytes: u64) -> Result<Self> {
        let wanted = [(bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC); STAGING_BUFFERS];
        Ok(Self(context.create_buffers(&wanted).await?.into_iter().map(Mappable::new).collect()))
    }

    /// The one that is being filled.
    pub fn buffer(&self) -> &Buffer {
        &self.0[0].buffer
    }

    /// `at` is a multiple of eight, and the data is padded with zeros to a multiple of four.
    pub async fn write(&mut self, context: &Context, at: u64, data: &[u8]) -> Result<()> {
        self.0[0].finish_mapping(context).await?;
        let padded = data.len().next_multiple_of(4);
        let view = self.buffer().get_mapped_range_mut(at..at + padded as u64);
        let mut view = view.map_err(|error| context.fail(error))?;
        view.slice(..data.len()).copy_from_slice(data);
        view.slice(data.len()..).copy_from_slice(&[0; 4][..padded - data.len()]);
        Ok(())
    }

    pub fn before_submit(&self) {
        self.buffer().unmap();
    }

    pub fn after_submit(&mut self, _: &Context, submit: Option<SubmissionIndex>) {
        let bytes = self.buffer().size();
        self.0[0].start_mapping(MapMode::Write, bytes, submit);
        self.0.rotate_left(1);
    }
}
