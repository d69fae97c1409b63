//! How data reaches the GPU in a browser.
//!
//! Mapping costs two more copies there, and a mapped range throws once the device is destroyed. So
//! `write_buffer` fills one buffer, from which commands copy in their turn. The browser's own copies
//! take the place of the rest of the ring, and are bounded by waiting for earlier submits.

use std::collections::VecDeque;

use futures::channel::oneshot;
use wgpu::{Buffer, BufferUsages, SubmissionIndex};

use super::{budget::STAGING_BUFFERS, context::Context};
use crate::Result;

/// A page that reads nothing would otherwise queue work without end.
const MAX_SUBMITS_IN_FLIGHT: usize = 32;

pub(super) struct Staging {
    buffer: Buffer,
    /// The bytes of the submit that is being put together.
    written: u64,
    /// For each submit that may not be done, its bytes and the news that it is.
    in_flight: VecDeque<(u64, oneshot::Receiver<()>)>,
}

impl Staging {
    pub async fn new(context: &Context, bytes: u64) -> Result<Self> {
        let wanted = [(bytes, BufferUsages::COPY_DST | BufferUsages::COPY_SRC)];
        let buffer = context.create_buffers(&wanted).await?.remove(0);
        Ok(Self { buffer, written: 0, in_flight: VecDeque::new() })
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// `at` is a multiple of eight, and the data is padded with zeros to a multiple of four.
    pub async fn write(&mut self, context: &Context, at: u64, data: &[u8]) -> Result<()> {
        self.written += data.len() as u64;
        let room = (STAGING_BUFFERS as u64 - 1) * self.buffer.size();
        loop {
            let bytes = self.written + self.in_flight.iter().map(|it| it.0).sum::<u64>();
            let is_crowded = bytes > room || self.in_flight.len() >= MAX_SUBMITS_IN_FLIGHT;
            let Some((_, is_done)) = self.in_flight.front_mut().filter(|_| is_crowded) else {
                break;
            };
            let _ = is_done.await;
            self.in_flight.pop_front();
        }
        let (words, rest) = data.split_at(data.len() / 4 * 4);
        // These calls cannot fail, and so need no error scope.
        context.queue.write_buffer(&self.buffer, at, words);
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            context.queue.write_buffer(&self.buffer, at + words.len() as u64, &last);
        }
        Ok(())
    }

    pub fn before_submit(&self) {}

    pub fn after_submit(&mut self, context: &Context, _: Option<SubmissionIndex>) {
        let (done, is_done) = oneshot::channel();
        context.queue.on_submitted_work_done(move || done.send(()).unwrap_or_default());
        self.in_flight.push_back((std::mem::take(&mut self.written), is_done));
    }
}
