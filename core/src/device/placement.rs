//! The log of which op runs where.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::base::lock;

static SINK: Mutex<Option<fn(&str)>> = Mutex::new(None);
/// Spares each op the lock.
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Hands `sink` a line for each op from now on, such as `matmul -> f32 [2, 2] on gpu:0`. `None`
/// ends that. The same lines always go to `tracing`, under the target `coracle::placement`.
///
/// ```
/// coracle::log_placement(Some(|line| eprintln!("{line}")));
/// ```
pub fn log_placement(sink: Option<fn(&str)>) {
    *lock(&SINK) = sink;
    IS_ON.store(sink.is_some(), Relaxed);
}

pub(crate) fn note_placement(line: std::fmt::Arguments<'_>) {
    tracing::debug!(target: "coracle::placement", "{line}");
    if let Some(sink) = IS_ON.load(Relaxed).then(|| *lock(&SINK)).flatten() {
        sink(&line.to_string());
    }
}
