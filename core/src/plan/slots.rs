//! Lets temporaries whose lives do not overlap share a buffer.
//!
//! They share whole buffers and not ranges of an arena, because WebGPU judges aliasing and places
//! barriers per buffer.

use std::collections::BTreeSet;

use super::Place;
use crate::program::{BufferId, Dispatch, Program, Role};

/// Returns the slots' sizes, and a place for each buffer. All but temporaries are resident.
pub(super) fn assign(program: &Program) -> (Vec<u64>, Vec<Place>) {
    let temporaries = |dispatch: &Dispatch| -> Vec<BufferId> {
        let used = dispatch.reads().into_iter().chain(dispatch.writes());
        used.filter(|&buffer| program.buffers[buffer].role == Role::Temporary).collect()
    };
    let used: Vec<_> = program.dispatches.iter().map(temporaries).collect();
    let mut last_use = vec![0; program.buffers.len()];
    for (step, buffers) in used.iter().enumerate() {
        buffers.iter().for_each(|&buffer| last_use[buffer] = step);
    }

    let mut sizes: Vec<u64> = Vec::new();
    let mut places = vec![Place::Resident; program.buffers.len()];
    let mut free: BTreeSet<(u64, usize)> = BTreeSet::new();
    for (step, buffers) in used.iter().enumerate() {
        for &buffer in buffers {
            if places[buffer] != Place::Resident {
                continue;
            }
            // The tightest free slot, or else the one that has to grow least.
            let bytes = program.buffers[buffer].bytes;
            let best = free.range((bytes, 0)..).next().or(free.last()).copied();
            let slot = best.and_then(|best| free.take(&best)).map_or(sizes.len(), |(_, slot)| slot);
            sizes.resize(sizes.len().max(slot + 1), 0);
            sizes[slot] = sizes[slot].max(bytes);
            places[buffer] = Place::Slot(slot);
        }
        for &buffer in buffers.iter().filter(|&&buffer| last_use[buffer] == step) {
            if let Place::Slot(slot) = places[buffer] {
                free.insert((sizes[slot], slot));
            }
        }
    }
    (sizes, places)
}
