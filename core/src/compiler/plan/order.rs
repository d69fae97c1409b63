//! Runs a dispatch as soon as it can, if that takes no more memory, and as late as it can if it takes much.
//!
//! So a tile is consumed while it is still on the device, and a parameter is updated as soon as its
//! gradient is done. All else keeps the order in which it was written.

use super::timeline::{Timeline, operands};
use crate::{
    base::sort_by_number,
    ir::program::{Program, Role},
};

pub(super) fn for_paging(program: &Program) -> Vec<usize> {
    late_producers(&Timeline::of(program, early_consumers(program)))
}

fn early_consumers(program: &Program) -> Vec<usize> {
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
        // Each with the dispatch that it waited for last, and what those before it have fetched out of turn.
        let mut ready = vec![(next, next, 0)];
        while let Some((this, trigger, mut foreign)) = ready.pop() {
            let [mut born, mut freed, mut shared] = [0; 3];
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
                ready.extend((waits[follower] == 0).then_some((follower, this, foreign)));
            }
        }
    }
    order
}

/// Puts off a dispatch that makes much of little until its result is needed.
fn late_producers(timeline: &Timeline<'_>) -> Vec<usize> {
    let mut timed = Vec::new();
    for (time, &dispatch) in timeline.order.iter().enumerate() {
        let (all, mut when) = (operands(timeline.dispatch_at(time)), 2 * time + 1);
        if let [inputs @ .., (result, _)] = &all[..]
            && let [made, needed, ..] = timeline.uses[*result][..]
            && (made.time == time && made.is_fresh && !timeline.outlasts(*result))
            && 8 * inputs.iter().map(|it| timeline.bytes(it.0)).sum::<u64>()
                < timeline.bytes(*result)
        {
            let is_steady = |&(input, _): &(usize, bool)| {
                timeline.uses[input]
                    .iter()
                    .rev()
                    .take_while(|it| it.time >= time)
                    .all(|it| !it.writes)
            };
            when = if inputs.iter().all(is_steady) { 2 * needed.time } else { when };
        }
        timed.push((when, dispatch));
    }
    sort_by_number(&mut timed, |&(when, _)| when as u128);
    timed.into_iter().map(|(_, dispatch)| dispatch).collect()
}
