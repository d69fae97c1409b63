//! A graph's program: making it for the room that there is, and running it.

use std::sync::Arc;

use super::Node;
use crate::{
    ByteSize, Error, ErrorKind, Result, Shareable,
    base::MIB,
    compiler::{Linkage, Needs, Outcome, Planned, compile},
    executor::{Compiled, Operands, Runner},
    ir::graph::{Graph, NodeId, Origin},
    storage::{Cuts, Value},
};

pub(super) struct Job {
    pub compiled: Compiled,
    linkage: Linkage,
    /// The inputs that a run overwrites.
    spent: Vec<NodeId>,
    room: u64,
}

impl Job {
    fn new(Planned { program, plan, linkage }: Planned, graph: &Graph, room: u64) -> Self {
        let compiled = Compiled::new(program, plan);
        let mut inputs = vec![0; graph.nodes.len()];
        for (at, node) in graph.nodes.iter().enumerate() {
            if let Origin::Input(input, _) = node.origin {
                inputs[input.index] = at;
            }
        }
        let overwritten = (0..compiled.overwrites.len()).filter(|&it| compiled.overwrites[it]);
        let spent =
            overwritten.filter_map(|it| Some(inputs[compiled.program.input(it)?.index])).collect();
        Self { compiled, linkage, spent, room }
    }

    /// What a run claims besides its inputs, if it can do without a look at some of those.
    #[cfg(feature = "compile")]
    pub fn bytes_of_partial_run(&self) -> Option<u64> {
        let Compiled { program, plan, .. } = &self.compiled;
        let is_claimed = |&buffer: &usize| {
            plan.places[buffer] == crate::ir::plan::Place::Resident
                && program.input(buffer).is_none()
        };
        let own = (0..plan.places.len()).filter(is_claimed).map(|it| program.buffers[it].bytes);
        (!plan.is_paged && self.linkage.recuts.is_empty())
            .then(|| own.chain(plan.slots.iter().copied()).sum())
    }

    pub fn suits(&self, room: u64, arguments: &[u32]) -> bool {
        let plan = &self.compiled.plan;
        // A little more room is not worth moving the resident set for.
        (plan.bytes <= room && (!plan.is_paged || room <= self.room + self.room / 128))
            && self
                .linkage
                .guards
                .iter()
                .all(|(at, range)| range.contains(&arguments[*at as usize]))
    }
}

/// Runs a job, and stores its results. `node_at` gives the nodes of its graph's inputs and results.
pub(super) async fn run<'a>(
    job: &mut Job,
    node_at: impl Fn(NodeId) -> &'a Arc<Node> + Shareable,
    operands: &mut Operands,
    runner: &mut Runner,
) -> Result<()> {
    for (node, input, cuts) in &job.linkage.recuts {
        operands.inputs[input.index] = recut(node_at(*node), cuts, runner).await?;
    }
    // If the run fails, nothing computes on what is left of the inputs that it overwrites.
    let give_up = || {
        let reason = "a run failed while it updated it in place; resume from a checkpoint";
        let error = Error::from(ErrorKind::Lost(reason.into()));
        job.spent.iter().for_each(|&node| node_at(node).set_error(error.clone()));
    };
    let run = runner.run(&mut job.compiled, operands, give_up).await?;
    for (node, cuts, outcomes) in &job.linkage.results {
        let Node { dtype, len, .. } = **node_at(*node);
        let is_alike = |it: &&Arc<Value>| (it.dtype, it.len) == (dtype, len) && it.source.is_none();
        if let [Outcome::Buffer(buffer)] = outcomes[..]
            && let Some(value) = run.updated_in_place(buffer).filter(is_alike)
        {
            // Its old node has given it up. To make a value afresh shows in the time of a decode step.
            value.shards[0].set_user_pin(false);
            node_at(*node).share_value(value.clone());
            continue;
        }
        let shard = |(at, outcome): (usize, &Outcome)| match *outcome {
            Outcome::Buffer(it) => runner.result(&run, it, dtype.bytes(cuts.range(at).len())),
            Outcome::Moved(input) => {
                let shard = operands.inputs[input.index].shards[input.shard].clone();
                shard.set_user_pin(false);
                shard
            }
        };
        let shards = outcomes.iter().enumerate().map(shard).collect();
        node_at(*node).set_value(Value { dtype, len, source: None, cuts: cuts.clone(), shards });
    }
    Ok(())
}

pub(super) fn job_for(
    graph: &Graph,
    arguments: &[u32],
    runner: &mut Runner,
    room: u64,
) -> Result<Job> {
    let job = match compile(graph, arguments, runner.executor.target(), room)? {
        Ok(planned) => Job::new(planned, graph, room),
        Err(needs) => return Err(budget_error(graph, arguments, runner, needs)),
    };
    let plan = &job.compiled.plan;
    tracing::debug!(target: "coracle::program", "\n{}", job.compiled.program);
    if plan.is_paged {
        let [uploads, downloads] = [plan.uploads, plan.downloads].map(ByteSize);
        tracing::debug!(target: "coracle::paging", "each run uploads {uploads} and downloads {downloads}");
    }
    Ok(job)
}

/// It suggests a budget only once the graph has compiled for it.
fn budget_error(graph: &Graph, arguments: &[u32], runner: &mut Runner, needs: Needs) -> Error {
    let (budget, pinned) = (ByteSize(runner.budget), runner.pinned_bytes());
    let mut sufficient = ByteSize(budget.0.max(pinned + needs.bytes).max(2 * MIB));
    loop {
        sufficient = sufficient.with_room_to_page();
        let room = sufficient.0 - runner.executor.overhead(sufficient.0) - pinned;
        if !matches!(compile(graph, arguments, runner.executor.target(), room), Ok(Err(_))) {
            let Needs { op, working_set, .. } = needs;
            return ErrorKind::Budget {
                op,
                working_set: ByteSize(working_set),
                budget,
                sufficient,
            }
            .into();
        }
    }
}

/// Cuts a node's value further. The shards that are cut leave the device for that.
pub(super) async fn recut(
    node: &Arc<Node>,
    cuts: &Cuts,
    runner: &mut Runner,
) -> Result<Arc<Value>> {
    let value = node.evaluated()?;
    let is_cut = |&at: &usize| {
        let range = value.cuts.range(at);
        cuts.range(cuts.shard_of(range.start)) != range
    };
    let cut: Vec<_> =
        (0..value.shards.len()).filter(is_cut).map(|at| value.shards[at].clone()).collect();
    runner.begin()?;
    runner.evict(&cut).await?;
    node.set_value(value.recut(cuts.clone())?);
    node.evaluated()
}
