//! Locking that outlives a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing that we keep behind a lock is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
