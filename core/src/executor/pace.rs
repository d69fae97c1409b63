//! Lets long work make way for an app's frames, and stop when it is cancelled.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use web_time::Instant;

use crate::{ErrorKind, Result, base::lock};

/// What a user may set while work runs.
#[derive(Default)]
pub(crate) struct Controls {
    refuses_work: AtomicBool,
    /// It holds for the work at hand, even if the device is resumed before that has noticed.
    is_cancelled: AtomicBool,
    /// The work at hand has begun to overwrite tensors, which would be lost if it stopped now.
    is_overwriting: AtomicBool,
    pub slice: Mutex<Option<Duration>>,
    /// Like a slice, but it leaves a GPU's queue as it is.
    pub longest_turn: Mutex<Option<Duration>>,
    /// When the work last got the thread back.
    turn_began: Mutex<Option<Instant>>,
}

/// How they hold for one part of a run. The default neither waits nor stops.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace<'a> {
    pub slice: Option<Duration>,
    is_cancelled: Option<&'a AtomicBool>,
}

impl Pace<'_> {
    pub fn go_on(self) -> Result<()> {
        match self.is_cancelled.is_some_and(|it| it.load(SeqCst)) {
            true => Err(ErrorKind::Cancelled.into()),
            false => Ok(()),
        }
    }
}

impl Controls {
    pub fn cancel(&self) {
        self.refuses_work.store(true, SeqCst);
        self.is_cancelled.store(true, SeqCst);
    }

    pub fn resume(&self) {
        self.refuses_work.store(false, SeqCst);
    }

    pub fn begin_overwriting(&self) {
        self.is_overwriting.store(true, SeqCst);
    }

    pub fn is_overwriting(&self) -> bool {
        self.is_overwriting.load(SeqCst)
    }

    pub fn pace(&self, may_stop: bool) -> Pace<'_> {
        Pace { slice: *lock(&self.slice), is_cancelled: may_stop.then_some(&self.is_cancelled) }
    }

    /// Runs `work`, and starts a new turn whenever it has waited for anything.
    pub async fn in_turns<T>(&self, work: impl Future<Output = T>) -> T {
        self.is_overwriting.store(false, SeqCst);
        self.is_cancelled.store(false, SeqCst);
        self.is_cancelled.fetch_or(self.refuses_work.load(SeqCst), SeqCst);
        let (mut work, mut has_waited) = (pin!(work), false);
        let outcome = poll_fn(|task| {
            if std::mem::replace(&mut has_waited, true) {
                *lock(&self.turn_began) = Some(Instant::now());
            }
            work.as_mut().poll(task)
        })
        .await;
        self.is_overwriting.store(false, SeqCst);
        outcome
    }

    /// Yields if the time slice is used up, and fails if the work is to stop.
    pub async fn make_way(&self, pace: Pace<'_>) -> Result<()> {
        let is_over = |slice| lock(&self.turn_began).is_none_or(|it| it.elapsed() >= slice);
        let turn = pace.slice.or_else(|| *lock(&self.longest_turn));
        if turn.is_some_and(is_over) {
            pause().await;
        }
        pace.go_on()
    }
}

#[cfg(not(target_arch = "wasm32"))]
async fn pause() {
    let mut has_paused = false;
    poll_fn(|task| {
        if std::mem::replace(&mut has_paused, true) {
            return std::task::Poll::Ready(());
        }
        task.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}

/// A future that wakes itself runs again before the page is drawn. One that a timer wakes does not.
#[cfg(target_arch = "wasm32")]
async fn pause() {
    use js_sys::wasm_bindgen::prelude::*;

    #[wasm_bindgen(wasm_bindgen = js_sys::wasm_bindgen)]
    extern "C" {
        #[wasm_bindgen(js_name = setTimeout)]
        fn set_timeout(call: &JsValue);
    }
    let (wake, woken) = futures::channel::oneshot::channel();
    set_timeout(&Closure::once_into_js(move || wake.send(()).unwrap_or_default()));
    let _ = woken.await;
}
