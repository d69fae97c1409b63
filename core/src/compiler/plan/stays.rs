//! Cuts the life of each buffer into stays on the device, and turns those into steps.

use std::ops::Range;

use super::{
    slots::Packing,
    timeline::{Timeline, Use},
};
use crate::{
    base::{IS_NATIVE, KIB, sort_by_number},
    ir::{
        plan::{Part, Place, Plan, Step},
        program::{BufferId, Role},
    },
};

/// The bus carries about so many bytes in the two or three microseconds that any dispatch or copy takes.
pub(crate) const STEP_COST: u64 = 64 * KIB;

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
    /// The time of its last write, if it is to be written back after that.
    pub stored_after: Option<usize>,
}

impl Timeline<'_> {
    /// The stays of all that is not resident, in order of time, if no temporary leaves the device. An input or a result
    /// leaves for any but the shortest gap between two uses.
    pub fn stays(&self, residents: &[bool]) -> Vec<Stay> {
        let mut stays = Vec::new();
        for (buffer, uses) in self.uses.iter().enumerate().filter(|it| !residents[it.0]) {
            let mut first = 0;
            for (at, this) in uses.iter().enumerate() {
                let ends = uses.get(at + 1).is_none_or(|next| {
                    next.is_fresh || (self.outlasts(buffer) && next.time > this.time + 3)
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

    pub fn stay(&self, buffer: BufferId, range: Range<usize>) -> Stay {
        let (all, bytes) = (&self.uses[buffer], self.bytes(buffer));
        let (uses, before) = (&all[range.clone()], all[..range.start].last());
        let times = uses[0].time..uses[uses.len() - 1].time + 1;
        let last_write = uses.iter().rfind(|it| it.writes).map(|it| it.time);
        let writes = last_write.is_some();
        let is_needed = all.get(range.end).map_or(self.outlasts(buffer), |next| !next.is_fresh)
            || self.is_used_on_host(buffer);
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
            stored_after: last_write.filter(|_| is_needed),
            times,
        }
    }

    pub fn plan(&self, residents: &[bool], packing: Packing) -> Plan {
        let mut plan = Plan { bytes: packing.bytes(), slots: packing.sizes, ..Plan::default() };
        for (buffer, &is_resident) in self.program.buffers.iter().zip(residents) {
            let is_pinned = matches!(buffer.role, Role::Input(input) if input.is_pinned);
            plan.bytes += if is_resident && !is_pinned { buffer.bytes } else { 0 };
            plan.places.push(if is_resident { Place::Resident } else { Place::Nowhere });
        }
        // At each time there are uploads, a dispatch, and downloads.
        let mut timed = Vec::new();
        for (time, &dispatch) in self.order.iter().enumerate() {
            let is_hosted = IS_NATIVE && self.is_hosted[time];
            plan.is_paged |= is_hosted || time >= self.program.dispatches.len();
            timed.push((
                3 * time + 1,
                if is_hosted { Step::OnHost(dispatch) } else { Step::Dispatch(dispatch) },
            ));
        }
        for (stay, slot) in packing.stays.into_iter().zip(packing.slots) {
            let Stay { buffer, times, is_last_load: is_last, .. } = stay;
            plan.is_paged |= stay.load.is_some() || stay.stored_after.is_some();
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
            if let Some(time) = stay.stored_after {
                plan.downloads += stay.bytes;
                timed.push((3 * time + 2, Step::Download(buffer)));
            }
        }
        for buffer in
            (0..self.uses.len()).filter(|&it| self.is_used_on_host(it) && !self.outlasts(it))
        {
            let last = self.uses[buffer].last().map(|it| it.time).max(self.last_on_host[buffer]);
            timed.extend(last.map(|time| (3 * time + 2, Step::Discard(buffer))));
        }
        sort_by_number(&mut timed, |&(time, _)| time as u128);
        plan.cost = plan.uploads + plan.downloads + STEP_COST * timed.len() as u64;
        Plan { steps: timed.into_iter().map(|(_, step)| step).collect(), ..plan }
    }
}
