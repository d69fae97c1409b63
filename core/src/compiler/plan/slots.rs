//! Lets stays that do not overlap share a buffer.
//!
//! They share whole buffers and not ranges of an arena, because WebGPU judges aliasing and places
//! barriers per buffer. The slots are fixed for a run, so a warm one allocates nothing.

use super::stays::Stay;
use crate::base::sort_by_number;

/// Stays that are no longer than this may take a slot that is far too large.
const SHORT_STAY: usize = 4;

#[derive(Clone)]
pub(super) struct Packing {
    pub stays: Vec<Stay>,
    /// For each stay.
    pub slots: Vec<usize>,
    /// For each slot.
    pub sizes: Vec<u64>,
}

impl Packing {
    /// The better of two ways. With `prefetches`, an upload starts before the dispatch ahead of its
    /// reader, so that the two need not wait for one another.
    pub fn of(mut stays: Vec<Stay>, prefetches: bool) -> Self {
        if prefetches {
            let early = stays.iter_mut().filter(|it| it.load.is_some() && it.can_start_early);
            early.for_each(|stay| stay.times.start -= 1);
            sort_by_number(&mut stays, |stay| stay.times.start as u128);
        }
        let mut by_end: Vec<usize> = (0..stays.len()).collect();
        sort_by_number(&mut by_end, |&stay| stays[stay].times.end as u128);
        let [loose, choosy] = [false, true].map(|is_choosy| pack(&stays, &by_end, is_choosy));
        let total = |sizes: &[u64]| sizes.iter().sum::<u64>();
        let (slots, sizes) = if total(&choosy.1) < total(&loose.1) { choosy } else { loose };
        Self { stays, slots, sizes }
    }

    /// It prefetches if that takes little of the room.
    pub fn with_prefetch(stays: Vec<Stay>, room: u64) -> Self {
        let (eager, plain) = (Self::of(stays.clone(), true), Self::of(stays, false));
        if eager.bytes() <= room.min(plain.bytes() + room / 8) { eager } else { plain }
    }

    pub fn bytes(&self) -> u64 {
        self.sizes.iter().sum()
    }

    /// Takes out the stays of residents, and shrinks or drops the slots that they leave.
    pub fn without(self, residents: &[bool]) -> Self {
        let mut rest = Self { stays: Vec::new(), slots: Vec::new(), sizes: Vec::new() };
        let mut renamed = vec![None; self.sizes.len()];
        for (stay, slot) in
            self.stays.into_iter().zip(self.slots).filter(|it| !residents[it.0.buffer])
        {
            let slot = *renamed[slot].get_or_insert(rest.sizes.len());
            rest.sizes.resize(rest.sizes.len().max(slot + 1), 0);
            rest.sizes[slot] = rest.sizes[slot].max(stay.bytes);
            rest.slots.push(slot);
            rest.stays.push(stay);
        }
        rest
    }
}

/// A choosy packing keeps a long stay out of a slot that would be mostly empty.
fn pack(stays: &[Stay], by_end: &[usize], is_choosy: bool) -> (Vec<usize>, Vec<u64>) {
    let (mut slots, mut sizes): (Vec<usize>, Vec<u64>) = Default::default();
    // In order of size, with the slots of each size.
    let mut free: Vec<(u64, Vec<usize>)> = Vec::new();
    let mut ending = by_end.iter().peekable();
    for stay in stays {
        while let Some(&ended) = ending.next_if(|&&it| stays[it].times.end <= stay.times.start) {
            let size = sizes[slots[ended]];
            let at = free.partition_point(|it| it.0 < size);
            if free.get(at).is_none_or(|it| it.0 != size) {
                free.insert(at, (size, Vec::new()));
            }
            free[at].1.push(slots[ended]);
        }
        // The tightest free slot, or else the one that has to grow least.
        let tightest = free.partition_point(|it| it.0 < stay.bytes);
        let suits = |&at: &usize| {
            free.get(at).is_some_and(|&(size, _)| {
                let is_close = size <= 2 * stay.bytes && stay.bytes <= 2 * size;
                is_close || !is_choosy || (size > stay.bytes && stay.times.len() <= SHORT_STAY)
            })
        };
        let reused = [tightest, tightest.wrapping_sub(1)].into_iter().find(suits).and_then(|at| {
            if free[at].1.len() == 1 { free.remove(at).1.pop() } else { free[at].1.pop() }
        });
        let slot = reused.unwrap_or(sizes.len());
        sizes.resize(sizes.len().max(slot + 1), 0);
        sizes[slot] = sizes[slot].max(stay.bytes);
        slots.push(slot);
    }
    (slots, sizes)
}
