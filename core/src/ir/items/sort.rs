//! The positions that put a row in order. Equal elements keep theirs.

use super::{Definition, Description, Run};
use crate::base::{Lane, function::sort_key};

/// An item is a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sort {
    pub len: usize,
    /// A GPU only merges pairs of sorted runs of this length, which a second operand lists. The CPU
    /// sorts the whole row at once, and needs no such operand.
    pub run: usize,
    pub descending: bool,
}

impl Sort {
    /// The bits to flip in each key.
    fn flip(&self) -> u32 {
        if self.descending { u32::MAX } else { 0 }
    }
}

impl Definition for Sort {
    fn describe(&self) -> Description {
        let Self { len, run, .. } = *self;
        Description {
            name: "sort",
            operands: vec![Run::own("element", len), Run::own("position", len)],
            results: (len, Lane::I32),
            threads: len,
            reads: 2 * (2 + len.ilog2() as usize),
            params: vec![("length", len), ("run", run), ("flip", self.flip() as usize)],
            constants: vec![],
        }
    }

    fn compute(&self, lane: Lane, operands: &[&[u32]], order: &mut [u32]) {
        // The position in the low bits breaks ties, so an unstable sort will do.
        let keys = operands[0].iter().map(|&it| sort_key(lane, it) ^ self.flip());
        let mut pairs: Vec<u64> =
            keys.zip(0..).map(|(key, at)| u64::from(key) << 32 | at).collect();
        pairs.sort_unstable();
        order.iter_mut().zip(pairs).for_each(|(place, pair)| *place = pair as u32);
    }
}
