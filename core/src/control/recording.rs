//! One trace of a compiled function, and its replay.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::state::{Changes, Slot, State, is_on_host};
use crate::{
    DType, Device, Error, Result, Tensor,
    device::replay::{Call, Feed, Replay},
    error::require,
    graph::{Layout, Node, NodeView, Template},
    scope::{Scope, stand_in},
    tensor::HostCheck,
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

struct Output {
    slot: Option<Slot>,
    /// Its place among the program's results unless it is empty, its shape and its dtype.
    value: Option<(Option<usize>, Layout, DType)>,
}

pub(super) struct Recording {
    pub replay: Replay,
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
    /// Calls the function with stand-ins in place of the inputs and in all cells.
    pub fn of(
        function: &mut Function<'_>,
        inputs: &[Tensor],
        state: &mut State<'_>,
    ) -> Result<Self> {
        let mut scope = Scope::new(OP);
        let given: Vec<_> = inputs.iter().map(|it| scope.stand_in(it)).collect();
        let on_host = given.iter().zip(inputs).filter(|it| is_on_host(it.1));
        scope.on_host = on_host.map(|it| it.0.node().id).collect();
        scope.declared = Some(state.identities());
        let mut stand_ins: Vec<_> = given.iter().cloned().zip((0..).map(Source::Input)).collect();
        let (slots, mut before) = (state.slots(), Vec::new());
        let values: Vec<_> =
            slots.iter().map(|&slot| state.get(slot).map(|it| scope.stand_in(&it))).collect();
        let mut changes = Changes::to(state);
        for (&slot, value) in slots.iter().zip(values) {
            stand_ins.extend(value.clone().map(|it| (it, Source::Cell(slot))));
            before.push(value.as_ref().map(|it| it.node().id));
            // As a new leaf, it is told apart from a value that the function took before it was traced.
            let is_parameter = matches!(slot, Slot::Parameter(_));
            changes.set(
                slot,
                value.map(|it| if is_parameter { it.with_grad() } else { Ok(it) }).transpose()?,
            );
        }

        let (results, scope) = scope.run(|| function(&given))?;
        let keys = scope.keys.iter().enumerate();
        let keys = keys.flat_map(|(draw, key)| {
            [0, 1].map(|half| (key[half].node().id, Variable::Key(draw, half)))
        });
        let (variables, outputs) =
            (keys.collect(), results.into_iter().map(|it| (None, Some(it))).collect());
        let mut draft = Self { scope, stand_ins, outputs, variables, updated: Vec::new() };
        draft.update(changes.state)?;
        for (slot, before) in slots.into_iter().zip(before) {
            let after = changes.state.get(slot);
            draft.outputs.extend(
                (after.as_ref().map(|it| it.node().id) != before).then_some((Some(slot), after)),
            );
        }
        // Each result needs a buffer that the program fills.
        for output in draft.outputs.iter_mut().filter_map(|it| it.1.as_mut()) {
            let dense = output.detach().contiguous()?;
            let is_own = dense.node().id > draft.scope.start.node && dense.node().is_pending();
            *output = if is_own { dense } else { dense.copy()? };
        }
        Ok(draft)
    }

    /// Adds the optimizer's step, if there is one.
    fn update(&mut self, state: &State<'_>) -> Result<()> {
        let Some(optimizer) = &state.optimizer else { return Ok(()) };
        for (at, member) in optimizer.members.iter().enumerate() {
            let (value, Some(grad)) = (member.parameter.tensor(), member.parameter.grad()) else {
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
            member.parameter.set(&member.rule.update(&value, &grad, &mut moments, &factors)?)?;
            member.parameter.zero_grad();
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
        let nodes: Vec<_> = stand_ins.clone().map(|it| it.0.node()).collect();
        let (replay, lowered) = device.turn().await?.lower(&roots, &nodes)?;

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
        Ok(Recording {
            replay,
            device,
            outputs: self
                .outputs
                .iter()
                .map(|(slot, it)| Output { slot: *slot, value: it.as_ref().map(form) })
                .collect(),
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
                        (None, &Slot::Moment(at, _)) => Tensor::zeros(
                            state.parameters[at].tensor().shape(),
                            DType::F32,
                            &self.device,
                        )?,
                        (value, _) => value.expect("the signature says which gradients there are"),
                    };
                    (exclusive(&value, &mut seen)?.node().clone(), true)
                }
            };
            Ok(Feed { node, is_spent: false, may_be_computed })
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

    /// The inputs are [`exclusive`]. If it fails, the cells are left as they were.
    pub async fn run(&self, inputs: &[Tensor], state: &mut State<'_>) -> Result<Vec<Tensor>> {
        for (at, layout, check) in &self.checks {
            check.run(&NodeView { node: inputs[*at].node().clone(), layout: layout.clone() })?;
        }
        let arguments = self.arguments(state);
        let mut feeds = self.feeds(inputs, state)?;
        let pending: Vec<_> =
            feeds.iter().map(|it| &it.node).filter(|it| it.value().is_none()).collect();
        self.device.eval(&pending).await?;
        // Whoever reads a cell from here on waits for the run.
        let mut turn = self.device.turn().await?;
        let unfinished = Error::invalid(OP, "the call that was to compute this tensor failed");
        let results =
            self.results.iter().map(|&(dtype, len)| Node::lacking(unfinished.clone(), dtype, len));
        let (results, mut changes, mut returned) =
            (results.collect::<Vec<_>>(), Changes::to(state), Vec::new());
        for Output { slot, value } in &self.outputs {
            let value = value.as_ref().map(|(place, layout, dtype)| match place {
                Some(at) => Tensor::showing(results[*at].clone(), layout.clone(), &self.device),
                None => Tensor::constant(0, &layout.shape, *dtype, &self.device),
            });
            match slot {
                Some(slot) => changes.set(*slot, value),
                None => returned.extend(value),
            }
        }
        // A value is spent if only its feed holds it, and perhaps the note of how to undo its change.
        let noted = changes.before.iter().filter_map(|it| it.1.as_ref());
        let noted: FxHashSet<_> =
            noted.filter(|it| it.is_only_handle()).map(|it| it.node().id).collect();
        for (feed, source) in feeds.iter_mut().zip(&self.sources) {
            feed.is_spent = matches!(source, Source::Cell(Slot::Parameter(_) | Slot::Moment(..)))
                && Arc::strong_count(&feed.node) == 1 + usize::from(noted.contains(&feed.node.id));
        }
        turn.replay(&Call {
            replay: &self.replay,
            inputs: &feeds,
            arguments: &arguments,
            results: &results,
        })
        .await?;
        changes.commit();
        if let Some(optimizer) = &mut state.optimizer {
            self.updated.iter().for_each(|&at| optimizer.members[at].state.steps += 1);
            optimizer.steps += 1;
        }
        Ok(returned)
    }
}
