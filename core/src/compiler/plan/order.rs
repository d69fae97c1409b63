//! Runs a dispatch as soon as it can, if that takes no more memory.
//!
//! So a tile is consumed while it is still on the device, and a parameter is updated as soon as its
//! gradient is done. All else keeps the order in which it was written.

use super::timeline::{Timeline, operands};
use crate::ir::program::{Program, Role};

pub(super) fn early_consumers(program: &Program) -> Vec<usize> {
    let count = program.dispatches.len();
    let timeline = Timeline::of(program, (0..count).collect());
    let (mut followers, mut waits) = (vec![Vec::new(); count], vec![0usize; count]);
    for uses in &timeline.uses {
        // A read follows the last write, and a write follows that and the reads since.
        let mut last_write = None;
        for (at, this) in uses.iter().enumerate() {
            let before = match last_write {
                _ if this.writes => last_write.unwrap_or(0)..at,
                Some(write) => write..write + 1,
                None => 0..0,
            };
            waits[this.time] += before.len();
            uses[before].iter().for_each(|it| followers[it.time].push(this.time));
            last_write = if this.writes { Some(at) } else { last_write };
        }
    }

    let operands: Vec<_> = program.dispatches.iter().map(operands).collect();
    let mut uses_left: Vec<usize> = timeline.uses.iter().map(Vec::len).collect();
    let (mut order, mut has_run) = (Vec::new(), vec![false; count]);
    for next in 0..count {
        // Each with the dispatch that it waited for last.
        let mut ready = vec![(next, next)];
        while let Some((this, trigger)) = ready.pop() {
            let [mut born, mut freed, mut shared, mut foreign] = [0; 4];
            for &(buffer, _) in &operands[this] {
                let (bytes, role) = (timeline.bytes(buffer), program.buffers[buffer].role);
                let is_last = uses_left[buffer] == 1;
                if uses_left[buffer] == timeline.uses[buffer].len()
                    && !matches!(role, Role::Input(_))
                {
                    born += bytes;
                } else if operands[trigger].iter().any(|it| it.0 == buffer) {
                    shared += bytes;
                } else if !is_last {
                    foreign += bytes;
                }
                // An input or a result can then leave the device for good.
                freed += if is_last && uses_left[buffer] < timeline.uses[buffer].len() {
                    bytes
                } else {
                    0
                };
            }
            // Large operands that others need later, such as weights, would be fetched for each tile.
            let pays = born <= freed + shared / 8 && foreign <= shared;
            if has_run[this] || !(pays || this == next) {
                continue;
            }
            has_run[this] = true;
            order.push(this);
            operands[this].iter().for_each(|it| uses_left[it.0] -= 1);
            for &follower in followers[this].iter().rev() {
                waits[follower] -= 1;
                ready.extend((waits[follower] == 0).then_some((follower, this)));
            }
        }
    }
    order
}
