//! The memory plan: in what order a program runs, where its buffers live, and when they move.
//!
//! A buffer is either *resident*, in memory of its own throughout, or has *stays* in shared slots,
//! between which it is on the host.

use std::ops::Range;

use super::program::BufferId;

#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// The sizes of the buffers that a run borrows, and reuses within itself.
    pub slots: Vec<u64>,
    /// For each buffer of the program.
    pub places: Vec<Place>,
    pub steps: Vec<Step>,
    /// All the memory of a run but that of pinned inputs.
    pub bytes: u64,
    /// What each run moves, apart from single rows.
    pub uploads: u64,
    pub downloads: u64,
    /// Those, with its steps and repeated work as the bytes that would cross in their time.
    pub cost: u64,
    /// Whether some input or result is not resident, or some temporary leaves the device or is computed twice.
    pub is_paged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// In a buffer of its own, which outlasts the run.
    Resident,
    /// In this slot at first.
    Slot(usize),
    /// No dispatch uses it.
    Nowhere,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Puts a buffer in a slot, with a part of its data. `is_last` says that its copy on the host
    /// is of no use afterwards.
    Upload {
        buffer: BufferId,
        slot: usize,
        part: Part,
        is_last: bool,
    },
    /// Gives a slot to a buffer that is about to be computed again.
    Reserve {
        buffer: BufferId,
        slot: usize,
    },
    Dispatch(usize),
    /// Writes a buffer back to the host.
    Download(BufferId),
    /// Has the host do an elementwise dispatch, from its copies of the operands to new ones.
    OnHost(usize),
    /// The host's copy of a temporary is of no more use, once the host has done the dispatches before.
    Discard(BufferId),
}

impl Step {
    pub fn dispatch(&self) -> Option<usize> {
        if let Self::Dispatch(index) = *self { Some(index) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Bytes(Range<u64>),
    /// Those that the gather of this dispatch will read.
    Rows(usize),
}
