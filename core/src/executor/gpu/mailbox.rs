//! Small buffers that each carry one read. A read owns its buffer until it has arrived, so it needs
//! nothing of the queue meanwhile, and later work can be submitted behind it.

use std::sync::{Arc, Mutex};

use wgpu::{Buffer, BufferUsages, MapMode, SubmissionIndex};

use super::{
    budget::{MAILBOX_BYTES, MAILBOXES},
    context::Context,
    mappable::Mappable,
};
use crate::{Result, base::lock, executor::Delivery};

/// Those that no read has.
#[derive(Clone)]
pub(super) struct Mailboxes(Arc<Mutex<Vec<Mappable>>>);

/// Dropping it gives it back, even if its bytes are still on their way.
pub(super) struct Mailbox {
    mappable: Option<Mappable>,
    others: Mailboxes,
}

impl Mailboxes {
    pub async fn new(context: &Context) -> Result<Self> {
        let wanted = [(MAILBOX_BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST); MAILBOXES];
        let all = context.create_buffers(&wanted).await?.into_iter().map(Mappable::new);
        Ok(Self(Arc::new(Mutex::new(all.collect()))))
    }

    /// An empty one, unless all are taken.
    pub async fn take(&self, context: &Context) -> Result<Option<Mailbox>> {
        let Some(mappable) = lock(&self.0).pop() else { return Ok(None) };
        let mut mailbox = Mailbox { mappable: Some(mappable), others: self.clone() };
        if mailbox.mappable().is_mapping() {
            mailbox.mappable().finish_mapping(context).await?;
            context.guarded(|| mailbox.buffer().unmap());
        }
        Ok(Some(mailbox))
    }
}

impl Mailbox {
    fn mappable(&mut self) -> &mut Mappable {
        self.mappable.as_mut().expect("it has one until it is dropped")
    }

    pub fn buffer(&mut self) -> &Buffer {
        &self.mappable().buffer
    }

    /// Call it once parts of these lengths are submitted to it, each padded to whole words.
    pub fn send_off(
        mut self,
        context: &Arc<Context>,
        lengths: Vec<usize>,
        submit: Option<SubmissionIndex>,
    ) -> Delivery {
        let bytes = lengths.iter().map(|it| it.next_multiple_of(4) as u64).sum();
        context.guarded(|| self.mappable().start_mapping(MapMode::Read, bytes, submit));
        let (verdicts, context) = (context.settle(), context.clone());
        Delivery(Mutex::new(Box::pin(async move {
            verdicts.await?;
            self.mappable().finish_mapping(&context).await?;
            let view = self.buffer().get_mapped_range(..bytes).map_err(|it| context.fail(it))?;
            let (mut data, mut start) = (Vec::new(), 0);
            for length in lengths {
                data.extend_from_slice(&view[start..start + length]);
                start += length.next_multiple_of(4);
            }
            drop(view);
            context.guarded(|| self.buffer().unmap());
            context.check().map(|()| data)
        })))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // It is taken last, by when a read that was dropped has most likely arrived.
        self.mappable.take().into_iter().for_each(|it| lock(&self.others.0).insert(0, it));
    }
}
