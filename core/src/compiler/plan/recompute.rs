//! Computes temporaries a second time, where that is cheaper than moving them out and back.
//!
//! A temporary that would be held across the peak is *dropped*. At its next use its writers run again, after those of
//! all that they need and that is gone by then. Where every op of a block is cheap, that is the whole block.

use super::timeline::{Timeline, operands};
use crate::ir::program::{BufferId, Kernel};

/// Bounds the search for one temporary's sources.
const MAX_SOURCES: usize = 256;
/// A buffer that is held for so many more dispatches is taken to stay on the device.
const SOON: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It is there after the peak, on the device or the host.
    Kept,
    /// Its last use is before the peak.
    Dead,
    /// It is dead, but will be computed again for another.
    Revived,
    Dropped,
}

struct Choice<'a> {
    timeline: &'a Timeline<'a>,
    peak: usize,
    work_per_byte: u64,
    fates: Vec<Fate>,
    /// For each buffer, the times of its writes.
    writes: Vec<Vec<usize>>,
}

impl Timeline<'_> {
    /// An order with repeats, which takes up to `excess` bytes off the peak, and their work. What comes back at once takes at most `span` bytes.
    pub fn with_recomputation(
        &self,
        mut excess: u64,
        span: u64,
        work_per_byte: u64,
    ) -> (Vec<usize>, u64) {
        let mut choice = Choice {
            timeline: self,
            peak: self.peak(),
            work_per_byte,
            fates: Vec::new(),
            writes: Vec::new(),
        };
        for (buffer, uses) in self.uses.iter().enumerate() {
            let is_dead =
                !self.outlasts(buffer) && uses.last().is_some_and(|it| it.time < choice.peak);
            choice.fates.push(if is_dead { Fate::Dead } else { Fate::Kept });
            choice.writes.push(uses.iter().filter(|it| it.writes).map(|it| it.time).collect());
        }
        for time in 0..choice.peak {
            for buffer in self.dispatch_at(time).writes() {
                if excess > 0
                    && choice.writes[buffer].last() == Some(&time)
                    && choice.try_to_drop(buffer, span).is_some()
                {
                    excess = excess.saturating_sub(self.bytes(buffer));
                }
            }
        }
        let order = choice.order();
        let effort = |order: &[usize]| {
            order.iter().map(|&it| self.program.dispatches[it].effort()).sum::<u64>()
        };
        let work = effort(&order) - effort(&self.order);
        (order, work)
    }
}

impl Choice<'_> {
    /// Whether running its writers again gives what all its readers saw.
    fn can_repeat(&self, buffer: BufferId) -> bool {
        let (timeline, writes) = (self.timeline, &self.writes[buffer]);
        let is_plain = |&time: &usize| {
            let dispatch = timeline.dispatch_at(time);
            dispatch.epilogue.stores.len() == 1 && !matches!(dispatch.kernel, Kernel::Custom(_))
        };
        (!timeline.outlasts(buffer) && writes.iter().all(is_plain))
            && timeline.uses[buffer][..writes.len()]
                .iter()
                .all(|it| it.writes && it.time < self.peak)
    }

    fn try_to_drop(&mut self, buffer: BufferId, span: u64) -> Option<()> {
        let timeline = self.timeline;
        let again = timeline.uses[buffer]
            .iter()
            .map(|it| it.time)
            .find(|&it| it >= self.peak)
            .filter(|&it| it > self.peak)?;
        let (mut sources, mut seen) = (vec![buffer], 0);
        let (mut work, mut bytes) = (0, 0);
        while let Some(&source) = sources.get(seen) {
            let is_new = seen == 0 || self.fates[source] == Fate::Dead;
            bytes +=
                if seen == 0 || timeline.outlasts(source) || self.fates[source] == Fate::Dropped {
                    timeline.bytes(source)
                } else {
                    0
                };
            seen += 1;
            if source != buffer && self.fates[source] == Fate::Kept {
                continue;
            }
            (self.can_repeat(source) && sources.len() <= MAX_SOURCES).then_some(())?;
            for &time in &self.writes[source] {
                let dispatch = timeline.dispatch_at(time);
                work += if is_new { dispatch.effort() } else { 0 };
                for input in dispatch.reads().into_iter().filter(|&it| it != source) {
                    if self.writes[input].iter().any(|&it| time < it && it < again) {
                        return None;
                    }
                    // What the program is done with by then has to come in once more.
                    let is_extra = is_new
                        && self.fates[input] == Fate::Kept
                        && timeline.uses[input].last()?.time + SOON < again;
                    if !sources.contains(&input) {
                        work += if is_extra {
                            (2 - u64::from(timeline.outlasts(input)))
                                * timeline.bytes(input)
                                * self.work_per_byte
                        } else {
                            0
                        };
                        sources.push(input);
                    }
                }
            }
        }
        (bytes <= span && work <= 2 * timeline.bytes(buffer) * self.work_per_byte).then_some(())?;
        for source in sources {
            if self.fates[source] == Fate::Dead {
                self.fates[source] = Fate::Revived;
            }
        }
        self.fates[buffer] = Fate::Dropped;
        Some(())
    }

    fn order(mut self) -> Vec<usize> {
        let mut order = self.timeline.order[..self.peak].to_vec();
        for time in self.peak..self.timeline.order.len() {
            self.schedule(time, &mut order);
        }
        order
    }

    /// Adds the dispatch of a time, after all that has to come back for it.
    fn schedule(&mut self, time: usize, order: &mut Vec<usize>) {
        for (buffer, _) in operands(self.timeline.dispatch_at(time)) {
            if std::mem::replace(&mut self.fates[buffer], Fate::Kept) != Fate::Kept {
                std::mem::take(&mut self.writes[buffer])
                    .into_iter()
                    .for_each(|it| self.schedule(it, order));
            }
        }
        order.push(self.timeline.order[time]);
    }
}
