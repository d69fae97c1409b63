//! Makes a [`Plan`], as a pure function of a program and a number of bytes.

#[cfg(not(target_arch = "wasm32"))]
mod bounds;
mod order;
mod recompute;
mod residents;
mod slots;
mod stays;
#[cfg(test)]
mod tests;
mod timeline;

#[cfg(not(target_arch = "wasm32"))]
pub(crate) use self::bounds::Bounds;
use self::{slots::Packing, timeline::Timeline};
use crate::ir::{
    plan::Plan,
    program::{Program, Role},
};

/// The least room in which a program runs, and the op that needs most.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    pub bytes: u64,
    pub op: &'static str,
    pub working_set: u64,
}

/// The plan that moves nothing.
pub(crate) fn unpaged(program: &Program) -> Plan {
    let timeline = Timeline::of(program, (0..program.dispatches.len()).collect());
    let residents: Vec<_> = program.buffers.iter().map(|it| it.role != Role::Temporary).collect();
    let stays = timeline.stays(&residents, &|_, _| false);
    timeline.plan(&residents, Packing::of(stays, false))
}

/// Fits a program into `room` bytes, and moves as little as that takes. `work_per_byte` is how much
/// arithmetic is as dear as moving a byte.
pub(crate) fn paged(program: &Program, room: u64, work_per_byte: u64) -> Result<Plan, Needs> {
    let mut timeline = Timeline::of(program, order::early_consumers(program));
    let mut residents = residents::pinned(program);
    // It is best if only inputs and results move, since many of those are clean.
    let streaming = |timeline: &Timeline<'_>| {
        let stays =
            timeline.stays(&residents, &|buffer, gap| timeline.outlasts(buffer) && gap.len > 2);
        Packing::with_prefetch(stays, room)
    };
    let mut packing = streaming(&timeline);
    if packing.bytes() > room {
        // It aims lower, since a repeat needs room for its operands too.
        let order = timeline.with_recomputation(packing.bytes() - room + room / 8, work_per_byte);
        timeline = Timeline::of(program, order);
        packing = streaming(&timeline);
    }
    if let Some(spare) = room.checked_sub(packing.bytes()) {
        residents::choose(program, &packing.stays, spare, u64::MAX, &mut residents);
        return Ok(timeline.plan(&residents, packing.without(&residents)));
    }

    let least = Packing::of(timeline.stays(&residents, &|_, _| true), false);
    let spare = room.checked_sub(least.bytes()).ok_or_else(|| timeline.needs(least.bytes()))?;
    // Each write-back costs a wait, however small it is.
    let room =
        room - residents::choose(program, &least.stays, spare / 16, room / 1024, &mut residents);
    // Slots hold less than their sum, by a share that shows only once they are packed.
    let fit = |residents: &[bool], room: u64| {
        let (mut best, mut fits, mut too_much) = (least.clone().without(residents), 0u64, room);
        for _ in 0..6 {
            let cap = fits.midpoint(too_much);
            let packing = Packing::with_prefetch(timeline.stays_within(residents, cap), room);
            match packing.bytes() <= room {
                true => (best, fits) = (packing, cap),
                false => too_much = cap,
            }
        }
        best
    };
    let first = fit(&residents, room);
    // A resident pushes out a temporary of its size, but it may well save more than that costs.
    let (mut more, paying) =
        (residents.clone(), residents::worth_their_room(&timeline, &first.stays));
    let taken =
        residents::choose(program, &paying, (room - least.bytes()) / 2, u64::MAX, &mut more);
    let mut plan = timeline.plan(&residents, first);
    if taken > 0 {
        let other = timeline.plan(&more, fit(&more, room - taken));
        if other.uploads + other.downloads < plan.uploads + plan.downloads {
            plan = other;
        }
    }
    Ok(plan)
}

/// The op of a program that needs most.
pub(crate) fn needs_of(program: &Program) -> Needs {
    Timeline::of(program, (0..program.dispatches.len()).collect()).needs(0)
}
