//! What one call of a compiled function does to the cells.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use super::{
    recording::OP,
    state::{Slot, State},
};
use crate::{
    DType, Device, Error, Result, Tensor,
    base::atomically,
    device::{Node, NodeView, Verdict, replay::Results},
    ir::graph::Layout,
};

/// A result of the function, or the new value of a cell.
pub(super) struct Output {
    pub slot: Option<Slot>,
    /// Its place among the program's results unless it is empty, its shape and its dtype.
    pub value: Option<(Option<usize>, Layout, DType)>,
    /// The trace found no gradient there. If another thread has left one since, this adds to it.
    pub is_new_gradient: bool,
}

struct Change {
    slot: Slot,
    value: Option<Tensor>,
    adds: bool,
    before: Before,
}

enum Before {
    Nothing,
    /// Its place among the fallbacks. One more handle would keep the run from working in place.
    Fallback(usize),
    /// A gradient that is cleared, or something with no elements.
    Held(Tensor),
}

/// They are made when the run is queued, and undone if that fails or is withdrawn.
pub(super) struct Changes<'a, 'b> {
    state: &'b mut State<'a>,
    device: &'b Device,
    list: Vec<Change>,
    /// The members of the optimizer whose steps were counted.
    updated: Arc<[usize]>,
    /// The optimizer was told that the step may turn out void.
    is_open: bool,
    pub results: Arc<Results>,
    pub returned: Vec<Tensor>,
}

impl<'a, 'b> Changes<'a, 'b> {
    /// `forms` has the dtype and length of each of the program's results. `doubt` is for those that are
    /// returned: the cells hold good values whatever the verdict is.
    pub fn new(
        state: &'b mut State<'a>,
        outputs: &[Output],
        forms: &[(DType, usize)],
        device: &'b Device,
        doubt: Option<Verdict>,
    ) -> Self {
        let (mut list, mut fallbacks) = (Vec::new(), Vec::new());
        for &Output { slot, ref value, is_new_gradient: adds } in outputs {
            let Some(slot) = slot else { continue };
            let old = state.get(slot).filter(|_| !adds);
            let before = if let Some((Some(at), layout, dtype)) = value {
                let zeros = || Tensor::constant(0, &layout.shape, *dtype, device);
                let fallback = old.clone().unwrap_or_else(zeros);
                let (node, layout) = (fallback.node().clone(), fallback.layout().clone());
                fallbacks.push((*at, NodeView { node, layout }));
                old.map(|_| Before::Fallback(fallbacks.len() - 1))
            } else {
                old.map(Before::Held)
            };
            list.push(Change {
                slot,
                value: None,
                adds,
                before: before.unwrap_or(Before::Nothing),
            });
        }
        // They are younger than their fallbacks, as a node must be than its operands.
        let unfinished = Error::invalid(OP, "the call that was to compute this tensor failed");
        let mut is_cell = vec![false; forms.len()];
        fallbacks.iter().for_each(|it| is_cell[it.0] = true);
        let node = |(at, &(dtype, len)): (usize, _)| {
            let doubt = doubt.clone().filter(|_| !is_cell[at]);
            Node::lacking(unfinished.clone(), dtype, len, doubt)
        };
        let nodes: Vec<_> = forms.iter().enumerate().map(node).collect();
        let tensor = |output: &Output| {
            output.value.as_ref().map(|(place, layout, dtype)| match place {
                Some(at) => Tensor::showing(nodes[*at].clone(), layout.clone(), device),
                None => Tensor::constant(0, &layout.shape, *dtype, device),
            })
        };
        let returned = outputs.iter().filter(|it| it.slot.is_none()).filter_map(tensor).collect();
        let values = outputs.iter().filter(|it| it.slot.is_some()).map(tensor);
        list.iter_mut().zip(values).for_each(|(change, value)| change.value = value);
        let results = Arc::new(Results { nodes, fallbacks, has_failed: false.into() });
        Self { state, device, list, updated: Arc::default(), is_open: false, results, returned }
    }

    pub fn apply(&mut self, updated: &Arc<[usize]>, verdict: Option<Verdict>) -> Result<()> {
        for Change { slot, value, adds, .. } in &self.list {
            match (*slot, value.clone()) {
                (Slot::Gradient(at), Some(grad)) if *adds => {
                    self.state.parameters[at].add_to_grad(grad)?;
                }
                (slot, value) => self.state.put(slot, value),
            }
        }
        self.updated = updated.clone();
        self.count_steps(1);
        if let (Some(optimizer), Some(verdict)) = (&mut self.state.optimizer, verdict) {
            optimizer.open_steps.push((verdict, updated.clone()));
            self.is_open = true;
        }
        Ok(())
    }

    fn count_steps(&mut self, by: i64) {
        let optimizer = self.state.optimizer.as_mut().filter(|_| !self.updated.is_empty());
        let Some(optimizer) = optimizer else { return };
        for &at in self.updated.iter() {
            let steps = &mut optimizer.members[at].state.steps;
            *steps = steps.saturating_add_signed(by);
        }
        optimizer.steps = optimizer.steps.saturating_add_signed(by);
    }

    /// A cell that another thread has changed since is left as it is: what that built on now equals
    /// its fallback.
    fn undo(&mut self) {
        while let Some(Change { slot, value, before, .. }) = self.list.pop() {
            let before = match before {
                Before::Nothing => None,
                Before::Held(tensor) => Some(tensor),
                Before::Fallback(at) => {
                    let NodeView { node, layout } = self.results.fallbacks[at].1.clone();
                    Some(Tensor::showing(node, layout, self.device))
                }
            };
            match (slot, value, before) {
                (Slot::Gradient(at), None, Some(grad)) => {
                    let _ = self.state.parameters[at].add_to_grad(grad);
                }
                (_, Some(value), before) if self.state.node_in(slot) == Some(value.node().id) => {
                    self.state.put(slot, before);
                }
                _ => {}
            }
        }
        self.count_steps(-1);
        if let Some(optimizer) = self.state.optimizer.as_mut().filter(|_| self.is_open) {
            optimizer.open_steps.pop();
        }
    }
}

impl Drop for Changes<'_, '_> {
    fn drop(&mut self) {
        if self.results.has_failed.load(SeqCst) {
            atomically(|| self.undo());
        }
    }
}
