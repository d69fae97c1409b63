//! On unified memory, the host writes large uploads straight into their buffers.
//!
//! Reads still go through the readback ring: memory that the host may write is write-combined, and
//! reading that takes far longer than a copy on the GPU.

use futures::channel::oneshot;
use wgpu::{Buffer, BufferUsages, MapMode};

use super::{Context, Queue, staging::fill};
use crate::{Result, base::KIB};

/// Less is quicker to stage than to wait for its buffer.
pub(super) const MIN_BYTES: u64 = 256 * KIB;

pub(super) fn suits(data: &[u8], to: &Buffer) -> bool {
    data.len() as u64 >= MIN_BYTES && to.usage().contains(BufferUsages::MAP_WRITE)
}

/// Unmaps even if the future is dropped, since no submit may use a mapped buffer.
struct Mapped<'a>(&'a Buffer, &'a Context);

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        self.1.guarded(|| self.0.unmap());
    }
}

impl Queue {
    /// `at` is a multiple of four, and the data is padded with zeros to one.
    pub async fn write_directly(
        &mut self,
        context: &Context,
        data: &[u8],
        to: &Buffer,
        at: u64,
    ) -> Result<()> {
        self.submit(context).await?;
        let padded = data.len().next_multiple_of(4);
        let skipped = (at % wgpu::MAP_ALIGNMENT) as usize;
        let range = at - skipped as u64..at + padded as u64;
        let (sender, mut receiver) = oneshot::channel();
        let report = move |result| sender.send(result).unwrap_or_default();
        context.guarded(|| to.map_async(MapMode::Write, range.clone(), report));
        let _mapped = Mapped(to, context);
        // It waits no further than for the last submit that used this buffer.
        let mut outcome = None;
        for at in (0..self.recent_submits.len()).rev() {
            let submit = self.recent_submits[at].clone();
            if outcome.is_none() && (submit.is_some() || at == 0) {
                context.drive(submit).await?;
                outcome = receiver.try_recv().ok().flatten();
            }
        }
        let outcome = match outcome {
            Some(outcome) => outcome,
            // A later submit of the app's own drew from it.
            None => {
                context.drive(None).await?;
                receiver.await.unwrap_or(Err(wgpu::BufferAsyncError))
            }
        };
        outcome.map_err(|error| context.fail(error))?;
        fill(
            &mut to.get_mapped_range_mut(range).map_err(|error| context.fail(error))?,
            skipped,
            data,
        );
        Ok(())
    }
}
