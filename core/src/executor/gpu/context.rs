//! The wgpu device, its errors, and waiting for it without blocking.

use std::sync::{Arc, Mutex};

use futures::{FutureExt, future::Shared};
use web_time::Instant;
use wgpu::{Buffer, BufferUsages, ErrorFilter, SubmissionIndex};

use crate::{BoxFuture, ByteSize, Error, ErrorKind, Result, base::lock};

type Verdict = BoxFuture<'static, Option<wgpu::Error>>;

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// If not, it is an app's, and so are its handlers.
    pub is_ours: bool,
    /// The first failure. It is kept for good: after one, any buffer may hold anything.
    fault: Arc<Mutex<Option<Failure>>>,
    /// Each records the verdicts of some error scopes, which a browser gives late. Several reads may
    /// wait for one.
    verdicts: Mutex<Vec<Shared<BoxFuture<'static, ()>>>>,
    #[cfg(not(target_arch = "wasm32"))]
    poller: super::poller::Poller,
}

struct Failure {
    error: Error,
    /// It was not our doing, so a new device may well work.
    is_loss: bool,
}

fn record(fault: &Mutex<Option<Failure>>, message: String, is_loss: bool) -> Error {
    let error = ErrorKind::Device(message).into();
    lock(fault).get_or_insert(Failure { error, is_loss }).error.clone()
}

fn first_failure(fault: &Mutex<Option<Failure>>) -> Result<()> {
    lock(fault).as_ref().map_or(Ok(()), |failure| Err(failure.error.clone()))
}

fn record_error(fault: &Mutex<Option<Failure>>, error: &wgpu::Error) {
    record(fault, error.to_string(), !matches!(error, wgpu::Error::Validation { .. }));
}

impl Context {
    pub fn owning(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let mut context = Self::borrowing(device, queue)?;
        context.is_ours = true;
        let (on_loss, on_error) = (context.fault.clone(), context.fault.clone());
        context.device.set_device_lost_callback(move |_, why| {
            record(&on_loss, format!("it was lost: {why}"), true);
        });
        context.device.on_uncaptured_error(Arc::new(move |error| record_error(&on_error, &error)));
        Ok(context)
    }

    /// Its errors are seen through scopes alone, and its loss when a buffer cannot be mapped.
    pub fn borrowing(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Ok(Self {
            #[cfg(not(target_arch = "wasm32"))]
            poller: super::poller::Poller::start(device.clone())?,
            device,
            queue,
            is_ours: false,
            fault: Arc::default(),
            verdicts: Mutex::default(),
        })
    }

    /// Makes wgpu calls, and hands over the verdicts on them.
    fn scoped<T>(&self, calls: impl FnOnce() -> T) -> (T, [Verdict; 3]) {
        let filters = [ErrorFilter::Validation, ErrorFilter::OutOfMemory, ErrorFilter::Internal];
        let [outer, middle, inner] = filters.map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        (value, [inner, middle, outer].map(|scope| Box::pin(scope.pop()) as Verdict))
    }

    /// Makes wgpu calls, and keeps their errors for [`Self::check`] and [`Self::settle`].
    pub fn guarded<T>(&self, calls: impl FnOnce() -> T) -> T {
        let (value, verdicts) = self.scoped(calls);
        let fault = self.fault.clone();
        let mut recorded: BoxFuture<'static, ()> = Box::pin(async move {
            for verdict in verdicts {
                verdict.await.iter().for_each(|error| record_error(&fault, error));
            }
        });
        if (&mut recorded).now_or_never().is_none() {
            lock(&self.verdicts).push(recorded.shared());
        }
        value
    }

    /// Makes wgpu calls that may fail with no harm done.
    pub async fn attempt<T>(&self, calls: impl FnOnce() -> T) -> Result<T, String> {
        let (value, verdicts) = self.scoped(calls);
        for verdict in verdicts {
            if let Some(error) = verdict.await {
                return Err(error.to_string());
            }
        }
        Ok(value)
    }

    /// Returns any failure that is known by now.
    pub fn check(&self) -> Result<()> {
        lock(&self.verdicts).retain(|verdict| verdict.clone().now_or_never().is_none());
        first_failure(&self.fault)
    }

    pub fn is_lost(&self) -> bool {
        lock(&self.fault).as_ref().is_some_and(|failure| failure.is_loss)
    }

    /// Waits for every verdict on the calls so far. Data may reach the user only after this.
    pub fn settle(&self) -> impl Future<Output = Result<()>> + use<> {
        let (verdicts, fault) = (lock(&self.verdicts).clone(), self.fault.clone());
        async move {
            for verdict in verdicts {
                verdict.await;
            }
            first_failure(&fault)
        }
    }

    /// Records a failure that was seen elsewhere, and returns the first one.
    pub fn fail(&self, message: impl ToString) -> Error {
        let _ = self.check();
        record(&self.fault, message.to_string(), true)
    }

    /// Creates buffers of these sizes and usages, or none. A failed allocation leaves the device
    /// usable, so it is not kept as a fault.
    pub async fn create_buffers(&self, wanted: &[(u64, BufferUsages)]) -> Result<Vec<Buffer>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let create = |&(size, usage): &(u64, BufferUsages)| {
            let mapped_at_creation = usage == BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            let descriptor =
                wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
            self.device.create_buffer(&descriptor)
        };
        // One scope for all, since each verdict is a round trip in a browser.
        let (buffers, verdict): (Vec<_>, _) = self.guarded(|| {
            let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
            (wanted.iter().map(create).collect(), scope.pop())
        });
        if verdict.await.is_none() {
            return Ok(buffers);
        }
        buffers.iter().for_each(Buffer::destroy);
        let bytes = ByteSize(wanted.iter().map(|(size, _)| size).sum());
        Err(ErrorKind::OutOfMemory(format!("the GPU has no room for {bytes} more")).into())
    }

    pub fn destroy(&self) {
        record(&self.fault, "it was destroyed".into(), false);
        if self.is_ours {
            self.device.destroy();
        }
    }

    /// Lets the callbacks of a submit fire, or with `None` those of all submits.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn drive(&self, submit: Option<SubmissionIndex>) -> Result<()> {
        self.poller.wait(submit).await.map_err(|message| self.fail(message))
    }

    /// A browser's event loop fires the callbacks by itself.
    #[cfg(target_arch = "wasm32")]
    pub async fn drive(&self, _submit: Option<SubmissionIndex>) -> Result<()> {
        Ok(())
    }

    /// Waits for all submitted work, after which destroyed buffers are really gone. Says when it
    /// ended, which may be long before this future is polled.
    pub async fn wait_until_idle(&self) -> Result<Instant> {
        let (done, is_done) = futures::channel::oneshot::channel();
        self.queue.on_submitted_work_done(move || done.send(Instant::now()).unwrap_or_default());
        self.drive(None).await?;
        let ended = is_done.await.map_err(|_| self.fail("it dropped its queue"))?;
        self.settle().await.map(|()| ended)
    }
}

/// A browser would keep the device until its collector runs.
#[cfg(target_arch = "wasm32")]
impl Drop for Context {
    fn drop(&mut self) {
        self.destroy();
    }
}
