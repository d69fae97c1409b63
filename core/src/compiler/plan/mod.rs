//! Makes a [`Plan`], as a pure function of a program and a number of bytes.

#[cfg(not(target_arch = "wasm32"))]
mod bounds;
mod demand;
mod eviction;
mod hosting;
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
pub(crate) use self::stays::STEP_COST;
use self::{demand::Demand, slots::Packing, stays::Stay, timeline::Timeline};
use crate::{
    base::IS_NATIVE,
    ir::{
        plan::Plan,
        program::{Program, Role},
    },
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
    whole(&Timeline::of(program, (0..program.dispatches.len()).collect()))
}

fn whole(timeline: &Timeline<'_>) -> Plan {
    let residents: Vec<_> =
        timeline.program.buffers.iter().map(|it| it.role != Role::Temporary).collect();
    let stays = timeline.stays(&residents);
    timeline.plan(&residents, Packing::of(stays, false))
}

/// What a device can do in place of moving data.
#[derive(Clone, Copy)]
pub(crate) struct Means {
    /// How much arithmetic is as dear as moving a byte.
    pub work_per_byte: u64,
    /// Whether the host can take on an optimizer's updates.
    pub has_host: bool,
}

/// Fits a program into `room` bytes, and moves as little as that takes.
pub(crate) fn paged(program: &Program, room: u64, means: Means) -> Result<Plan, Needs> {
    let mut timeline = Timeline::of(program, order::for_paging(program));
    let mut plan = within(&timeline, room)?;
    // It aims lower, since a repeat needs room for its operands too.
    let excess = (whole(&timeline).bytes + room / 4).saturating_sub(room);
    let (order, work) = timeline.with_recomputation(excess, room / 4, means.work_per_byte);
    let mut for_repeats = 0;
    if plan.is_paged && work > 0 {
        let repeating = Timeline::of(program, order);
        if plan.take_if_cheaper(within(&repeating, room), work / means.work_per_byte) {
            (timeline, for_repeats) = (repeating, work / means.work_per_byte);
        }
    }
    if IS_NATIVE
        && means.has_host
        && let Some(hosting) = timeline.with_hosting(&plan)
    {
        plan.take_if_cheaper(within(&hosting, room), for_repeats);
    }
    Ok(plan)
}

impl Plan {
    /// The other also costs `extra`. Says whether it took that.
    fn take_if_cheaper(&mut self, other: Result<Self, Needs>, extra: u64) -> bool {
        let cheaper = other.ok().filter(|it| it.cost + extra < self.cost);
        cheaper.map(|it| *self = Self { cost: it.cost + extra, ..it }).is_some()
    }
}

fn within(timeline: &Timeline<'_>, room: u64) -> Result<Plan, Needs> {
    let mut residents = residents::pinned(timeline.program);
    // It is best if only inputs and results move, since many of those are clean.
    let packing = Packing::with_prefetch(timeline.stays(&residents), room);
    let Some(spare) = room.checked_sub(packing.bytes()) else {
        return when_tight(timeline, &packing.stays, room);
    };
    let unused =
        spare - residents::choose(timeline, &packing.stays, spare, u64::MAX, &mut residents);
    let mut plan = timeline.plan(&residents, packing.clone().without(&residents));
    // What the host updates is never resident, but may stay from one use to the next.
    if IS_NATIVE && unused > room / 16 && timeline.is_hosted.contains(&true) {
        plan.take_if_cheaper(when_tight(timeline, &packing.stays, room), 0);
    }
    Ok(plan)
}

/// Anything may leave the device. `stays` are those of a plan in which only inputs and results do.
fn when_tight(timeline: &Timeline<'_>, stays: &[Stay], room: u64) -> Result<Plan, Needs> {
    let mut residents = residents::pinned(timeline.program);
    let demand = Demand::of(timeline, &residents);
    let least = demand.bytes(&demand.within(0).most);
    let spare = room.checked_sub(least).ok_or_else(|| timeline.needs(least))?;
    // Each write-back costs a wait, however small it is.
    let room = room - residents::choose(timeline, stays, spare / 16, room / 1024, &mut residents);
    let (mut plan, stays) = through_slots(timeline, &residents, room);
    // A resident pushes out a temporary of its size, but it may well save more than that costs.
    let paying = residents::worth_their_room(timeline, &stays);
    let taken = residents::choose(timeline, &paying, (room - least) / 2, u64::MAX, &mut residents);
    if taken > 0 {
        plan.take_if_cheaper(Ok(through_slots(timeline, &residents, room - taken).0), 0);
    }
    Ok(plan)
}

/// Pages all but the residents, with the stays that this makes.
fn through_slots(timeline: &Timeline<'_>, residents: &[bool], room: u64) -> (Plan, Vec<Stay>) {
    const PARTS: u64 = 16;
    let demand = Demand::of(timeline, residents);
    let (ideal, held_in) =
        (demand.within(room), |parts: u64| demand.within(room / PARTS * parts).most);
    // Slots that are sure to hold a share of the room suit many small buffers, and slots for the tightest moments a few large ones.
    let most = demand::largest(PARTS, |parts| demand.bytes(&held_in(parts)) <= room);
    let [sure, tight] = [most, 0].map(|parts| {
        let slots = demand.slots(&demand.fill(&held_in(parts), &ideal, room));
        let packing = timeline.page_through(slots, &demand.visits).without(residents);
        (timeline.plan(residents, packing.clone()), packing.stays)
    });
    if tight.0.cost < sure.0.cost { tight } else { sure }
}

/// The op of a program that needs most.
pub(crate) fn needs_of(program: &Program) -> Needs {
    Timeline::of(program, (0..program.dispatches.len()).collect()).needs(0)
}
