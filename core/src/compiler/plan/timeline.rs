//! When each buffer of a program is used.

use super::Needs;
use crate::{
    base::{IS_NATIVE, sort_by_number},
    ir::program::{BufferId, Dispatch, Program, Role},
};

pub(super) struct Timeline<'a> {
    pub program: &'a Program,
    /// The dispatch that runs at each time. One may run twice.
    pub order: Vec<usize>,
    /// For each buffer, in order of time.
    pub uses: Vec<Vec<Use>>,
    /// For each time, whether the host does that dispatch. Its uses are then not listed.
    pub is_hosted: Vec<bool>,
    /// For each buffer, the last such time at which it is used.
    pub last_on_host: Vec<Option<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct Use {
    pub time: usize,
    pub writes: bool,
    /// What the buffer held before does not matter.
    pub is_fresh: bool,
}

/// A use, as the dispatch sees it.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub buffer: BufferId,
    /// Its place among the buffer's uses.
    pub at: usize,
    /// The time of the next, if that needs what this leaves.
    pub next: Option<usize>,
}

/// The buffers that a dispatch uses, each once, and whether it writes them.
pub(super) fn operands(dispatch: &Dispatch) -> Vec<(BufferId, bool)> {
    let mut all: Vec<_> = dispatch.reads().into_iter().map(|buffer| (buffer, false)).collect();
    for buffer in dispatch.writes() {
        all.retain(|it| it.0 != buffer);
        all.push((buffer, true));
    }
    all
}

impl<'a> Timeline<'a> {
    pub fn of(program: &'a Program, order: Vec<usize>) -> Self {
        let mut uses: Vec<Vec<Use>> = vec![Vec::new(); program.buffers.len()];
        for (time, &dispatch) in order.iter().enumerate() {
            for (buffer, writes) in operands(&program.dispatches[dispatch]) {
                let is_fresh = !matches!(program.buffers[buffer].role, Role::Input(_))
                    && uses[buffer].first().is_none_or(|first| order[first.time] == dispatch);
                uses[buffer].push(Use { time, writes, is_fresh });
            }
        }
        Self {
            program,
            is_hosted: vec![false; order.len()],
            last_on_host: vec![None; uses.len()],
            order,
            uses,
        }
    }

    pub fn bytes(&self, buffer: BufferId) -> u64 {
        self.program.buffers[buffer].bytes
    }

    pub fn dispatch_at(&self, time: usize) -> &'a Dispatch {
        &self.program.dispatches[self.order[time]]
    }

    /// Whether a buffer is there before the run or after it.
    pub fn outlasts(&self, buffer: BufferId) -> bool {
        self.program.buffers[buffer].role != Role::Temporary
    }

    /// For each time, those of the buffers that are not resident, largest first.
    pub fn visits(&self, residents: &[bool]) -> Vec<Vec<Visit>> {
        let (mut buffers, mut all) = (
            (0..self.uses.len()).filter(|&it| !residents[it]).collect::<Vec<_>>(),
            vec![Vec::new(); self.order.len()],
        );
        sort_by_number(&mut buffers, |&it| (!self.bytes(it)).into());
        for buffer in buffers {
            for (at, this) in self.uses[buffer].iter().enumerate() {
                let next =
                    self.uses[buffer].get(at + 1).filter(|it| !it.is_fresh).map(|it| it.time);
                all[this.time].push(Visit { buffer, at, next });
            }
        }
        all
    }

    pub fn is_used_on_host(&self, buffer: BufferId) -> bool {
        IS_NATIVE && self.last_on_host[buffer].is_some()
    }

    /// The bytes of the temporaries that are in use at each time, if nothing moves.
    pub fn pressure(&self) -> Vec<u64> {
        let mut changes = vec![0u64; self.order.len() + 1];
        for (buffer, uses) in self.uses.iter().enumerate().filter(|it| !self.outlasts(it.0)) {
            if let (Some(first), Some(last)) = (uses.first(), uses.last()) {
                changes[first.time] = changes[first.time].wrapping_add(self.bytes(buffer));
                changes[last.time + 1] = changes[last.time + 1].wrapping_sub(self.bytes(buffer));
            }
        }
        (1..changes.len()).for_each(|at| changes[at] = changes[at].wrapping_add(changes[at - 1]));
        changes
    }

    /// The time at which the temporaries take most.
    pub fn peak(&self) -> usize {
        let pressure = self.pressure();
        (0..pressure.len()).max_by_key(|&time| pressure[time]).unwrap_or(0)
    }

    pub fn needs(&self, bytes: u64) -> Needs {
        let mut needs = Needs { bytes, op: "eval", working_set: 0 };
        for dispatch in &self.program.dispatches {
            let working_set = operands(dispatch).iter().map(|it| self.bytes(it.0)).sum();
            if working_set > needs.working_set {
                needs = Needs { bytes, op: dispatch.name(), working_set };
            }
        }
        needs
    }
}
