//! A fixed ring of mapped buffers, through which data reaches the GPU.
//!
//! `Queue::write_buffer` would allocate staging memory that the budget cannot see, and loses the
//! device if that fails.

use rayon::prelude::*;
use wgpu::{Buffer, BufferUsages, BufferViewMut, MapMode, SubmissionIndex};

use super::{budget::STAGING_BUFFERS, context::Context, mappable::Mappable};
use crate::{Result, executor::cpu::parallel::on_pool};

/// One thread copies a fraction of what the bus carries, so each takes a part of about so many bytes.
const BYTES_PER_THREAD: usize = 512 << 10;

/// Writes data at a place in a view, and zeros from its end to that of the view.
pub(super) fn fill(view: &mut BufferViewMut, at: usize, data: &[u8]) {
    let (mut to, mut padding) = view.slice(at..).split_at(data.len());
    padding.fill(0);
    if data.len() < 2 * BYTES_PER_THREAD {
        return to.copy_from_slice(data);
    }
    let mut parts = Vec::new();
    for from in data.chunks(BYTES_PER_THREAD) {
        let part;
        (part, to) = to.split_at(from.len());
        parts.push((part, from));
    }
    on_pool(|| parts.into_par_iter().for_each(|(mut to, from)| to.copy_from_slice(from)));
}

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
        fill(&mut view.map_err(|error| context.fail(error))?, 0, data);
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
