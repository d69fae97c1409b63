//! A stable radix sort for hardware GPUs, a byte at a time from the lowest. Each pass counts the digits of each block, takes
//! the running sum of those counts, and then moves every element to its place.

use super::{Definition, Description, GROUP, Run, sort::flip};
use crate::base::Lane;

/// A workgroup takes so many elements.
const BLOCK: usize = 2048;

/// An item is a row. The first pass reads its elements, and all but the last write a key and a position for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RadixPass {
    pub len: usize,
    pub byte: usize,
    pub is_last: bool,
    pub descending: bool,
}

/// The counts for a pass, as [digit, block].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DigitCounts(pub RadixPass);

impl RadixPass {
    pub fn counts(&self) -> usize {
        GROUP * self.len.div_ceil(BLOCK)
    }

    pub fn results(&self) -> usize {
        if self.is_last { self.len } else { 2 * self.len }
    }
}

impl Definition for RadixPass {
    fn describe(&self) -> Description {
        let Self { len, byte, is_last, descending } = *self;
        Description {
            name: "sort",
            operands: vec![
                Run::own("element", if byte == 0 { len } else { 2 * len }),
                Run::own("end", self.counts()),
            ],
            results: (self.results(), if is_last { Lane::I32 } else { Lane::U32 }),
            threads: self.counts(),
            is_by_groups: true,
            reads: 8,
            params: vec![("length", len), ("shift", 8 * byte), ("flip", flip(descending) as usize)],
            constants: vec![
                ("BLOCK", BLOCK),
                ("IS_FIRST", (byte == 0).into()),
                ("IS_LAST", is_last.into()),
            ],
        }
    }
}

impl Definition for DigitCounts {
    fn describe(&self) -> Description {
        let mut description = RadixPass { is_last: false, ..self.0 }.describe();
        description.operands.pop();
        Description { results: (self.0.counts(), Lane::U32), reads: BLOCK / GROUP, ..description }
    }
}
