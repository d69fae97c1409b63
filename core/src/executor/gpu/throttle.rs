//! Bounds the work in one submit: for the system's watchdog, which resets a GPU that is busy with
//! one for 2 s, and for an app's time slice. A long dispatch goes as several ranges of workgroups.

use std::time::Duration;

use web_time::Instant;

use super::{Gpu, shader::MAX_GRID_SIDE};
use crate::{DeviceKind, Result, executor::Pace};

/// Half a second at the 500 GFLOP/s of the weakest discrete GPUs.
const DISCRETE_EFFORT: u64 = 250_000_000_000;
/// A quarter of a second at the 100 GFLOP/s of the weakest others, which draw the desktop too.
const OTHER_EFFORT: u64 = 25_000_000_000;
/// A time slice shrinks no further, even if the wait for it takes longer than it may.
const MIN_SLICE_EFFORT: u64 = 20_000_000;

/// Some neighbouring workgroups of a dispatch.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub first: u32,
    pub grid: [u32; 2],
    pub effort: u64,
}

pub(super) struct Throttle {
    submit_effort: u64,
    /// What was found to fit in a time slice.
    slice_effort: u64,
    /// What the GPU was given since it was last seen idle.
    backlog: u64,
}

impl Throttle {
    pub fn new(kind: DeviceKind, submit_effort: Option<u64>) -> Self {
        let usual = if kind == DeviceKind::DiscreteGpu { DISCRETE_EFFORT } else { OTHER_EFFORT };
        let submit_effort = submit_effort.unwrap_or(usual);
        Self { submit_effort, slice_effort: MIN_SLICE_EFFORT.min(submit_effort), backlog: 0 }
    }

    pub fn note_idle(&mut self) {
        self.backlog = 0;
    }

    /// Whether one submit may have so much.
    pub fn fits(&self, effort: u64) -> bool {
        effort <= self.submit_effort
    }

    pub fn note_work(&mut self, effort: u64) {
        self.backlog = self.backlog.min(self.submit_effort) + effort;
    }

    fn adapt(&mut self, effort: u64, took: Duration, slice: Duration) {
        // Less than this says little, since the wait itself takes time.
        if effort >= self.slice_effort / 4 {
            let fitting = effort as f64 * slice.as_secs_f64() / took.as_secs_f64().max(1e-6);
            let fitting = (fitting as u64).clamp(self.slice_effort / 4, self.slice_effort * 2);
            self.slice_effort = fitting.max(MIN_SLICE_EFFORT).min(self.submit_effort);
        }
    }
}

impl Gpu {
    /// The part of a whole dispatch that starts at a workgroup. What is queued is sent off first, if
    /// both would be too much.
    pub(super) async fn next_piece(
        &mut self,
        whole: Piece,
        first: u32,
        pace: Pace<'_>,
    ) -> Result<Piece> {
        let Throttle { submit_effort, slice_effort, backlog } = self.throttle;
        let (most, queued) = match pace.slice {
            Some(_) => (slice_effort, backlog),
            None => (submit_effort, self.queue.effort),
        };
        let mut piece = whole;
        if first > 0 || whole.effort > most {
            let groups = whole.grid[0] * whole.grid[1];
            let even = u64::from(groups).div_ceil(whole.effort.div_ceil(most)) as usize;
            // Fewer would leave most of the GPU idle, and end no sooner.
            let count = even.clamp(self.target.parallelism / 16, MAX_GRID_SIDE) as u32;
            let count = count.min(groups - first);
            let effort = whole.effort / u64::from(groups) * u64::from(count);
            piece = Piece { first, grid: [count, 1], effort };
        }
        if queued > 0 && queued + piece.effort > most {
            let (effort, started) = (self.queue.effort, Instant::now());
            self.queue.submit(&self.context).await?;
            if let Some(slice) = pace.slice {
                let ended = self.context.wait_until_idle().await?;
                self.throttle.adapt(effort, ended.saturating_duration_since(started), slice);
                self.throttle.note_idle();
            }
            pace.go_on()?;
        }
        self.throttle.note_work(piece.effort);
        Ok(piece)
    }
}
