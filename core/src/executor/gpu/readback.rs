//! A fixed ring of buffers through which data leaves the GPU. Reads are one stream of bytes, so a
//! buffer carries many small ones, or a part of a large one.

use std::collections::VecDeque;

use wgpu::{Buffer, BufferUsages, MapMode, SubmissionIndex};

use super::{budget::READBACK_BUFFERS, context::Context, mappable::Mappable};
use crate::{Result, storage::reserved};

pub(super) struct Readback {
    /// Each with the bytes that it carries. The first is the next to be filled, and so the oldest
    /// of those that are being mapped.
    ring: Vec<(Mappable, u64)>,
    /// What has arrived of each read, and its length without padding.
    reads: VecDeque<(Vec<u8>, usize)>,
}

impl Readback {
    pub async fn new(context: &Context, bytes: u64) -> Result<Self> {
        let wanted = [(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST); READBACK_BUFFERS];
        let ring = context.create_buffers(&wanted).await?.into_iter();
        Ok(Self { ring: ring.map(|it| (Mappable::new(it), 0)).collect(), reads: VecDeque::new() })
    }

    pub fn clear(&mut self) {
        self.reads.clear();
        self.ring.iter_mut().for_each(|(_, filled)| *filled = 0);
    }

    pub fn expect(&mut self, bytes: u64) -> Result<()> {
        self.reads.push_back((reserved(bytes.next_multiple_of(4))?, bytes as usize));
        Ok(())
    }

    /// Where up to `bytes` more of the stream go, and how many fit there.
    pub async fn place(&mut self, context: &Context, bytes: u64) -> Result<(Buffer, u64, u64)> {
        self.empty(context, 0).await?;
        let (Mappable { buffer, .. }, filled) = &mut self.ring[0];
        let bytes = bytes.min(buffer.size() - *filled);
        *filled += bytes;
        Ok((buffer.clone(), *filled - bytes, bytes))
    }

    /// Call it once the copies to the buffer that is being filled are submitted.
    pub fn send_off(&mut self, context: &Context, submit: Option<SubmissionIndex>) {
        let (mappable, filled) = &mut self.ring[0];
        context.guarded(|| mappable.start_mapping(MapMode::Read, *filled, submit));
        self.ring.rotate_left(1);
    }

    /// The oldest read, if it is whole.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        let (mut data, len) = self.reads.pop_front_if(|(data, len)| data.len() >= *len)?;
        data.truncate(len);
        Some(data)
    }

    pub fn is_idle(&self) -> bool {
        self.reads.is_empty()
    }

    /// Waits for the oldest buffer that was sent off, and says whether there was one.
    pub async fn receive(&mut self, context: &Context) -> Result<bool> {
        let Some(at) = self.ring.iter().position(|it| it.0.is_mapping()) else { return Ok(false) };
        self.empty(context, at).await.map(|()| true)
    }

    async fn empty(&mut self, context: &Context, at: usize) -> Result<()> {
        let (mappable, filled) = &mut self.ring[at];
        if !mappable.is_mapping() {
            return Ok(());
        }
        mappable.finish_mapping(context).await?;
        if *filled > 0 {
            let view =
                mappable.buffer.get_mapped_range(..*filled).map_err(|it| context.fail(it))?;
            let (mut start, end) = (0, std::mem::take(filled) as usize);
            for (data, len) in &mut self.reads {
                let bytes = (len.next_multiple_of(4) - data.len()).min(end - start);
                append(data, &view, start..start + bytes);
                start += bytes;
            }
        }
        context.guarded(|| mappable.buffer.unmap());
        Ok(())
    }
}

#[cfg(not(target_arch = "wasm32"))]
fn append(data: &mut Vec<u8>, view: &wgpu::BufferView, range: std::ops::Range<usize>) {
    data.extend_from_slice(&view[range]);
}

/// As a slice, the view would be copied into wasm memory first.
#[cfg(target_arch = "wasm32")]
fn append(data: &mut Vec<u8>, view: &wgpu::BufferView, range: std::ops::Range<usize>) {
    let start = data.len();
    data.resize(start + range.len(), 0);
    view.as_uint8array().subarray(range.start as u32, range.end as u32).copy_to(&mut data[start..]);
}
