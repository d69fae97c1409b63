//! Cuts the life of each buffer into stays on the device, and turns those into steps.

use std::{collections::BinaryHeap, ops::Range};

use super::{
    slots::Packing,
    timeline::{Timeline, Use},
};
use crate::{
    base::sort_by_number,
    ir::{
        plan::{Part, Place, Plan, Step},
        program::{BufferId, Role},
    },
};

#[derive(Clone)]
pub(super) struct Stay {
    pub buffer: BufferId,
    pub bytes: u64,
    /// The times at which it holds a slot.
    pub times: Range<usize>,
    /// Its upload could start a step sooner, since the stay before has ended by then.
    pub can_start_early: bool,
    pub load: Option<Part>,
    /// The copy on the host is outdated or useless once this stay has begun.
    pub is_last_load: bool,
    pub is_stored: bool,
}

/// The time between two uses of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    /// The number of the use before it.
    pub after: usize,
    pub len: usize,
}

impl Timeline<'_> {
    /// The stays of all that is not resident, in order of time, if it leaves in the gaps that
    /// `leaves` picks.
    pub fn stays(&self, residents: &[bool], leaves: &dyn Fn(BufferId, Gap) -> bool) -> Vec<Stay> {
        let mut stays = Vec::new();
        for (buffer, uses) in self.uses.iter().enumerate().filter(|it| !residents[it.0]) {
            let mut first = 0;
            for (at, this) in uses.iter().enumerate() {
                let ends = uses.get(at + 1).is_none_or(|next| {
                    let gap = Gap { after: at, len: next.time - this.time - 1 };
                    next.is_fresh || (gap.len > 0 && leaves(buffer, gap))
                });
                if ends {
                    stays.push(self.stay(buffer, first..at + 1));
                    first = at + 1;
                }
            }
        }
        // Of those that start together, the largest picks its slot first.
        sort_by_number(&mut stays, |it| {
            (it.times.start as u128) << 64 | u128::from(!(it.bytes >> 8))
        });
        stays
    }

    fn stay(&self, buffer: BufferId, range: Range<usize>) -> Stay {
        let (all, bytes) = (&self.uses[buffer], self.bytes(buffer));
        let (uses, before) = (&all[range.clone()], all[..range.start].last());
        let times = uses[0].time..uses[uses.len() - 1].time + 1;
        let writes = uses.iter().any(|it| it.writes);
        let is_needed = all.get(range.end).map_or(self.outlasts(buffer), |next| !next.is_fresh);
        let read = |it: &Use| self.dispatch_at(it.time).part_read(buffer).unwrap_or(0..bytes);
        let part = || match self.dispatch_at(times.start).sparse_read() {
            _ if writes => Part::Bytes(0..bytes),
            Some((table, _)) if table == buffer && uses.len() == 1 => {
                Part::Rows(self.order[times.start])
            }
            _ => Part::Bytes(
                uses.iter().map(read).fold(bytes..0, |a, b| a.start.min(b.start)..a.end.max(b.end)),
            ),
        };
        Stay {
            buffer,
            bytes,
            can_start_early: times.start > before.map_or(0, |it| it.time + 1),
            load: (!uses[0].is_fresh).then(part),
            is_last_load: writes || !is_needed,
            is_stored: writes && is_needed,
            times,
        }
    }

    /// Stays that hold at most `cap` bytes at a time, as far as can be. Whenever there are more, the
    /// buffer whose next use is furthest away leaves, from its last use on.
    pub fn stays_within(&self, residents: &[bool], cap: u64) -> Vec<Stay> {
        let mut at_time = vec![Vec::new(); self.order.len()];
        for (buffer, uses) in self.uses.iter().enumerate().filter(|it| !residents[it.0]) {
            uses.iter().enumerate().for_each(|(at, it)| at_time[it.time].push((buffer, at)));
        }
        let mut left: Vec<Vec<bool>> =
            self.uses.iter().map(|uses| vec![false; uses.len()]).collect();
        let (mut idle, mut held) = (BinaryHeap::new(), 0);
        for (time, used) in at_time.iter().enumerate() {
            for &(buffer, at) in used {
                let arrives = at == 0 || left[buffer][at - 1];
                held += if arrives { self.bytes(buffer) } else { 0 };
            }
            // Entries whose next use has come are stale, and sink below all others.
            while held > cap && idle.peek().is_some_and(|&(next, _, _)| next > time) {
                let Some((_, buffer, at)): Option<(_, BufferId, usize)> = idle.pop() else { break };
                left[buffer][at] = true;
                held -= self.bytes(buffer);
            }
            for &(buffer, at) in used {
                match self.uses[buffer].get(at + 1).filter(|next| !next.is_fresh) {
                    // Moving a tiny buffer costs more than the room is worth.
                    Some(_) if self.bytes(buffer) < cap / 4096 => {}
                    Some(next) => idle.push((next.time, buffer, at)),
                    None => {
                        left[buffer][at] = true;
                        held -= self.bytes(buffer);
                    }
                }
            }
        }
        self.stays(residents, &|buffer, gap| left[buffer][gap.after])
    }

    pub fn plan(&self, residents: &[bool], packing: Packing) -> Plan {
        let mut plan = Plan { bytes: packing.bytes(), slots: packing.sizes, ..Plan::default() };
        for (buffer, &is_resident) in self.program.buffers.iter().zip(residents) {
            let is_pinned = matches!(buffer.role, Role::Input(input) if input.is_pinned);
            plan.bytes += if is_resident && !is_pinned { buffer.bytes } else { 0 };
            plan.places.push(if is_resident { Place::Resident } else { Place::Nowhere });
        }
        // At each time there are uploads, a dispatch, and downloads.
        let dispatches = self.order.iter().enumerate();
        let mut timed: Vec<_> =
            dispatches.map(|(time, &it)| (3 * time + 1, Step::Dispatch(it))).collect();
        for (stay, slot) in packing.stays.into_iter().zip(packing.slots) {
            let Stay { buffer, times, is_last_load: is_last, .. } = stay;
            plan.is_paged |= stay.load.is_some() || stay.is_stored;
            match stay.load {
                Some(part) => {
                    plan.uploads += if let Part::Bytes(it) = &part { it.end - it.start } else { 0 };
                    timed.push((3 * times.start, Step::Upload { buffer, slot, part, is_last }));
                }
                None if plan.places[buffer] == Place::Nowhere => {}
                None => timed.push((3 * times.start, Step::Reserve { buffer, slot })),
            }
            if plan.places[buffer] == Place::Nowhere {
                plan.places[buffer] = Place::Slot(slot);
            }
            if stay.is_stored {
                plan.downloads += stay.bytes;
                timed.push((3 * times.end - 1, Step::Download(buffer)));
            }
        }
        sort_by_number(&mut timed, |&(time, _)| time as u128);
        Plan { steps: timed.into_iter().map(|(_, step)| step).collect(), ..plan }
    }
}
