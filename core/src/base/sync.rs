//! What differs between threads on native targets and the single thread of a browser.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// `Send + Sync` on native targets, and no bound in a browser.
#[cfg(not(target_arch = "wasm32"))]
pub trait Shareable: Send + Sync {}
#[cfg(not(target_arch = "wasm32"))]
impl<T: Send + Sync + ?Sized> Shareable for T {}

/// `Send + Sync` on native targets, and no bound in a browser.
#[cfg(target_arch = "wasm32")]
pub trait Shareable {}
#[cfg(target_arch = "wasm32")]
impl<T: ?Sized> Shareable for T {}

/// A boxed future, which is `Send` on native targets.
#[cfg(not(target_arch = "wasm32"))]
pub type BoxFuture<'a, T> = futures::future::BoxFuture<'a, T>;

/// A boxed future, which is `Send` on native targets.
#[cfg(target_arch = "wasm32")]
pub type BoxFuture<'a, T> = futures::future::LocalBoxFuture<'a, T>;

/// Our critical sections only swap whole values, so a panic elsewhere leaves them usable.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` while no other thread changes a parameter, gradient, buffer or random generator, so that
/// it can make new values from the present ones. It may only build graph, and must wait for nothing.
/// Calls may nest.
#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn atomically<T>(work: impl FnOnce() -> T) -> T {
    static CELLS: Mutex<()> = Mutex::new(());
    thread_local!(static IS_WITHIN: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            IS_WITHIN.set(false);
        }
    }
    let _turn = (!IS_WITHIN.replace(true)).then(|| (lock(&CELLS), Leave));
    work()
}

#[cfg(target_arch = "wasm32")]
pub(crate) fn atomically<T>(work: impl FnOnce() -> T) -> T {
    work()
}
