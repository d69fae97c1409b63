//! Pages a program through a fixed set of slots.

use super::{
    slots::Packing,
    stays::STEP_COST,
    timeline::{Timeline, Visit},
};

/// Of many more slots than these, only so many are looked at for one eviction.
const SAMPLE: usize = 256;

#[derive(Clone, Copy)]
struct Occupant {
    /// Its latest visit, or the present one.
    visit: Visit,
    /// The number of its first use in this slot.
    first: usize,
    /// The time of its next use.
    due: usize,
    is_dirty: bool,
}

struct Pager<'a> {
    timeline: &'a Timeline<'a>,
    occupants: Vec<Option<Occupant>>,
    /// For each slot, the end of its last stay.
    free_from: Vec<usize>,
    /// The slots with no occupant, from the largest down.
    free: Vec<usize>,
    /// For each buffer.
    slots: Vec<Option<usize>>,
    packing: Packing,
}

impl Timeline<'_> {
    /// The sizes of the slots rise, and are enough for the operands of any one dispatch.
    pub fn page_through(&self, sizes: Vec<u64>, visits: &[Vec<Visit>]) -> Packing {
        let (occupants, free_from) = (vec![None; sizes.len()], vec![0; sizes.len()]);
        let free = (0..sizes.len()).rev().collect();
        let packing = Packing { stays: Vec::new(), slots: Vec::new(), sizes };
        let mut pager = Pager {
            timeline: self,
            occupants,
            free_from,
            free,
            slots: vec![None; self.uses.len()],
            packing,
        };
        for (time, visits) in visits.iter().enumerate() {
            visits.iter().for_each(|&visit| pager.admit(visit, time));
            for visit in visits.iter().filter(|it| it.next.is_none()) {
                let slot = pager.slots[visit.buffer].expect("it was admitted");
                pager.vacate(slot);
                pager.free.insert(pager.free.partition_point(|&it| it > slot), slot);
            }
        }
        pager.packing
    }
}

impl Pager<'_> {
    fn admit(&mut self, visit: Visit, time: usize) {
        let slot = self.slots[visit.buffer].unwrap_or_else(|| {
            let bytes = self.timeline.bytes(visit.buffer);
            let smallest_free =
                self.free.partition_point(|&it| self.packing.sizes[it] >= bytes).checked_sub(1);
            let slot = smallest_free
                .map(|at| self.free.remove(at))
                .unwrap_or_else(|| self.cheapest_slot(bytes, time));
            self.vacate(slot);
            slot
        });
        let (first, was_dirty) =
            self.occupants[slot].map_or((visit.at, false), |it| (it.first, it.is_dirty));
        let is_dirty = was_dirty || self.timeline.uses[visit.buffer][visit.at].writes;
        self.occupants[slot] =
            Some(Occupant { visit, first, due: visit.next.unwrap_or(time), is_dirty });
        self.slots[visit.buffer] = Some(slot);
    }

    /// The one whose occupant costs least for the time that its leaving buys.
    fn cheapest_slot(&self, bytes: u64, time: usize) -> usize {
        let (timeline, sizes, mut best) = (self.timeline, &self.packing.sizes, (f64::INFINITY, 0));
        let first = sizes.partition_point(|&it| it < bytes);
        let stride = ((sizes.len() - first) / SAMPLE).max(1);
        for slot in (first + time % stride..sizes.len()).step_by(stride) {
            let Some(Occupant { visit, due, is_dirty, .. }) = self.occupants[slot] else {
                continue;
            };
            let own = timeline.bytes(visit.buffer);
            let price = if timeline.uses[visit.buffer][visit.at].time == time {
                f64::INFINITY
            } else if due == time {
                // An operand whose turn is yet to come can move to a smaller slot.
                if own < bytes { f64::MAX } else { f64::INFINITY }
            } else {
                let moves = 1 + u64::from(is_dirty && !timeline.outlasts(visit.buffer));
                (moves * own + STEP_COST) as f64 / (due - time) as f64
            };
            best = if price < best.0 { (price, slot) } else { best };
        }
        best.1
    }

    /// Ends a stay, at its last use.
    fn vacate(&mut self, slot: usize) {
        let Some(Occupant { visit, first, .. }) = self.occupants[slot].take() else { return };
        let mut stay = self.timeline.stay(visit.buffer, first..visit.at + 1);
        if stay.load.is_some() && stay.can_start_early && self.free_from[slot] < stay.times.start {
            stay.times.start -= 1;
        }
        (self.free_from[slot], self.slots[visit.buffer]) = (stay.times.end, None);
        self.packing.stays.push(stay);
        self.packing.slots.push(slot);
    }
}
