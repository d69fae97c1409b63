//! Tells the sources of a run what it will read, so that a disk works while the device does.

use std::ops::Range;

use super::{Binding, runner::Run};
use crate::{
    base::{IS_NATIVE, KIB, MIB},
    ir::{
        plan::{Part, Place, Step},
        program::BufferId,
    },
};

/// So much is on its way at a time. A browser holds that in memory of its own, where elsewhere the system's cache does.
const WINDOW: u64 = if IS_NATIVE { 128 * MIB } else { 16 * MIB };
/// Less is read in one go.
const MIN_BYTES: u64 = 64 * KIB;

/// The reads of a run, in order. Each has its *turn*: first come the inputs that become resident, and then the plan's steps.
#[derive(Default)]
pub(super) struct ReadAhead {
    reads: Vec<(usize, BufferId, Range<u64>)>,
    /// How many of them have had their turn, and how many were announced.
    done: usize,
    announced: usize,
    /// The bytes between those two.
    ahead: u64,
}

impl Run<'_> {
    /// `is_cold` says that kernels read some file in place for the first time.
    pub(super) fn list_reads(&mut self, arrivals: &[BufferId], is_cold: bool) {
        let (plan, mut reads) = (&self.compiled.plan, Vec::new());
        for (turn, &buffer) in arrivals.iter().enumerate() {
            reads.push((turn, buffer, 0..self.bytes(buffer)));
        }
        for (turn, step) in
            (arrivals.len()..).zip(&plan.steps).take_while(|_| plan.is_paged || is_cold)
        {
            match step {
                Step::Upload { buffer, part: Part::Bytes(it), .. } => {
                    reads.push((turn, *buffer, it.start..it.end.min(self.bytes(*buffer))));
                }
                &(Step::Dispatch(at) | Step::OnHost(at)) if IS_NATIVE => {
                    let dispatch = &self.compiled.program.dispatches[at];
                    let is_read_in_place = |&buffer: &BufferId| match self.bindings[buffer] {
                        _ if matches!(step, Step::OnHost(_)) => true,
                        Binding::AtHome(..) => {
                            plan.places[buffer] == Place::Resident
                                && dispatch.sparse_read().is_none()
                        }
                        _ => false,
                    };
                    reads.extend(
                        dispatch
                            .reads()
                            .into_iter()
                            .filter(is_read_in_place)
                            .map(|it| (turn, it, 0..self.bytes(it))),
                    );
                }
                _ => {}
            }
        }
        reads.retain(|it| it.2.end >= it.2.start + MIN_BYTES);
        self.read_ahead.reads = reads;
    }

    /// Announces the reads of the turns from this one on, as far as the window goes.
    pub(super) fn read_ahead_from(&mut self, turn: usize) {
        let ReadAhead { reads, done, announced, ahead } = &mut self.read_ahead;
        while let Some((_, _, range)) = reads.get(*done).filter(|it| it.0 < turn) {
            *ahead -= if done < announced { range.end - range.start } else { 0 };
            *done += 1;
        }
        *announced = (*announced).max(*done);
        while let Some((_, buffer, range)) = self
            .read_ahead
            .reads
            .get(self.read_ahead.announced)
            .filter(|_| self.read_ahead.ahead < WINDOW)
        {
            if let Some(home) = self.homes[*buffer].as_ref().filter(|_| !self.is_kept(*buffer)) {
                home.will_read(range.start..range.end.min(range.start + WINDOW));
            }
            self.read_ahead.ahead += range.end - range.start;
            self.read_ahead.announced += 1;
        }
    }

    #[cfg(target_arch = "wasm32")]
    fn is_kept(&self, _: BufferId) -> bool {
        false
    }
}
