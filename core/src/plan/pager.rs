//! Decides which clean buffers stay on the device, and streams the rest through reused slots.
//!
//! A program is replayed in a loop. With W bytes of weights and C bytes of room, keeping a fixed
//! set resident moves W - C bytes a pass, which no policy beats. Evicting the least recently used
//! would move all of W.

use super::{Place, Step};
use crate::{
    program::{BufferId, Dispatch, Program, Role},
    sort::sort_by_number,
};

/// The clean buffers that a dispatch reads, largest first.
fn clean_reads(program: &Program, dispatch: &Dispatch) -> Vec<BufferId> {
    let mut buffers = dispatch.reads();
    buffers.retain(|&buffer| matches!(program.buffers[buffer].role, Role::Clean { .. }));
    sort_by_number(&mut buffers, |&buffer| !program.buffers[buffer].bytes);
    buffers
}

fn is_sparse(dispatch: &Dispatch, buffer: BufferId) -> bool {
    dispatch.sparse_read().is_some_and(|(table, _)| table == buffer)
}

/// Slots that let every dispatch run, whatever is streamed: the n-th holds the n-th largest
/// operand of any dispatch. Uploads and dispatches share one ordered queue, so a slot can be
/// refilled as soon as its reader is recorded.
pub(super) fn stream_slots(program: &Program) -> Vec<u64> {
    let mut sizes: Vec<u64> = Vec::new();
    for dispatch in &program.dispatches {
        let buffers = clean_reads(program, dispatch);
        sizes.resize(sizes.len().max(buffers.len()), 0);
        for (size, buffer) in sizes.iter_mut().zip(buffers) {
            *size = program.buffers[buffer].bytes.max(*size);
        }
    }
    sizes
}

/// Keeps as many clean buffers as fit in `spare` bytes, and marks the rest as streamed.
pub(super) fn choose_streamed(program: &Program, mut spare: u64, places: &mut [Place]) {
    let mut whole_reads = vec![0u32; program.buffers.len()];
    let mut by_first_read = Vec::new();
    for dispatch in &program.dispatches {
        for buffer in clean_reads(program, dispatch) {
            places[buffer] = Place::Streamed;
            if !is_sparse(dispatch, buffer) {
                if whole_reads[buffer] == 0 {
                    by_first_read.push(buffer);
                }
                whole_reads[buffer] += 1;
            }
        }
    }
    // What is read most saves most. Ties go by bit-reversed position. That spreads the uploads
    // evenly, so the host fills staging memory while the device computes, and it gives programs
    // over the same weights (prefill and decode) nearly the same resident set.
    let mut ranked: Vec<_> = by_first_read.into_iter().enumerate().collect();
    sort_by_number(&mut ranked, |&(order, buffer)| {
        u64::from(!whole_reads[buffer]) << 32 | u64::from((order as u32).reverse_bits())
    });
    for (_, buffer) in ranked {
        if let Some(left) = spare.checked_sub(program.buffers[buffer].bytes) {
            spare = left;
            places[buffer] = Place::Resident;
        }
    }
}

/// The steps of a run, and the bytes that its whole uploads move.
pub(super) fn schedule(program: &Program, places: &[Place], first_slot: usize) -> (Vec<Step>, u64) {
    let (mut steps, mut moved) = (Vec::new(), 0);
    let mut held: Vec<Option<BufferId>> = Vec::new();
    for (index, dispatch) in program.dispatches.iter().enumerate() {
        let buffers = clean_reads(program, dispatch);
        held.resize(held.len().max(buffers.len()), None);
        for (rank, buffer) in buffers.into_iter().enumerate() {
            if places[buffer] != Place::Streamed || held[rank] == Some(buffer) {
                continue;
            }
            // The buffer moves to this slot, so no other counts as holding it.
            held.iter_mut().for_each(|other| *other = other.filter(|&other| other != buffer));
            let slot = first_slot + rank;
            if is_sparse(dispatch, buffer) {
                held[rank] = None;
                steps.push(Step::UploadRows { dispatch: index, slot });
            } else {
                held[rank] = Some(buffer);
                moved += program.buffers[buffer].bytes;
                steps.push(Step::Upload { buffer, slot });
            }
        }
        steps.push(Step::Dispatch(index));
    }
    (steps, moved)
}
