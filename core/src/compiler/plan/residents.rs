//! Chooses the inputs and results that stay on the device from one run to the next.
//!
//! A program is replayed in a loop. With W bytes of weights and C bytes of room, keeping a fixed
//! set resident moves W - C bytes a pass, which no policy beats. Evicting the least recently used
//! would move all of W.

use super::{stays::Stay, timeline::Timeline};
use crate::{
    base::sort_by_number,
    ir::{
        plan::Part,
        program::{Program, Role},
    },
};

pub(super) fn pinned(program: &Program) -> Vec<bool> {
    program
        .buffers
        .iter()
        .map(|it| matches!(it.role, Role::Input(input) if input.is_pinned))
        .collect()
}

impl Stay {
    fn moves(&self) -> u32 {
        u32::from(matches!(self.load, Some(Part::Bytes(_))))
            + u32::from(self.stored_after.is_some())
    }
}

/// The stays of buffers that move more often than a temporary, which goes out and comes back, or
/// that are on the device anyway when memory is tightest.
pub(super) fn worth_their_room(timeline: &Timeline<'_>, stays: &[Stay]) -> Vec<Stay> {
    let (peak, mut gains) = (timeline.peak(), vec![0; timeline.uses.len()]);
    for stay in stays {
        gains[stay.buffer] += stay.moves() + 2 * u32::from(stay.times.contains(&peak));
    }
    stays.iter().filter(|stay| gains[stay.buffer] > 2).cloned().collect()
}

/// Adds to `residents` as many buffers of at most `largest` bytes as fit in `room`. Returns their bytes.
pub(super) fn choose(
    timeline: &Timeline<'_>,
    stays: &[Stay],
    room: u64,
    largest: u64,
    residents: &mut [bool],
) -> u64 {
    let program = timeline.program;
    let (mut moves, mut ranked) = (vec![0u32; program.buffers.len()], Vec::new());
    for stay in stays
        .iter()
        .filter(|it| timeline.outlasts(it.buffer) && !timeline.is_used_on_host(it.buffer))
    {
        let count = stay.moves();
        if moves[stay.buffer] == 0 && count > 0 {
            ranked.push((ranked.len() as u32, stay.buffer));
        }
        moves[stay.buffer] += count;
    }
    // What was computed comes first, since it would take room on the host, and then what moves most.
    // Ties go by bit-reversed position. That spreads the transfers evenly, so the host fills staging
    // memory while the device computes, and it gives programs over the same weights (prefill and
    // decode) nearly the same resident set.
    sort_by_number(&mut ranked, |&(position, buffer)| {
        let is_source = matches!(program.buffers[buffer].role, Role::Input(it) if !it.is_computed);
        u128::from(is_source) << 64
            | u128::from(!moves[buffer]) << 32
            | u128::from(position.reverse_bits())
    });
    let mut taken = 0;
    for (_, buffer) in ranked {
        let bytes = program.buffers[buffer].bytes;
        if bytes <= largest.min(room - taken) {
            taken += bytes;
            residents[buffer] = true;
        }
    }
    taken
}
