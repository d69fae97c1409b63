//! One trace of a compiled function, and its replay.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{
    changes::{Changes, Output},
    state::{Slot, State, is_on_host},
};
use crate::{
    DType, Device, Result, Scalar, Tensor,
    base::{KIB, atomically},
    device::{
        Lookups, Node, NodeView, Verdict,
        replay::{Call, Feed, Replay},
    },
    ir::graph::Layout,
    tensor::HostCheck,
};

pub(super) const OP: &str = "compile";

/// A loop that reads nothing still hears of a bad index after so many calls.
const MAX_OPEN_CALLS: usize = 64;
/// A run cannot be cancelled or tried again once it has overwritten a cell. That is not worth it
/// for a buffer as small as a running mean, which changes early in a run.
const MIN_BYTES_IN_PLACE: u64 = 32 * KIB;

/// Where an input that each call gives comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Input(usize),
    Cell(Slot),
}

/// An argument of the program that each replay sets afresh.
#[derive(Clone, Copy)]
pub(super) enum Variable {
    /// A draw, and a half of its key.
    Key(usize, usize),
    /// A member of the optimizer, one of its factors, and a word of that in a dtype.
    Factor(usize, usize, DType, usize),
    /// A scalar, and a word of it in a dtype.
    Word(usize, DType, usize),
    /// A scalar that is a position, and the stride that makes it an offset.
    Multiple(usize, usize),
    /// That of the call's late checks.
    FirstCode,
}

/// A check of indices that the host has at each call.
pub(super) enum Check {
    /// An input, and the view of it that is checked.
    Input(usize, Layout, HostCheck),
    /// A scalar, and how many elements show it.
    Scalar(usize, usize, HostCheck),
}

pub(super) struct Recording {
    pub replay: Arc<Replay>,
    pub device: Device,
    pub sources: Vec<Source>,
    /// The ids of the nodes that the function found elsewhere, or made from the host's data.
    pub constants: FxHashSet<u64>,
    pub outputs: Vec<Output>,
    /// The dtype and length of each of the program's results.
    pub results: Vec<(DType, usize)>,
    pub arguments: Vec<u32>,
    /// Each with its place among the arguments.
    pub variables: Vec<(usize, Variable)>,
    pub draws: usize,
    /// The members of the optimizer that a step changes.
    pub updated: Arc<[usize]>,
    pub checks: Vec<Check>,
    /// Those that it checks late, if there are any.
    pub lookups: Option<Lookups>,
}

impl Recording {
    /// Each is dense, and in a node that no other input of the program is.
    fn feeds(&self, inputs: &[Tensor], state: &State<'_>) -> Result<Vec<Feed>> {
        let mut seen = FxHashSet::with_capacity_and_hasher(self.sources.len(), Default::default());
        let mut feeds = Vec::with_capacity(self.sources.len());
        for source in &self.sources {
            let (mut node, may_be_computed) = match *source {
                Source::Input(at) => (inputs[at].node().clone(), !is_on_host(&inputs[at])),
                Source::Cell(slot) => {
                    (self.value_of(slot, state)?.contiguous()?.node().clone(), true)
                }
            };
            if self.constants.contains(&node.id) || !seen.insert(node.id) {
                let whole = Tensor::showing(node.clone(), Layout::dense(&[node.len]), &self.device);
                node = whole.copy()?.node().clone();
            }
            feeds.push(Feed { is_spent: self.may_overwrite(source, &node), node, may_be_computed });
        }
        Ok(feeds)
    }

    fn value_of(&self, slot: Slot, state: &State<'_>) -> Result<Tensor> {
        match (state.get(slot), slot) {
            (Some(value), _) => Ok(value),
            (None, Slot::Moment(at, _)) => {
                let value = state.parameters[at].tensor();
                Tensor::zeros(value.shape(), value.dtype().widened(), &self.device)
            }
            // Another thread has cleared it since the call began.
            (None, Slot::Gradient(at)) => Ok(state.parameters[at].tensor().zeros_like()),
            (None, _) => unreachable!("the other cells always have a value"),
        }
    }

    /// It does so only if nothing else holds the node by then.
    fn may_overwrite(&self, source: &Source, node: &Node) -> bool {
        let is_large = || node.dtype.bytes(node.len) >= MIN_BYTES_IN_PLACE;
        match source {
            Source::Input(_) => node.value().is_none_or(|it| it.source.is_none()),
            Source::Cell(Slot::Parameter(_) | Slot::Moment(..)) => true,
            Source::Cell(Slot::Gradient(_) | Slot::Buffer(_)) => {
                !self.replay.may_fail && is_large()
            }
            Source::Cell(Slot::Flag) => false,
        }
    }

    fn arguments(&self, scalars: &[Scalar], state: &State<'_>, first_code: u32) -> Vec<u32> {
        let keys: Vec<_> = (0..self.draws).map(|_| self.device.next_random_key()).collect();
        let bits = |at: usize, dtype| scalars[at].bits(dtype).unwrap_or_default();
        let mut arguments = self.arguments.clone();
        for &(at, variable) in &self.variables {
            arguments[at] = match variable {
                Variable::Key(draw, half) => (keys[draw] >> (32 * half)) as u32,
                Variable::Factor(member, factor, dtype, word) => {
                    let bits =
                        state.optimizer.as_ref().map_or(0, |it| it.factors(member, dtype)[factor]);
                    (bits >> (32 * word)) as u32
                }
                Variable::Word(scalar, dtype, word) => (bits(scalar, dtype) >> (32 * word)) as u32,
                Variable::Multiple(scalar, factor) => {
                    bits(scalar, DType::I64) as u32 * factor as u32
                }
                Variable::FirstCode => first_code,
            };
        }
        arguments
    }

    /// Which node each cell that it reads holds.
    fn versions(&self, state: &State<'_>) -> Vec<Option<u64>> {
        let version = |it: &Source| {
            if let Source::Cell(slot) = it { Some(state.node_in(*slot)) } else { None }
        };
        self.sources.iter().filter_map(version).collect()
    }

    fn check(&self, inputs: &[Tensor], scalars: &[Scalar]) -> Result<()> {
        self.checks.iter().try_for_each(|check| match check {
            Check::Input(at, layout, rule) => {
                let view = NodeView { node: inputs[*at].node().clone(), layout: layout.clone() };
                rule.run(&view).map(drop)
            }
            Check::Scalar(at, count, rule) => rule.run_on(scalars[*at], *count),
        })
    }

    /// Whether it must hear how the calls before it went. Only late checks hold an update back.
    fn must_settle(&self) -> bool {
        match self.lookups {
            Some(_) => self.device.open_calls() >= MAX_OPEN_CALLS,
            None => self.outputs.iter().any(|it| it.slot.is_some()),
        }
    }

    /// The inputs are dense. If it fails before it has begun to overwrite the cells, they are
    /// left as they were.
    pub async fn run(
        &self,
        inputs: Vec<Tensor>,
        scalars: &[Scalar],
        state: &mut State<'_>,
    ) -> Result<Vec<Tensor>> {
        self.check(&inputs, scalars)?;
        if self.must_settle() {
            self.device.settle().await?
        } else {
            self.device.tell()?
        }
        state.device = Some(self.device.clone());
        let (versions, feeds) = atomically(|| (self.versions(state), self.feeds(&inputs, state)));
        let mut feeds = feeds?;
        let pending: Vec<_> = feeds.iter().map(|it| &it.node).filter(|it| !it.is_ready()).collect();
        if !pending.is_empty() {
            self.device.eval(&pending).await?;
        }

        let (mut changes, ticket) = atomically(|| -> Result<_> {
            if self.versions(state) != versions {
                feeds = self.feeds(&inputs, state)?;
            }
            state.optimizer.iter_mut().for_each(|it| it.uncount_void_steps());
            let open = self.lookups.as_ref().map(|it| self.device.open_call(it));
            let arguments =
                self.arguments(scalars, state, open.as_ref().map_or(0, |it| it.first_code));
            let verdict = open.as_ref().map(|it| it.verdict.clone());
            let doubt = verdict.clone().or(Verdict::gravest(feeds.iter().map(|it| &*it.node)));
            let mut changes =
                Changes::new(state, &self.outputs, &self.results, &self.device, doubt);
            let (replay, results) = (self.replay.clone(), changes.results.clone());
            // It is queued first, so whoever reads a cell from here on waits for the run.
            let ticket = self.device.replay(Call { replay, inputs: feeds, arguments, results });
            changes.apply(&self.updated, verdict)?;
            open.into_iter().for_each(|it| self.device.expect_verdict(it));
            Ok((changes, ticket))
        })?;
        // The run may overwrite those that nothing else holds.
        drop(inputs);
        ticket.await.map(|()| std::mem::take(&mut changes.returned))
    }
}
