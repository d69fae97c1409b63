//! The controls with which an app shares a device, and a thread, with long work.

use std::time::Duration;

use super::Device;
use crate::base::lock;

impl Device {
    /// Has later work go in slices of about this length, or with `None` as fast as it can.
    ///
    /// After each slice its future yields, and a GPU's queue never holds more than one. So an app
    /// that polls the future once a frame, or a page that awaits it, draws in between. On the CPU a
    /// slice is at least one kernel.
    pub fn set_time_slice(&self, slice: impl Into<Option<Duration>>) {
        *lock(&self.0.controls.slice) = slice.into();
    }

    /// Has the future of long work yield about this often, between two kernels, so that its caller can
    /// drop it, as on Ctrl-C. Unlike a [time slice](Self::set_time_slice) it does not slow a GPU.
    pub fn set_longest_turn(&self, turn: impl Into<Option<Duration>>) {
        *lock(&self.0.controls.longest_turn) = turn.into();
    }

    /// Stops the work that is running, and refuses more until [`resume`](Self::resume). Evals and
    /// reads that need any fail with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    ///
    /// No tensor is harmed, and what was stopped runs again when it is next needed. To that end, a
    /// run that has begun to update tensors in place goes to its end.
    pub fn cancel(&self) {
        self.0.controls.cancel();
    }

    /// Accepts work again.
    pub fn resume(&self) {
        self.0.controls.resume();
    }
}
