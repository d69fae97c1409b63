//! Computes a temporary a second time, where that is cheaper than moving it out and back.

use super::timeline::{Timeline, Use, operands};
use crate::base::sort_by_number;

impl Timeline<'_> {
    /// An order with repeats, which takes up to `excess` bytes off the peak.
    pub fn with_recomputation(&self, mut excess: u64, work_per_byte: u64) -> Vec<usize> {
        let peak = self.peak();
        // A buffer that is dropped feeds no repeat, so one repeat never calls for another.
        let [mut is_dropped, mut feeds] = [(); 2].map(|()| vec![false; self.uses.len()]);
        let mut timed: Vec<_> =
            self.order.iter().enumerate().map(|(time, &it)| (2 * time + 1, it)).collect();
        let times_written =
            |uses: &Vec<Use>| uses.iter().filter(|it| it.writes).map(|it| it.time).collect();
        let writes: Vec<Vec<usize>> = self.uses.iter().map(times_written).collect();
        for time in 0..peak {
            let dispatch = self.dispatch_at(time);
            let ([store], true) = (&dispatch.epilogue.stores[..], excess > 0) else { continue };
            let (buffer, mut inputs) = (store.to.buffer, operands(dispatch));
            let (uses, saved) = (&self.uses[buffer], 2 * self.bytes(buffer));
            let Some(again) = uses.iter().map(|it| it.time).find(|&it| it >= peak) else {
                continue;
            };
            inputs.pop();
            let is_still_there = |&(input, _): &(usize, bool)| {
                let next_write = writes[input].get(writes[input].partition_point(|&it| it <= time));
                !is_dropped[input]
                    && next_write.is_none_or(|&it| it > again)
                    && (self.outlasts(input)
                        || self.uses[input].last().is_some_and(|it| it.time >= again))
            };
            if (!self.outlasts(buffer) && !feeds[buffer] && again > peak)
                && uses.iter().all(|it| it.writes == (it.time == time))
                && dispatch.work().is_some_and(|work| work <= saved * work_per_byte)
                && inputs.iter().map(|it| self.bytes(it.0)).sum::<u64>() <= saved + saved / 16
                && inputs.iter().all(is_still_there)
            {
                is_dropped[buffer] = true;
                inputs.iter().for_each(|it| feeds[it.0] = true);
                timed.push((2 * again, self.order[time]));
                excess = excess.saturating_sub(self.bytes(buffer));
            }
        }
        sort_by_number(&mut timed, |&(time, _)| time as u128);
        timed.into_iter().map(|(_, dispatch)| dispatch).collect()
    }
}
