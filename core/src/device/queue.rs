//! The work that waits for a device, in the order in which it was asked for.
//!
//! The queue owns the work, and a caller holds only a [`Ticket`]. Polling any ticket moves the work at
//! the front along, whoever asked for that. So a future that is left pending holds nothing up.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use futures::{FutureExt, channel::oneshot};

use crate::{BoxFuture, Shareable, base::lock, executor::Controls};

pub(super) struct Queue {
    tasks: Mutex<Tasks>,
    waiters: Arc<Waiters>,
    controls: Arc<Controls>,
}

#[derive(Default)]
struct Tasks {
    /// Each with its number. The first is `None` while a thread polls it.
    list: VecDeque<(u64, Option<BoxFuture<'static, ()>>)>,
    issued: u64,
}

/// What the work at the front wakes. It cannot know which of them will answer, so it wakes all.
#[derive(Default)]
struct Waiters(Mutex<Sleepers>);

#[derive(Default)]
struct Sleepers {
    /// Each with the number of its ticket.
    list: Vec<(u64, Waker)>,
    wakes: u64,
}

impl Waiters {
    /// Returns how often they were woken so far.
    fn add(&self, ticket: u64, waker: &Waker) -> u64 {
        let mut sleepers = lock(&self.0);
        sleepers.list.retain(|it| it.0 != ticket);
        sleepers.list.push((ticket, waker.clone()));
        sleepers.wakes
    }

    fn remove(&self, ticket: u64) {
        lock(&self.0).list.retain(|it| it.0 != ticket);
    }

    fn wake_all(&self) {
        let mut sleepers = lock(&self.0);
        sleepers.wakes += 1;
        let list = std::mem::take(&mut sleepers.list);
        drop(sleepers);
        list.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

/// The outcome of queued work. Dropping it withdraws the work, unless that has begun to overwrite
/// tensors, or another thread is running it: then it goes on with the next ticket that is polled.
pub(crate) struct Ticket<'a, T> {
    queue: &'a Queue,
    number: u64,
    outcome: oneshot::Receiver<std::thread::Result<T>>,
}

impl Queue {
    pub fn new(controls: Arc<Controls>) -> Self {
        Self { tasks: Mutex::default(), waiters: Arc::default(), controls }
    }

    /// `work` must not hold the device, which would then own itself.
    pub fn push<T: Shareable + 'static>(&self, work: BoxFuture<'static, T>) -> Ticket<'_, T> {
        let (sender, outcome) = oneshot::channel();
        // A panic, as in a custom op, is for the caller and not for whoever happens to poll.
        let task = AssertUnwindSafe(work).catch_unwind().map(|it| drop(sender.send(it)));
        let mut tasks = lock(&self.tasks);
        tasks.issued += 1;
        let number = tasks.issued;
        tasks.list.push_back((number, Some(Box::pin(task))));
        Ticket { queue: self, number, outcome }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.tasks).list.is_empty()
    }

    /// Polls the work at the front until that of a ticket is done.
    fn advance_to(&self, ticket: u64, waker: &Waker) -> Poll<()> {
        loop {
            let wakes = self.waiters.add(ticket, waker);
            let front = match lock(&self.tasks).list.front_mut() {
                Some((number, task)) if *number <= ticket => task.take(),
                _ => return Poll::Ready(()),
            };
            let Some(mut task) = front else { return Poll::Pending };
            let for_all = Waker::from(self.waiters.clone());
            if task.as_mut().poll(&mut Context::from_waker(&for_all)).is_pending() {
                lock(&self.tasks).list[0].1 = Some(task);
                // Those who were woken meanwhile may have found it taken, and gone back to sleep.
                if lock(&self.waiters.0).wakes != wakes {
                    self.waiters.wake_all();
                }
                return Poll::Pending;
            }
            drop(task);
            lock(&self.tasks).list.pop_front();
            self.waiters.remove(ticket);
            self.waiters.wake_all();
        }
    }

    fn withdraw(&self, ticket: u64) {
        self.waiters.remove(ticket);
        let mut tasks = lock(&self.tasks);
        let Some(at) = tasks.list.iter().position(|it| it.0 == ticket) else { return };
        if at == 0 && (tasks.list[0].1.is_none() || self.controls.is_overwriting()) {
            return;
        }
        let task = tasks.list.remove(at);
        drop(tasks);
        drop(task);
        self.waiters.wake_all();
    }
}

impl<T> Future for Ticket<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<T> {
        std::task::ready!(self.queue.advance_to(self.number, task.waker()));
        let Ok(Some(outcome)) = self.outcome.try_recv() else {
            unreachable!("work leaves its outcome before it leaves the queue")
        };
        Poll::Ready(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<T> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        self.queue.withdraw(self.number);
    }
}
