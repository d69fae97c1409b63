//! The first `k` of a row in its sorted order, without sorting it. They keep the order in which they stand.

use super::{
    Definition, Description, GROUP, Run,
    sort::{flip, ranked},
};
use crate::base::Lane;

/// An item is a row, and its results are positions in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Select {
    pub len: usize,
    /// It chooses among so many positions, which a second operand lists in rising order.
    pub count: usize,
    /// A workgroup takes `k` from each block of so many. The CPU has the whole row as one.
    pub block: usize,
    pub k: usize,
    pub descending: bool,
}

impl Select {
    pub fn results(&self) -> usize {
        self.count / self.block * self.k + self.k.min(self.count % self.block)
    }
}

impl Definition for Select {
    fn describe(&self) -> Description {
        let Self { len, count, block, k, descending } = *self;
        Description {
            name: "topk",
            operands: vec![Run::own("element", len), Run::own("position", count)],
            results: (self.results(), Lane::I32),
            threads: count.div_ceil(block) * GROUP,
            is_by_groups: true,
            reads: 6 * count.div_ceil(self.results()),
            params: vec![
                ("length", len),
                ("listed", count),
                ("block", block),
                ("k", k),
                ("results", self.results()),
                ("flip", flip(descending) as usize),
            ],
            constants: vec![],
        }
    }

    fn compute(&self, lane: Lane, operands: &[&[u32]], chosen: &mut [u32]) {
        let mut pairs = ranked(lane, operands[0], self.descending);
        pairs.select_nth_unstable(self.k - 1);
        pairs.truncate(self.k);
        pairs.iter_mut().for_each(|pair| *pair &= u64::from(u32::MAX));
        pairs.sort_unstable();
        chosen.iter_mut().zip(pairs).for_each(|(place, position)| *place = position as u32);
    }
}
