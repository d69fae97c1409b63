//! Lets temporaries whose lives do not overlap share a buffer.
//!
//! They share whole buffers and not ranges of an arena, because WebGPU judges aliasing and places
//! barriers per buffer.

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
    // In order of size.
    let mut free: Vec<(u64, usize)> = Vec::new();
    for (step, buffers) in used.iter().enumerate() {
        for &buffer in buffers {
            if places[buffer] != Place::Resident {
                continue;
            }
            // The tightest free slot, or else the one that has to grow least.
            let bytes = program.buffers[buffer].bytes;
            let best = free.partition_point(|it| it.0 < bytes).min(free.len().saturating_sub(1));
            let slot = if free.is_empty() { sizes.len() } else { free.remove(best).1 };
            sizes.resize(sizes.len().max(slot + 1), 0);
            sizes[slot] = sizes[slot].max(bytes);
            places[buffer] = Place::Slot(slot);
        }
        for &buffer in buffers.iter().filter(|&&buffer| last_use[buffer] == step) {
            if let Place::Slot(slot) = places[buffer]
                && let Err(at) = free.binary_search(&(sizes[slot], slot))
            {
                free.insert(at, (sizes[slot], slot));
            }
        }
    }
    (sizes, places)
}
