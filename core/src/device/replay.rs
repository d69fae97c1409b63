//! Runs a graph again on other inputs, with no node made, traced or hashed for its ops.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use rustc_hash::FxHashSet;
use web_time::Instant;

use super::{
    Device,
    engine::Engine,
    job::{Job, job_for, run},
    queue::Ticket,
    recovery::Work,
};
use crate::{
    Error, Result,
    base::{KIB, Site, atomically, lock},
    device::{Node, NodeView, Trace},
    executor::Operands,
    ir::graph::{Graph, Input, NodeId, Op, Origin},
    storage::{Cuts, Shard, Value, allocation_size},
};

/// Inputs are cut otherwise after a first paged step, and may be held elsewhere now and then.
const MAX_JOBS: usize = 4;

/// A paged plan fills its room to the brim. Without some to spare, a small program between two calls,
/// such as a sampler, would have buffers freed and made again at every step.
const MAX_HEADROOM: u64 = 16 * KIB;

/// A partial run does not mark its constants as used. With a full one after so many of the device's runs,
/// the pager does not take them for idle.
const MAX_UNSEEN_RUNS: u64 = 256;

/// All of an input that a program depends on.
type Form = (Input, Cuts, bool);

/// A job, and what it is good for.
struct Known {
    job: Job,
    forms: Vec<Form>,
    /// Those before it was made.
    recoveries: u64,
    /// What a partial run of it claims besides its inputs, if it can have one.
    partial_bytes: Option<u64>,
    /// Those of the device when it last ran. While there is no other, its constants lie where they did.
    evictions: Option<u64>,
    /// The number of its last full run.
    seen_in: u64,
}

pub(crate) struct Replay {
    graph: Mutex<Graph>,
    /// Those that a call gives, and then the constants.
    inputs: Vec<NodeId>,
    constants: Vec<Arc<Node>>,
    /// For a node of the graph that is an input or a result, its place among those.
    places: Vec<usize>,
    /// Those whose bad index fails a run halfway.
    lookups: Vec<(Site, usize)>,
    /// Its data can make a run fail halfway.
    pub may_fail: bool,
    /// The last was used last.
    jobs: Mutex<Vec<Known>>,
    compile_time: Mutex<Duration>,
}

/// What tracing leaves besides a [`Replay`].
pub(crate) struct Lowered {
    /// The ids of the stand-ins that it uses, in the order in which a call gives their nodes.
    pub inputs: Vec<u64>,
    /// Those of its other inputs. A call must give none of them.
    pub constants: FxHashSet<u64>,
    pub results: Vec<u64>,
    pub arguments: Vec<u32>,
    /// For each computed node, its id and the place of its first argument.
    pub first_arguments: Vec<(u64, usize)>,
}

/// An input of one call.
pub(crate) struct Feed {
    pub node: Arc<Node>,
    /// The run may overwrite it, if nothing else needs it afterwards.
    pub is_spent: bool,
    /// The program must serve whether it comes from the host or from another run.
    pub may_be_computed: bool,
}

/// The nodes that get their values from a run. Cells hold some of them from the moment that the run
/// is queued, so other threads may be building on them by the time that it fails.
pub(crate) struct Results {
    pub nodes: Vec<Arc<Node>>,
    /// For those of cells, a place in the list and what it is to equal if the run fails.
    pub fallbacks: Vec<(usize, NodeView)>,
    pub has_failed: AtomicBool,
}

pub(crate) struct Call {
    pub replay: Arc<Replay>,
    pub inputs: Vec<Feed>,
    pub arguments: Vec<u32>,
    pub results: Arc<Results>,
}

/// It has failed, or was withdrawn, unless its results are there.
impl Drop for Call {
    fn drop(&mut self) {
        let Results { nodes, fallbacks, has_failed } = &*self.results;
        if nodes.iter().any(|it| !it.is_ready()) {
            fallbacks.iter().for_each(|(at, before)| nodes[*at].set_copy_of(before.clone()));
            has_failed.store(true, SeqCst);
        }
    }
}

impl Device {
    /// The roots are pending, and all else that they need is ready but for the stand-ins.
    pub(crate) fn lower(
        &self,
        roots: Vec<Arc<Node>>,
        stand_ins: Vec<Arc<Node>>,
    ) -> Ticket<'_, Result<(Replay, Lowered)>> {
        self.in_turn(move |_| Replay::of(&Vec::from_iter(&roots), &stand_ins))
    }

    /// Call it [`atomically`] with putting the results into their cells.
    pub(crate) fn replay(&self, call: Call) -> Ticket<'_, Result<()>> {
        self.submit(|engine| Box::pin(engine.call(call)))
    }
}

impl Replay {
    /// How long its programs and their shaders took to build, since the last call of this.
    pub fn take_compile_time(&self) -> Duration {
        std::mem::take(&mut lock(&self.compile_time))
    }

    fn of(roots: &[&Arc<Node>], stand_ins: &[Arc<Node>]) -> Result<(Self, Lowered)> {
        // Only nodes with a value become inputs.
        let errors: Vec<Option<Error>> = stand_ins.iter().map(|it| it.evaluated().err()).collect();
        for node in stand_ins {
            let (Node { dtype, len, .. }, shards) = (&**node, vec![Shard::new(0, None)]);
            node.set_value(Value {
                dtype: *dtype,
                len: *len,
                source: None,
                cuts: Cuts::at(&[*len]),
                shards,
            });
        }
        let traced = Trace::of(roots);
        stand_ins
            .iter()
            .zip(errors.into_iter().flatten())
            .for_each(|(node, it)| node.set_error(it));

        let (mut graph, trace) = traced?;
        let lookups = trace.lookups().collect();
        let may_fail = graph.nodes.iter().any(|it| it.op().is_some_and(Op::may_fail));
        let Trace { nodes, operands: Operands { arguments, .. } } = trace;
        let wanted: FxHashSet<u64> = roots.iter().map(|it| it.id).collect();
        let (mut inputs, mut results, mut first_arguments) = (Vec::new(), Vec::new(), Vec::new());
        let mut stored = FxHashSet::default();
        for (at, (traced, node)) in graph.nodes.iter_mut().zip(&nodes).enumerate() {
            traced.kept = wanted.contains(&node.id) && stored.insert(node.id);
            results.extend(traced.kept.then_some(at));
            match traced.origin {
                Origin::Input(..) => inputs.push(at),
                Origin::Computed { first_argument, .. } => {
                    first_arguments.push((node.id, first_argument as usize));
                }
            }
        }
        let stand_ins: FxHashSet<u64> = stand_ins.iter().map(|it| it.id).collect();
        let (given, constants): (Vec<_>, Vec<_>) =
            inputs.into_iter().partition(|&at| stand_ins.contains(&nodes[at].id));
        let lowered = Lowered {
            inputs: given.iter().map(|&at| nodes[at].id).collect(),
            constants: constants.iter().map(|&at| nodes[at].id).collect(),
            results: results.iter().map(|&at| nodes[at].id).collect(),
            arguments,
            first_arguments,
        };
        let (inputs, mut places) =
            ([&given[..], &constants].concat(), vec![usize::MAX; nodes.len()]);
        inputs.iter().chain(&results).enumerate().for_each(|(place, &at)| places[at] = place);
        let constants = constants.iter().map(|&at| nodes[at].clone()).collect();
        let (graph, (jobs, compile_time)) = (graph.into(), Default::default());
        Ok((
            Self { graph, inputs, constants, places, lookups, may_fail, jobs, compile_time },
            lowered,
        ))
    }
}

/// Adds an input to the operands, and returns its form.
fn add_input(
    operands: &mut Operands,
    node: &Node,
    is_spent: bool,
    may_be_computed: bool,
) -> Result<Form> {
    let value = node.evaluated()?;
    let (is_pinned, is_lent) = {
        let copies = value.shards[0].copies();
        (copies.is_pinned, copies.loans > 0)
    };
    let is_computed = may_be_computed || value.source.is_none();
    let input = Input { index: operands.inputs.len(), shard: 0, is_computed, is_pinned };
    let form = (input, value.cuts.clone(), !is_spent || is_lent);
    operands.inputs.push(value);
    Ok(form)
}

impl Engine {
    async fn call(&mut self, mut call: Call) -> Result<()> {
        // The caller may not have put the results into their cells yet.
        atomically(|| ());
        let nodes = call.inputs.iter().map(|it| &it.node);
        let pending: Vec<_> = nodes.filter(|it| !it.is_ready()).collect();
        if !pending.is_empty() {
            self.perform(Work::Eval(&pending)).await?;
        }
        let noted: FxHashSet<_> = call.results.fallbacks.iter().map(|it| it.1.node.id).collect();
        for Feed { node, is_spent, .. } in &mut call.inputs {
            *is_spent &= Arc::strong_count(node) == 1 + usize::from(noted.contains(&node.id));
        }
        self.perform(Work::Replay(&call)).await.map(drop)
    }

    pub async fn replay(
        &mut self,
        Call { replay, inputs, arguments, results }: &Call,
    ) -> Result<()> {
        let results = &results.nodes;
        if results.is_empty() {
            return Ok(());
        }
        let mut operands = Operands { arguments: arguments.clone(), ..Operands::default() };
        let given = inputs
            .iter()
            .map(|it| add_input(&mut operands, &it.node, it.is_spent, it.may_be_computed));
        let mut forms = given.collect::<Result<Vec<_>>>()?;
        let shader_time = self.runner.stats().compile_time;
        let mut known = match self.partial_job(replay, &forms, &operands) {
            Some(known) => known,
            None => {
                for node in &replay.constants {
                    forms.push(add_input(&mut operands, node, false, false)?);
                }
                self.job_of(replay, forms, arguments)?
            }
        };
        operands.is_partial = operands.inputs.len() < replay.inputs.len();
        let node_at = |at: NodeId| match replay.places[at] {
            place if place < inputs.len() => &inputs[place].node,
            place if place < replay.inputs.len() => &replay.constants[place - inputs.len()],
            place => &results[place - replay.inputs.len()],
        };
        let outcome = run(&mut known.job, node_at, &mut operands, &mut self.runner).await;
        self.counts.dispatches += if outcome.is_ok() { known.job.compiled.dispatches } else { 0 };
        *lock(&replay.compile_time) += self.runner.stats().compile_time.saturating_sub(shader_time);
        known.evictions =
            (outcome.is_ok() && self.runner.has_bound).then_some(self.runner.evictions);
        known.seen_in = if operands.is_partial { known.seen_in } else { self.runner.runs };
        lock(&replay.jobs).push(known);
        outcome.map_err(|it| it.blaming(replay.lookups.iter().copied()))
    }

    /// A job that can run without a look at the constants, which are most of a model's inputs. Like
    /// [`Self::job_of`], it takes the job out of the list for as long as that runs.
    fn partial_job(
        &mut self,
        replay: &Replay,
        given: &[Form],
        operands: &Operands,
    ) -> Option<Known> {
        let (room, mut jobs) = (self.room(), lock(&replay.jobs));
        let at = jobs.iter().rposition(|it| {
            (it.evictions == Some(self.runner.evictions) && it.forms.starts_with(given))
                && self.runner.runs - it.seen_in < MAX_UNSEEN_RUNS
                && it.job.suits(room, &operands.arguments)
        })?;
        let Known { job, partial_bytes, .. } = &jobs[at];
        let shards = operands.inputs.iter().flat_map(|it| &it.shards);
        let arriving = shards.filter(|it| it.copies().resident.is_none());
        let bytes = (*partial_bytes)? + arriving.map(|it| allocation_size(it.bytes)).sum::<u64>();
        self.runner.allows_partial(&job.compiled, bytes).then(|| jobs.remove(at))
    }

    fn job_of(&mut self, replay: &Replay, forms: Vec<Form>, arguments: &[u32]) -> Result<Known> {
        let (room, mut jobs, recoveries) =
            (self.room(), lock(&replay.jobs), self.counts.recoveries);
        jobs.retain(|it| it.recoveries == recoveries);
        if let Some(at) =
            jobs.iter().rposition(|it| it.forms == forms && it.job.suits(room, arguments))
        {
            return Ok(jobs.remove(at));
        }
        if jobs.len() == MAX_JOBS {
            jobs.remove(0);
        }
        let (mut graph, started) = (lock(&replay.graph), Instant::now());
        for ((input, cuts, is_kept), &at) in forms.iter().zip(&replay.inputs) {
            graph.nodes[at].origin = Origin::Input(*input, cuts.clone());
            graph.nodes[at].kept = *is_kept;
        }
        // With nowhere to put what is written back, every byte may be needed to keep it.
        let headroom = if self.runner.tiers.has_room() { MAX_HEADROOM.min(room / 1024) } else { 0 };
        let mut job_within = |room| job_for(&graph, arguments, &mut self.runner, room);
        let job = job_within(room - headroom).or_else(|_| job_within(room))?;
        self.counts.programs_built += 1;
        *lock(&replay.compile_time) += started.elapsed();
        let partial_bytes = job.bytes_of_partial_run();
        Ok(Known { job, forms, recoveries, partial_bytes, evictions: None, seen_in: 0 })
    }
}
