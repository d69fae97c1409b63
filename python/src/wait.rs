//! Waits without the GIL, and stops on Ctrl-C.

use std::{
    cell::Cell,
    pin::pin,
    process,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use coracle::{ErrorKind, autograd::no_grad};
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// How often a wait looks for signals. It takes the GIL for that.
pub(crate) const TURN: Duration = Duration::from_millis(50);

thread_local!(static IS_GRAD_ENABLED: Cell<bool> = const { Cell::new(true) });

#[pyfunction]
pub(crate) fn is_grad_enabled() -> bool {
    IS_GRAD_ENABLED.get()
}

/// Returns what it was.
#[pyfunction]
pub(crate) fn set_grad_enabled(is_enabled: bool) -> bool {
    IS_GRAD_ENABLED.replace(is_enabled)
}

/// Python's `with` cannot stand within a closure, so each call into Rust enters the mode anew.
pub(crate) fn in_grad_mode<T>(work: impl FnOnce() -> T) -> T {
    if is_grad_enabled() { work() } else { no_grad(work) }
}

struct Sleeper(Thread);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The threads of a device do not survive a fork, so a wait for them would never end.
fn refuse_a_fork() -> PyResult<()> {
    static FIRST: OnceLock<u32> = OnceLock::new();
    if *FIRST.get_or_init(process::id) == process::id() {
        return Ok(());
    }
    let problem = "this process was forked after coracle was used; start it with \"spawn\"";
    Err(ErrorKind::Device(problem.into()).into()).or_raise()
}

/// If a signal's handler raises, the future is dropped, which withdraws its work.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = coracle::Result<T>> + Send,
) -> PyResult<T> {
    refuse_a_fork()?;
    py.detach(|| {
        let waker = Waker::from(Arc::new(Sleeper(thread::current())));
        let (mut work, mut looked) = (pin!(work), Instant::now());
        loop {
            let task = &mut Context::from_waker(&waker);
            if let Poll::Ready(outcome) = in_grad_mode(|| work.as_mut().poll(task)) {
                return outcome.or_raise();
            }
            thread::park_timeout(TURN);
            if looked.elapsed() >= TURN {
                Python::attach(|py| py.check_signals())?;
                looked = Instant::now();
            }
        }
    })
}
