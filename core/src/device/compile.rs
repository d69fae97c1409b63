//! From a graph to a planned program that fits the room on a device.
//!
//! Nothing is split or moved if the program fits as it is. Otherwise values are cut into tiles of
//! about a sixteenth of the room, or smaller ones if some op needs that.

use std::ops::RangeInclusive;

use crate::{
    DType, Result,
    executor::Compiled,
    graph::{Graph, Input, MAX_ELEMENTS, NodeId, Op, Origin},
    plan::{self, Needs},
    program::{BufferId, Program, Target, lower},
    size::{KIB, MIB},
    split::{needs_splitting, split},
    storage::Cuts,
};

/// With smaller tiles a program would be nearly all overhead.
const MIN_TILE_BYTES: u64 = 16 * KIB;

/// Where a shard of a result is once the program has run.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Buffer(BufferId),
    /// It is a shard of an input that nothing else refers to.
    Moved(Input),
}

/// A compiled program, and how it stands to the graph that it came from.
pub(super) struct Job {
    pub compiled: Compiled,
    /// The inputs that have to be cut further before a run.
    pub recuts: Vec<(NodeId, Input, Cuts)>,
    /// The inputs that a run overwrites.
    pub spent: Vec<NodeId>,
    pub results: Vec<(NodeId, Cuts, Vec<Outcome>)>,
    guards: Vec<(u32, RangeInclusive<u32>)>,
    room: u64,
}

impl Job {
    pub fn suits(&self, room: u64, arguments: &[u32]) -> bool {
        let plan = &self.compiled.plan;
        // A little more room is not worth moving the resident set for.
        (plan.bytes <= room && (!plan.is_paged || room <= self.room + self.room / 128))
            && self.guards.iter().all(|(at, range)| range.contains(&arguments[*at as usize]))
    }
}

pub(super) fn compile(
    graph: &Graph,
    arguments: &[u32],
    target: Target,
    room: u64,
) -> Result<Result<Job, Needs>> {
    let with_tiles = |tile, source_tile| Draft::of(graph, arguments, target, tile, source_tile);
    let most = target.max_tile_bytes;
    let is_movable = |origin: &Origin| matches!(origin, Origin::Input(it, _) if !it.is_pinned);
    let inputs = graph.nodes.iter().filter(|it| is_movable(&it.origin));
    if inputs.map(|it| it.dtype.bytes(it.len)).sum::<u64>() <= room {
        let draft = with_tiles(most, most)?;
        let plan = plan::unpaged(&draft.program);
        if plan.bytes <= room {
            return Ok(Ok(draft.finish(graph, plan, room)));
        }
    }
    if room < 8 * MIN_TILE_BYTES {
        return Ok(Err(plan::needs_of(&with_tiles(most, most)?.program)));
    }
    let mut tile = (1 << (room / 16).max(MIN_TILE_BYTES).ilog2()).min(most);
    let mut last_needs = u64::MAX;
    loop {
        // Streaming takes a few slots of a source's size from the room for resident ones.
        let draft = with_tiles(tile, tile.min((room / 64).max(4 * MIB)))?;
        match plan::paged(&draft.program, room, target.work_per_byte) {
            Ok(plan) => return Ok(Ok(draft.finish(graph, plan, room))),
            Err(needs) if tile <= MIN_TILE_BYTES || needs.bytes > last_needs / 8 * 7 => {
                return Ok(Err(needs));
            }
            Err(needs) => (tile, last_needs) = (tile / 2, needs.bytes),
        }
    }
}

/// A [`Job`] but for its plan.
struct Draft {
    program: Program,
    recuts: Vec<(NodeId, Input, Cuts)>,
    results: Vec<(NodeId, Cuts, Vec<Outcome>)>,
    guards: Vec<(u32, RangeInclusive<u32>)>,
}

impl Draft {
    fn of(
        graph: &Graph,
        arguments: &[u32],
        target: Target,
        tile: u64,
        source_tile: u64,
    ) -> Result<Self> {
        let (recuts, capacity) = (recuts(graph, tile, source_tile), capacity(graph, tile));
        if recuts.is_empty() && !needs_splitting(graph, capacity) {
            let program = lower(graph, target)?;
            let whole = |&(node, buffer): &(NodeId, _)| {
                (node, Cuts::at(&[graph.nodes[node].len]), vec![Outcome::Buffer(buffer)])
            };
            let results = program.outputs.iter().map(whole).collect();
            return Ok(Self { program, recuts, results, guards: Vec::new() });
        }
        let split = split(graph, &recuts, arguments, capacity);
        let program = lower(&split.graph, target)?;
        let mut buffers = vec![0; split.graph.nodes.len()];
        program.outputs.iter().for_each(|&(node, buffer)| buffers[node] = buffer);
        let outcome = |node: NodeId| match split.graph.nodes[node].origin {
            Origin::Input(input, _) => Outcome::Moved(input),
            Origin::Computed { .. } => Outcome::Buffer(buffers[node]),
        };
        let results = split.results.into_iter();
        let results =
            results.map(|(node, cuts, all)| (node, cuts, all.into_iter().map(outcome).collect()));
        Ok(Self { results: results.collect(), program, recuts, guards: split.guards })
    }

    fn finish(self, graph: &Graph, plan: plan::Plan, room: u64) -> Job {
        let Self { program, recuts, results, guards } = self;
        let compiled = Compiled::new(program, plan);
        let inputs: Vec<_> =
            (0..graph.nodes.len()).filter(|&it| graph.nodes[it].op().is_none()).collect();
        let overwritten = (0..compiled.overwrites.len()).filter(|&it| compiled.overwrites[it]);
        let spent =
            overwritten.filter_map(|it| Some(inputs[compiled.program.input(it)?.index])).collect();
        Job { compiled, recuts, spent, results, guards, room }
    }
}

/// The most elements in a tile.
fn capacity(graph: &Graph, tile: u64) -> usize {
    let of_longs = DType::I64.elements_in(tile);
    let has_longs = graph.nodes.iter().any(|it| it.dtype == DType::I64 && it.len > of_longs);
    if has_longs { of_longs } else { DType::F32.elements_in(tile) }.min(MAX_ELEMENTS)
}

/// The inputs with shards that are larger than a tile, each cut between the rows of its first view.
fn recuts(graph: &Graph, tile: u64, source_tile: u64) -> Vec<(NodeId, Input, Cuts)> {
    let (mut recuts, mut is_seen) = (Vec::new(), vec![false; graph.nodes.len()]);
    for user in &graph.nodes {
        for (position, edge) in user.operands.iter().enumerate() {
            let node = &graph.nodes[edge.node];
            let Origin::Input(input, cuts) = &node.origin else { continue };
            let capacity = match input.is_computed {
                true => node.dtype.lane().dtype().elements_in(tile),
                false => node.dtype.elements_in(source_tile),
            };
            if std::mem::replace(&mut is_seen[edge.node], true)
                || input.is_pinned
                || cuts.longest() <= capacity
            {
                continue;
            }
            let mut strides = edge.layout.strides.clone();
            if let (Some(&Op::Gather { row_stride, .. }), 0) = (user.op(), position) {
                strides.push(row_stride);
            }
            recuts.push((
                edge.node,
                *input,
                cuts.within(capacity, &strides, node.dtype.block_len()),
            ));
        }
    }
    recuts
}
