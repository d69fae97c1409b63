//! What a plan's traffic is to be compared with.

use std::collections::BTreeMap;

use super::timeline::{Timeline, operands};
use crate::ir::program::{Program, Role};

/// The bytes that one run of a program in a loop moves, in both directions.
pub(crate) struct Bounds {
    /// No policy moves less, unless it reorders, recomputes or leaves work to the host.
    pub least: u64,
    /// Evicting the least recently used buffer, with no room lost to fragments.
    pub lru: u64,
}

impl Bounds {
    pub fn of(program: &Program, room: u64) -> Self {
        let timeline = Timeline::of(program, super::order::for_paging(program));
        Self { least: least(&timeline, room), lru: lru(&timeline, room) }
    }
}

/// What does not fit at the peak has to come back, and unless it is clean it had to go out first.
fn least(timeline: &Timeline<'_>, room: u64) -> u64 {
    let [mut inputs, mut clean] = [0; 2];
    for (buffer, uses) in timeline.program.buffers.iter().zip(&timeline.uses) {
        let is_sparse = |time| timeline.dispatch_at(time).sparse_read().is_some();
        if matches!(buffer.role, Role::Input(_)) && !uses.iter().all(|it| is_sparse(it.time)) {
            inputs += buffer.bytes;
            clean += if uses.iter().any(|it| it.writes) { 0 } else { buffer.bytes };
        }
    }
    let temporaries = timeline.pressure();
    let excess = (inputs + temporaries.into_iter().max().unwrap_or(0)).saturating_sub(room);
    excess + excess.saturating_sub(clean)
}

fn lru(timeline: &Timeline<'_>, room: u64) -> u64 {
    // By the time of the last use: the buffer, and whether it is dirty.
    let mut held: BTreeMap<u64, (usize, bool)> = BTreeMap::new();
    let mut last_use = vec![None; timeline.uses.len()];
    let (mut clock, mut bytes, mut moved) = (0, 0, 0);
    // The first pass only warms it up.
    for _ in 0..2 {
        moved = 0;
        for time in 0..timeline.order.len() {
            for (buffer, writes) in operands(timeline.dispatch_at(time)) {
                let (uses, size) = (&timeline.uses[buffer], timeline.bytes(buffer));
                let found = last_use[buffer].and_then(|it| held.remove(&it));
                if found.is_none() {
                    moved += if uses[0].time == time && uses[0].is_fresh { 0 } else { size };
                    bytes += size;
                }
                while bytes > room
                    && let Some((_, (oldest, is_dirty))) = held.pop_first()
                {
                    moved += if is_dirty { timeline.bytes(oldest) } else { 0 };
                    bytes -= timeline.bytes(oldest);
                }
                clock += 1;
                last_use[buffer] = Some(clock);
                if timeline.outlasts(buffer) || uses[uses.len() - 1].time > time {
                    held.insert(clock, (buffer, writes || found.is_some_and(|it| it.1)));
                } else {
                    bytes -= size;
                }
            }
        }
    }
    moved
}
