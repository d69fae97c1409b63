//! One trace of a compiled function, and its replay.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    changes::{Changes, Output},
    state::{Signature, Slot, State, is_on_host},
};
use crate::{
    DType, Device, Error, Result, Tensor,
    base::{atomically, require},
    device::{
        Node, NodeView, Template,
        replay::{Call, Feed, Replay},
    },
    ir::graph::Layout,
    optim::Optimizer,
    tensor::{
        HostCheck,
        scope::{Scope, stand_in},
    },
};

pub(super) const OP: &str = "compile";

pub(super) type Function<'a> = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

/// Where an input of the program comes from.
#[derive(Clone)]
enum Source {
    Input(usize),
    Cell(Slot),
    /// A tensor that the function found elsewhere, or made from the host's data.
    Constant(Arc<Node>),
}

/// An argument of the program that each replay sets afresh.
#[derive(Clone, Copy)]
enum Variable {
    /// A draw, and a half of its key.
    Key(usize, usize),
    /// A member of the optimizer, and one of its factors.
    Factor(usize, usize),
}

/// What calling the function left.
pub(super) struct Draft {
    scope: Scope,
    stand_ins: Vec<(Tensor, Source)>,
    /// The function's results, and then the cells' new values. A gradient may be cleared.
    outputs: Vec<(Option<Slot>, Option<Tensor>)>,
    variables: FxHashMap<u64, Variable>,
    updated: Vec<usize>,
}

pub(super) struct Recording {
    pub replay: Arc<Replay>,
    device: Device,
    sources: Vec<Source>,
    outputs: Vec<Output>,
    /// The dtype and length of each of the program's results.
    results: Vec<(DType, usize)>,
    arguments: Vec<u32>,
    variables: Vec<(usize, Variable)>,
    draws: usize,
    /// The members of the optimizer that a step changes.
    updated: Vec<usize>,
    /// Each with the input that it is for, and its view of that.
    checks: Vec<(usize, Layout, HostCheck)>,
}

impl Draft {
    /// Calls the function with stand-ins in place of the inputs, and twins in place of all cells.
    pub fn of(
        function: &mut Function<'_>,
        inputs: &[Tensor],
        state: &State<'_>,
        signature: &Signature,
    ) -> Result<Self> {
        let mut scope = Scope::new(OP);
        let given: Vec<_> = inputs.iter().map(|it| scope.stand_in(it)).collect();
        let on_host = given.iter().zip(inputs).filter(|it| is_on_host(it.1));
        scope.on_host = on_host.map(|it| it.0.node().id).collect();
        let mut stand_ins: Vec<_> = given.iter().cloned().zip((0..).map(Source::Input)).collect();
        let (twin, slots) = (state.twin(&mut scope, signature), state.slots());
        let cell = |&slot: &Slot| Some((twin.get(slot)?, Source::Cell(slot)));
        stand_ins.extend(slots.iter().filter_map(cell));
        let before: Vec<_> = slots.iter().map(|&slot| twin.node_in(slot)).collect();

        let (results, scope) = scope.run(|| function(&given))?;
        let keys = scope.keys.iter().enumerate();
        let keys = keys.flat_map(|(draw, key)| {
            [0, 1].map(|half| (key[half].node().id, Variable::Key(draw, half)))
        });
        let (variables, outputs) =
            (keys.collect(), results.into_iter().map(|it| (None, Some(it))).collect());
        let mut draft = Self { scope, stand_ins, outputs, variables, updated: Vec::new() };
        if let Some(optimizer) = &state.optimizer {
            draft.update(optimizer, &twin)?;
        }
        let changed = slots.into_iter().zip(before).filter(|it| twin.node_in(it.0) != it.1);
        draft.outputs.extend(changed.map(|(slot, _)| (Some(slot), twin.get(slot))));
        // Each result needs a buffer that the program fills, and no two cells share one.
        let mut in_cells = FxHashSet::default();
        for (slot, output) in &mut draft.outputs {
            let Some(output) = output else { continue };
            let dense = output.detach().contiguous()?;
            let is_own = (dense.node().id > draft.scope.start.node && dense.node().is_pending())
                && (slot.is_none() || in_cells.insert(dense.node().id));
            *output = if is_own { dense } else { dense.copy()? };
        }
        Ok(draft)
    }

    /// Adds the optimizer's step.
    fn update(&mut self, optimizer: &Optimizer, twin: &State<'_>) -> Result<()> {
        for (at, (member, parameter)) in optimizer.members.iter().zip(&twin.parameters).enumerate()
        {
            let (value, Some(grad)) = (parameter.tensor(), parameter.grad()) else {
                continue;
            };
            let slots = (0..member.rule.state_names().len()).map(|it| Slot::Moment(at, it));
            let like_value = |_| stand_in(OP, value.shape(), DType::F32, value.device());
            let mut moments: Vec<_> = slots.clone().map(like_value).collect();
            self.stand_ins.extend(moments.iter().cloned().zip(slots.clone().map(Source::Cell)));
            let factors = [0, 1, 2].map(|factor| {
                let constant = Tensor::constant(0, &[], DType::F32, value.device());
                self.variables.insert(constant.node().id, Variable::Factor(at, factor));
                constant
            });
            parameter.set(&member.rule.update(&value, &grad, &mut moments, &factors)?)?;
            parameter.zero_grad();
            self.outputs.extend(slots.map(Some).zip(moments.into_iter().map(Some)));
            self.updated.push(at);
        }
        require!(
            !self.updated.is_empty(),
            OP,
            "no parameter has a gradient; call backward in the function"
        );
        Ok(())
    }

    /// Evaluates, once and for all, what the function takes from outside.
    pub async fn finish(self, device: Option<Device>) -> Result<Recording> {
        let values: Vec<_> = self.outputs.iter().filter_map(|it| it.1.as_ref()).collect();
        let device = device.or(values.first().map(|it| it.device().clone()));
        let device =
            device.ok_or_else(|| Error::invalid(OP, "the function takes and gives nothing"))?;
        for value in &values {
            require!(
                *value.device() == device,
                OP,
                "it runs on {device} alone, and gives {value:?}"
            );
        }
        let roots: Vec<_> = values.iter().filter(|it| it.numel() > 0).map(|it| it.node()).collect();
        let outside = Template::surroundings(OP, &roots, self.scope.start.node)?;
        device.eval(&outside.iter().collect::<Vec<_>>()).await?;
        let stand_ins = self.stand_ins.iter().filter(|it| it.0.numel() > 0);
        let nodes = stand_ins.clone().map(|it| it.0.node().clone()).collect();
        let (replay, lowered) =
            device.lower(roots.iter().map(|&it| it.clone()).collect(), nodes).await?;

        let sources: FxHashMap<_, _> =
            stand_ins.map(|(it, source)| (it.node().id, source.clone())).collect();
        let places: FxHashMap<u64, usize> = lowered.results.iter().copied().zip(0..).collect();
        let mut results = vec![(DType::F32, 0); places.len()];
        roots.iter().for_each(|root| results[places[&root.id]] = (root.dtype, root.len));
        let form =
            |it: &Tensor| (places.get(&it.node().id).copied(), it.layout().clone(), it.dtype());
        let source =
            |node: Arc<Node>| sources.get(&node.id).cloned().unwrap_or(Source::Constant(node));
        let variable = |&(id, at): &(u64, usize)| Some((at, *self.variables.get(&id)?));
        let check = |(view, check): (NodeView, HostCheck)| match sources[&view.node.id] {
            Source::Input(at) => (at, view.layout, check),
            _ => unreachable!("only inputs are checked on the host"),
        };
        let is_traced = |slot: &Slot| {
            self.stand_ins.iter().any(|it| matches!(it.1, Source::Cell(cell) if cell == *slot))
        };
        let output = |(slot, value): &(Option<Slot>, Option<Tensor>)| Output {
            slot: *slot,
            value: value.as_ref().map(form),
            is_new_gradient: slot
                .is_some_and(|it| matches!(it, Slot::Gradient(_)) && !is_traced(&it)),
        };
        Ok(Recording {
            replay: Arc::new(replay),
            device,
            outputs: self.outputs.iter().map(output).collect(),
            results,
            variables: lowered.constants.iter().filter_map(variable).collect(),
            sources: lowered.inputs.into_iter().map(source).collect(),
            arguments: lowered.arguments,
            draws: self.scope.keys.len(),
            updated: self.updated,
            checks: self.scope.checks.into_iter().map(check).collect(),
        })
    }
}

/// Dense, and in a node that no other input of the program is.
pub(super) fn exclusive(value: &Tensor, seen: &mut FxHashSet<u64>) -> Result<Tensor> {
    let dense = value.contiguous()?;
    if seen.insert(dense.node().id) { Ok(dense) } else { dense.copy() }
}

impl Recording {
    fn feeds(&self, inputs: &[Tensor], state: &State<'_>) -> Result<Vec<Feed>> {
        let mut seen: FxHashSet<_> = inputs.iter().map(|it| it.node().id).collect();
        let feed = |source: &Source| {
            let (node, may_be_computed) = match source {
                Source::Input(at) => (inputs[*at].node().clone(), !is_on_host(&inputs[*at])),
                Source::Constant(node) if seen.insert(node.id) => (node.clone(), false),
                Source::Constant(node) => {
                    let whole =
                        Tensor::showing(node.clone(), Layout::dense(&[node.len]), &self.device);
                    (whole.copy()?.node().clone(), false)
                }
                Source::Cell(slot) => {
                    let value = match (state.get(*slot), slot) {
                        (Some(value), _) => value,
                        (None, &Slot::Moment(at, _)) => {
                            let like = state.parameters[at].tensor();
                            Tensor::zeros(like.shape(), DType::F32, &self.device)?
                        }
                        // Another thread has cleared it since the call began.
                        (None, &Slot::Gradient(at)) => state.parameters[at].tensor().zeros_like(),
                        (None, _) => unreachable!("parameters and buffers always have a value"),
                    };
                    (exclusive(&value, &mut seen)?.node().clone(), true)
                }
            };
            let is_spent = matches!(source, Source::Cell(Slot::Parameter(_) | Slot::Moment(..)));
            Ok(Feed { node, is_spent, may_be_computed })
        };
        self.sources.iter().map(feed).collect()
    }

    fn arguments(&self, state: &State<'_>) -> Vec<u32> {
        let keys: Vec<_> = (0..self.draws).map(|_| self.device.next_random_key()).collect();
        let mut arguments = self.arguments.clone();
        for &(at, variable) in &self.variables {
            arguments[at] = match variable {
                Variable::Key(draw, half) => (keys[draw] >> (32 * half)) as u32,
                Variable::Factor(member, factor) => {
                    state.optimizer.as_ref().map_or(0, |it| it.factors(member)[factor])
                }
            };
        }
        arguments
    }

    /// Which node each cell that it reads holds.
    fn versions(&self, state: &State<'_>) -> Vec<Option<u64>> {
        let version =
            |it: &Source| if let Source::Cell(slot) = it { state.node_in(*slot) } else { None };
        self.sources.iter().map(version).collect()
    }

    /// The inputs are [`exclusive`]. If it fails before it has begun to overwrite the cells, they are
    /// left as they were.
    pub async fn run(&self, inputs: &[Tensor], state: &mut State<'_>) -> Result<Vec<Tensor>> {
        for (at, layout, check) in &self.checks {
            check.run(&NodeView { node: inputs[*at].node().clone(), layout: layout.clone() })?;
        }
        let arguments = self.arguments(state);
        let (versions, feeds) = atomically(|| (self.versions(state), self.feeds(inputs, state)));
        let mut feeds = feeds?;
        let pending: Vec<_> =
            feeds.iter().map(|it| &it.node).filter(|it| it.value().is_none()).collect();
        self.device.eval(&pending).await?;

        let (mut changes, ticket) = atomically(|| -> Result<_> {
            if self.versions(state) != versions {
                feeds = self.feeds(inputs, state)?;
            }
            let mut changes = Changes::new(state, &self.outputs, &self.results, &self.device);
            let (replay, results) = (self.replay.clone(), changes.results.clone());
            // It is queued first, so whoever reads a cell from here on waits for the run.
            let ticket = self.device.replay(Call { replay, inputs: feeds, arguments, results });
            changes.apply(&self.updated)?;
            Ok((changes, ticket))
        })?;
        ticket.await.map(|()| std::mem::take(&mut changes.returned))
    }
}
