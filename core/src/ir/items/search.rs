//! The place of a value in a sorted row.

use super::{Definition, Description, Run};
use crate::base::{Lane, function::sort_key};

/// An item is one value. Those that are sought in the same row share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Search {
    pub len: usize,
    /// Whether a value goes after the elements that equal it.
    pub right: bool,
}

impl Definition for Search {
    fn describe(&self) -> Description {
        Description {
            name: "searchsorted",
            operands: vec![Run::shared("sorted", self.len), Run::own("value", 1)],
            results: (1, Lane::I32),
            threads: 1,
            is_by_groups: false,
            reads: 2 * (2 + self.len.ilog2() as usize),
            params: vec![("length", self.len)],
            constants: vec![("RIGHT", self.right.into())],
        }
    }

    #[inline]
    fn compute(&self, lane: Lane, operands: &[&[u32]], place: &mut [u32]) {
        let (row, key) = (operands[0], |bits| u64::from(sort_key(lane, bits)));
        let end = key(operands[1][0]) + u64::from(self.right);
        place[0] = row.partition_point(|&other| key(other) < end) as u32;
    }
}
