//! Spreads work over threads. A browser has just one.

use std::ops::Range;

/// Handing work to another thread costs about as much as this many simple operations.
#[cfg(not(target_arch = "wasm32"))]
const MIN_TASK_COST: usize = 1 << 14;

#[cfg(not(target_arch = "wasm32"))]
pub(super) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Runs a whole program on the pool, whose threads then stay awake between dispatches.
///
/// The pool is our own, with as many threads as rayon's global one. Those of an app's pool may all be
/// waiting for this very device.
#[cfg(not(target_arch = "wasm32"))]
pub(in crate::executor) fn on_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    use std::{panic::resume_unwind, sync::LazyLock, thread};

    static POOL: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads());
        builder.thread_name(|at| format!("coracle-{at}")).build().expect("threads can be started")
    });
    match rayon::current_thread_index() {
        None => POOL.install(work),
        // A thread of an app's pool would take the app's other jobs while it waits. One of those may
        // then wait for the device, on top of the work that it waits for.
        Some(_) => thread::scope(|scope| scope.spawn(|| POOL.install(work)).join())
            .unwrap_or_else(|panic| resume_unwind(panic)),
    }
}

/// Calls `task` on ranges that together cover `0..count`. `cost` is the work in one item.
#[cfg(not(target_arch = "wasm32"))]
pub(super) fn for_ranges(count: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    fn split(range: Range<usize>, grain: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        if range.len() <= grain {
            return task(range);
        }
        let middle = range.start + range.len() / 2;
        rayon::join(
            || split(range.start..middle, grain, task),
            || split(middle..range.end, grain, task),
        );
    }
    // Several tasks for each thread, so that one that starts late holds up little.
    let grain = count.div_ceil(4 * threads()).max(MIN_TASK_COST.div_ceil(cost.max(1)));
    split(0..count, grain, task);
}

#[cfg(target_arch = "wasm32")]
pub(super) fn threads() -> usize {
    1
}

#[cfg(target_arch = "wasm32")]
pub(super) fn on_pool<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_arch = "wasm32")]
pub(super) fn for_ranges(count: usize, _cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    task(0..count);
}
