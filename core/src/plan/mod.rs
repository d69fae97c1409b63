//! The memory plan: where each buffer of a program lives, and when data is uploaded.
//!
//! Planning is a pure function of a program and a number of bytes.

mod pager;
mod slots;
#[cfg(test)]
mod tests;

use crate::program::{BufferId, Program, Role};

#[derive(Debug)]
pub(crate) struct Plan {
    /// The sizes of the buffers that a run borrows, and reuses within itself.
    pub slots: Vec<u64>,
    /// For each buffer of the program.
    pub places: Vec<Place>,
    pub steps: Vec<Step>,
    /// All the memory of a run: slots, outputs and resident inputs.
    pub bytes: u64,
    /// What each run uploads, apart from single rows.
    pub streamed_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// In a buffer of its own, which outlasts the run.
    Resident,
    Slot(usize),
    /// In the slot that its last upload named.
    Streamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Uploads a clean buffer into a slot.
    Upload {
        buffer: BufferId,
        slot: usize,
    },
    /// Uploads only the rows that the gather of this dispatch will read.
    UploadRows {
        dispatch: usize,
        slot: usize,
    },
    Dispatch(usize),
}

/// The least room in which a program runs.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Needs(pub u64);

/// Fits a program into `room` bytes, streaming clean inputs as far as that takes.
pub(crate) fn plan(program: &Program, room: u64) -> Result<Plan, Needs> {
    let (mut slots, mut places) = slots::assign(program);
    let bytes_where = |places: &[Place], wanted: &dyn Fn(Role) -> bool| -> u64 {
        let buffers = program.buffers.iter().zip(places);
        let resident = buffers.filter(|(it, place)| **place == Place::Resident && wanted(it.role));
        resident.map(|(buffer, _)| buffer.bytes).sum()
    };
    let is_clean = |role| matches!(role, Role::Clean { .. });
    let fixed = slots.iter().sum::<u64>() + bytes_where(&places, &|role| !is_clean(role));

    let (steps, streamed_bytes) = if fixed + bytes_where(&places, &is_clean) <= room {
        ((0..program.dispatches.len()).map(Step::Dispatch).collect(), 0)
    } else {
        let stream_slots = pager::stream_slots(program);
        let least = fixed + stream_slots.iter().sum::<u64>();
        let spare = room.checked_sub(least).ok_or(Needs(least))?;
        pager::choose_streamed(program, spare, &mut places);
        let first_slot = slots.len();
        slots.extend(stream_slots);
        pager::schedule(program, &places, first_slot)
    };
    let bytes = slots.iter().sum::<u64>() + bytes_where(&places, &|_| true);
    Ok(Plan { slots, places, steps, bytes, streamed_bytes })
}
