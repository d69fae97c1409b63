//! Chooses the sizes of the slots, where even the temporaries do not fit.
//!
//! It follows an ideal pager, which loses no room between buffers, and notes how many buffers of each size that holds. A set of slots
//! is a [`Counts`] too, since a slot also serves any smaller buffer.

use std::collections::BinaryHeap;

use super::timeline::{Timeline, Visit};
use crate::base::sort_distinct;

/// For each size, from the largest down, how many there are of that size or more.
pub(super) type Counts = Vec<usize>;

pub(super) struct Demand<'a> {
    timeline: &'a Timeline<'a>,
    /// For each time, the buffers that need a slot, largest first.
    pub visits: Vec<Vec<Visit>>,
    /// Those of all such buffers, rising.
    sizes: Vec<u64>,
}

/// What the ideal pager held.
pub(super) struct Held {
    pub most: Counts,
    /// For each size and count, the bytes that it evicted while it held so many.
    evicted: Vec<Vec<u64>>,
}

impl<'a> Demand<'a> {
    pub fn of(timeline: &'a Timeline<'a>, residents: &[bool]) -> Self {
        let visits = timeline.visits(residents);
        let mut sizes: Vec<_> =
            visits.iter().flatten().map(|it| timeline.bytes(it.buffer) as usize / 256).collect();
        sort_distinct(&mut sizes);
        Self { timeline, visits, sizes: sizes.into_iter().map(|it| 256 * it as u64).collect() }
    }

    /// The sizes of these slots, rising.
    pub fn slots(&self, counts: &Counts) -> Vec<u64> {
        let mut slots = Vec::new();
        for (&count, &size) in counts.iter().zip(self.sizes.iter().rev()) {
            slots.resize(slots.len().max(count), size);
        }
        slots.reverse();
        slots
    }

    pub fn bytes(&self, counts: &Counts) -> u64 {
        self.slots(counts).iter().sum()
    }

    /// Holds at most `cap` bytes, as far as can be. Whenever there are more, the buffer whose next use is furthest away leaves.
    pub fn within(&self, cap: u64) -> Held {
        let (classes, timeline) = (self.sizes.len(), self.timeline);
        let mut held = Held { most: vec![0; classes], evicted: vec![Vec::new(); classes] };
        let (mut counts, mut bytes, mut is_here) =
            (vec![0usize; classes], 0u64, vec![false; timeline.uses.len()]);
        let mut set = |buffer: usize, arrives: bool, counts: &mut Counts, bytes: &mut u64| {
            if std::mem::replace(&mut is_here[buffer], arrives) != arrives {
                let size = timeline.bytes(buffer);
                let class = classes - self.sizes.partition_point(|&it| it <= size);
                counts[class..]
                    .iter_mut()
                    .for_each(|it| *it = if arrives { *it + 1 } else { *it - 1 });
                *bytes = if arrives { *bytes + size } else { *bytes - size };
            }
        };
        let mut idle = BinaryHeap::new();
        for (time, visits) in self.visits.iter().enumerate() {
            visits.iter().for_each(|it| set(it.buffer, true, &mut counts, &mut bytes));
            let before = bytes;
            // Entries whose next use has come are stale, and sink below all others.
            while bytes > cap
                && let Some(&(next, buffer)) = idle.peek()
                && next > time
            {
                set(buffer, false, &mut counts, &mut bytes);
                idle.pop();
            }
            for (class, &count) in counts.iter().enumerate() {
                held.most[class] = held.most[class].max(count);
                held.evicted[class].resize(held.most[class] + 1, 0);
                held.evicted[class][count] += before - bytes;
            }
            for &Visit { buffer, next, .. } in visits {
                match next {
                    // Moving a tiny buffer costs more than the room is worth.
                    Some(_) if timeline.bytes(buffer) < cap / 2048 => {}
                    Some(next) => idle.push((next, buffer)),
                    None => set(buffer, false, &mut counts, &mut bytes),
                }
            }
        }
        held
    }

    /// Adds to `least` the slots that the ideal pager had most use for when it ran short, as far as the room goes.
    pub fn fill(&self, least: &Counts, ideal: &Held, room: u64) -> Counts {
        const WHOLE: u64 = 256;
        let enough_for = |share: u64| -> Counts {
            let count = |(evicted, &least): (&Vec<u64>, &usize)| {
                let (total, mut covered) = (evicted.iter().sum::<u64>(), 0);
                let is_short = |bytes: &&u64| {
                    covered += **bytes;
                    covered < total / WHOLE * share
                };
                evicted.iter().take_while(is_short).count().max(least)
            };
            ideal.evicted.iter().zip(least).map(count).collect()
        };
        let mut counts = enough_for(largest(WHOLE, |share| self.bytes(&enough_for(share)) <= room));
        let mut spare = room - self.bytes(&counts);
        for (class, &size) in self.sizes.iter().rev().enumerate() {
            let more = (spare / size).min(ideal.most[class].saturating_sub(counts[class]) as u64);
            counts[class..].iter_mut().for_each(|it| *it += more as usize);
            spare -= more * size;
        }
        counts
    }
}

/// The largest number below `end` that passes a test, or 0.
pub(super) fn largest(mut end: u64, passes: impl Fn(u64) -> bool) -> u64 {
    let mut best = 0u64;
    while best + 1 < end {
        let middle = best.midpoint(end);
        *(if passes(middle) { &mut best } else { &mut end }) = middle;
    }
    best
}
