//! Leaves an optimizer's updates to the host, where their state lies there.
//!
//! On the device, Adam's update moves two averages in, and those and the weight out. On the host it only
//! needs the gradient.

use super::timeline::{Timeline, operands};
use crate::{
    ir::{
        plan::{Place, Plan},
        program::{Dispatch, Kernel, Program, Role, Store, View},
    },
    storage::allocation_size,
};

/// In dispatches.
const LONG_AGO: usize = 64;

/// Whether it makes the whole of each result, element by element.
fn is_elementwise(dispatch: &Dispatch, program: &Program) -> bool {
    let Kernel::Elementwise { count } = dispatch.kernel else { return false };
    dispatch.epilogue.stores.iter().all(|Store { to, shift, .. }| {
        (to.view == View::dense(count) && shift.is_none())
            && program.buffers[to.buffer].bytes == allocation_size(to.dtype.bytes(count))
    })
}

impl Timeline<'_> {
    /// The same work, with the host doing the updates of what a plan does not keep resident, if there are any.
    pub fn with_hosting(mut self, plan: &Plan) -> Option<Self> {
        for time in (0..self.order.len()).rev() {
            let dispatch = self.dispatch_at(time);
            if !((self.is_update(dispatch, plan) || self.is_late_sum(time))
                && is_elementwise(dispatch, self.program)
                && self.may_leave(time))
            {
                continue;
            }
            self.is_hosted[time] = true;
            for (buffer, _) in operands(dispatch) {
                self.uses[buffer].retain(|it| it.time != time);
                self.last_on_host[buffer].get_or_insert(time);
            }
        }
        self.is_hosted.contains(&true).then_some(self)
    }

    /// Whether it has several results that outlast the run, and overwrites an input that is not resident.
    fn is_update(&self, dispatch: &Dispatch, plan: &Plan) -> bool {
        let is_streamed =
            |buffer| self.program.input(buffer).is_some() && plan.places[buffer] != Place::Resident;
        (dispatch.writes().count() > 1 && dispatch.writes().all(|it| self.outlasts(it)))
            && dispatch.writes().any(is_streamed)
    }

    /// Whether only the host needs its result, for which a term from long ago would have to come back. The gradient of a weight that
    /// serves at both ends of a model is such a sum.
    fn is_late_sum(&self, time: usize) -> bool {
        let [terms @ .., (sum, _)] = &operands(self.dispatch_at(time))[..] else { return false };
        let is_old = |&(term, _): &(usize, bool)| {
            let last_write = self.uses[term].iter().rfind(|it| it.writes);
            self.bytes(term) >= self.bytes(*sum)
                && last_write.is_some_and(|it| it.time + LONG_AGO < time)
        };
        (self.is_used_on_host(*sum) && self.uses[*sum].len() == 1) && terms.iter().any(is_old)
    }

    /// The host may be late. So the device must never again use what it writes, or write what it reads.
    fn may_leave(&self, time: usize) -> bool {
        operands(self.dispatch_at(time)).into_iter().all(|(buffer, writes)| {
            let is_pinned =
                matches!(self.program.buffers[buffer].role, Role::Input(it) if it.is_pinned);
            let mut later = self.uses[buffer].iter().rev().take_while(|it| it.time > time);
            !is_pinned && later.all(|it| !writes && !it.writes)
        })
    }
}
