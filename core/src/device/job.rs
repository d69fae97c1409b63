//! A graph's program: making it for the room that there is, and running it.

use std::sync::Arc;

use super::{Node, Trace};
use crate::{
    ByteSize, Error, ErrorKind, Result,
    base::MIB,
    compiler::{Linkage, Needs, Outcome, Planned, compile},
    executor::{Compiled, Runner},
    ir::graph::{Graph, NodeId},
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
        let inputs: Vec<_> =
            (0..graph.nodes.len()).filter(|&it| graph.nodes[it].op().is_none()).collect();
        let overwritten = (0..compiled.overwrites.len()).filter(|&it| compiled.overwrites[it]);
        let spent =
            overwritten.filter_map(|it| Some(inputs[compiled.program.input(it)?.index])).collect();
        Self { compiled, linkage, spent, room }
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

/// Runs a job, and stores its results in the nodes of the trace.
pub(super) async fn run(job: &mut Job, trace: &mut Trace, runner: &mut Runner) -> Result<()> {
    for (node, input, cuts) in &job.linkage.recuts {
        trace.operands.inputs[input.index] = recut(&trace.nodes[*node], cuts, runner).await?;
    }
    let run = runner.run(&mut job.compiled, &trace.operands, || trace.give_up(&job.spent)).await?;
    for (node, cuts, outcomes) in &job.linkage.results {
        let Node { dtype, len, .. } = *trace.nodes[*node];
        let shard = |(at, outcome): (usize, &Outcome)| match *outcome {
            Outcome::Buffer(it) => runner.result(&run, it, dtype.bytes(cuts.range(at).len())),
            Outcome::Moved(input) => {
                let shard = trace.operands.inputs[input.index].shards[input.shard].clone();
                shard.set_user_pin(false);
                shard
            }
        };
        let shards = outcomes.iter().enumerate().map(shard).collect();
        trace.nodes[*node].set_value(Value {
            dtype,
            len,
            source: None,
            cuts: cuts.clone(),
            shards,
        });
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
