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

/// The bits to flip in each key.
pub(super) fn flip(descending: bool) -> u32 {
    if descending { u32::MAX } else { 0 }
}

/// Each key above its position, which breaks ties. So an unstable sort will do.
pub(super) fn ranked(lane: Lane, elements: &[u32], descending: bool) -> Vec<u64> {
    let keys = elements.iter().map(|&it| sort_key(lane, it) ^ flip(descending));
    keys.zip(0..).map(|(key, at)| u64::from(key) << 32 | at).collect()
}

impl Definition for Sort {
    fn describe(&self) -> Description {
        let Self { len, run, .. } = *self;
        Description {
            name: "sort",
            operands: vec![Run::own("element", len), Run::own("position", len)],
            results: (len, Lane::I32),
            threads: len,
            is_by_groups: false,
            reads: 2 * (2 + len.ilog2() as usize),
            params: vec![("length", len), ("run", run), ("flip", flip(self.descending) as usize)],
            constants: vec![],
        }
    }

    fn compute(&self, lane: Lane, operands: &[&[u32]], order: &mut [u32]) {
        let mut pairs = ranked(lane, operands[0], self.descending);
        pairs.sort_unstable();
        order.iter_mut().zip(pairs).for_each(|(place, pair)| *place = pair as u32);
    }
}

/// Sorts `count` of a row's positions, which a second operand lists, in the memory of one workgroup.
#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ShortSort {
    pub len: usize,
    pub count: usize,
    pub descending: bool,
}

#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
impl ShortSort {
    /// So many keys and positions fit in WebGPU's default workgroup memory.
    pub const MAX_COUNT: usize = 2048;
}

#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
impl Definition for ShortSort {
    fn describe(&self) -> Description {
        let (Self { len, count, descending }, usual) = (*self, 2 * super::GROUP);
        let width = count.next_power_of_two().max(2);
        Description {
            name: "sort",
            operands: vec![Run::own("element", len), Run::own("position", count)],
            results: (count, Lane::I32),
            threads: width.min(usual) / 2,
            is_by_groups: true,
            reads: 8,
            params: vec![
                ("length", len),
                ("listed", count),
                ("width", width),
                ("flip", flip(descending) as usize),
            ],
            constants: vec![("SPAN", if width > usual { Self::MAX_COUNT } else { usual })],
        }
    }
}
