//! A buffer that the host maps.

use futures::channel::oneshot;
use wgpu::{Buffer, BufferAsyncError, MapMode, SubmissionIndex};

use super::context::Context;
use crate::Result;

type Mapping = oneshot::Receiver<Result<(), BufferAsyncError>>;

pub(super) struct Mappable {
    pub buffer: Buffer,
    /// A map that was asked for, and the submit that it waits on.
    pending: Option<(Mapping, Option<SubmissionIndex>)>,
}

impl Mappable {
    pub fn new(buffer: Buffer) -> Self {
        Self { buffer, pending: None }
    }

    pub fn is_mapping(&self) -> bool {
        self.pending.is_some()
    }

    pub fn start_mapping(&mut self, mode: MapMode, bytes: u64, submit: Option<SubmissionIndex>) {
        let (sender, receiver) = oneshot::channel();
        self.buffer.map_async(mode, ..bytes, move |result| sender.send(result).unwrap_or_default());
        self.pending = Some((receiver, submit));
    }

    pub async fn finish_mapping(&mut self, context: &Context) -> Result<()> {
        let Some((receiver, submit)) = &mut self.pending else { return Ok(()) };
        let outcome = match receiver.try_recv() {
            Ok(Some(outcome)) => Ok(outcome),
            Ok(None) => {
                context.drive(submit.clone()).await?;
                receiver.await
            }
            Err(cancelled) => Err(cancelled),
        };
        self.pending = None;
        outcome.unwrap_or(Err(BufferAsyncError)).map_err(|error| context.fail(error))
    }
}

/// A browser would keep its memory until the collector runs.
impl Drop for Mappable {
    fn drop(&mut self) {
        self.buffer.destroy();
    }
}
