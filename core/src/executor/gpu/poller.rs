//! Native wgpu makes progress only while a thread blocks in `poll`. That thread is ours, so that
//! the caller's async runtime is never stalled.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
    thread::JoinHandle,
};

use futures::channel::oneshot;
use wgpu::{PollType, SubmissionIndex};

use crate::{ErrorKind, Result};

type Request = (Option<SubmissionIndex>, oneshot::Sender<Result<(), String>>);

pub(super) struct Poller(Option<(mpsc::Sender<Request>, JoinHandle<()>)>);

impl Poller {
    pub fn start(device: wgpu::Device) -> Result<Self> {
        let (requests, inbox) = mpsc::channel::<Request>();
        let serve = move || {
            for (submission_index, reply) in inbox {
                let poll = || device.poll(PollType::Wait { submission_index, timeout: None });
                // wgpu panics if the device is lost during the wait.
                let _ = reply.send(match catch_unwind(AssertUnwindSafe(poll)) {
                    Ok(outcome) => outcome.map(drop).map_err(|error| error.to_string()),
                    Err(_) => Err("it was lost".into()),
                });
            }
        };
        let thread = std::thread::Builder::new().name("coracle-poll".into()).spawn(serve);
        let thread =
            thread.map_err(|error| ErrorKind::Device(format!("no thread to poll it: {error}")))?;
        Ok(Self(Some((requests, thread))))
    }

    pub async fn wait(&self, submit: Option<SubmissionIndex>) -> Result<(), String> {
        let (reply, outcome) = oneshot::channel();
        if let Some((requests, _)) = &self.0 {
            let _ = requests.send((submit, reply));
        }
        outcome.await.unwrap_or_else(|_| Err("its polling thread has stopped".into()))
    }
}

impl Drop for Poller {
    /// If the thread outlived us, it could be closing the device while the process exits and
    /// unloads the driver.
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.0.take() {
            drop(requests);
            if thread.thread().id() != std::thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}
