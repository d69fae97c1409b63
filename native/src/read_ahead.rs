//! The threads that wait for a disk, so that the pager's does not.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// A fast disk reaches its rate only with several requests at a time.
const THREADS: usize = 4;

/// Tasks start in the order of the calls. None runs if there are no threads to be had.
pub(crate) fn start(task: impl FnOnce() + Send + 'static) {
    static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
        ThreadPoolBuilder::new()
            .num_threads(THREADS)
            .thread_name(|_| "coracle-read".into())
            .build()
            .ok()
    });
    if let Some(pool) = &*POOL {
        pool.spawn_fifo(task);
    }
}
