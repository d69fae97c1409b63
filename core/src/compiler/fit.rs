//! From a graph to a planned program that fits the room on a device.
//!
//! Nothing is split or moved if the program fits as it is. Otherwise values are cut into tiles. Large ones take few dispatches
//! and are seldom cut again, and small ones lose less room. So it plans for tiles from a third of the room down to a sixteenth, and
//! takes the cheapest. It goes on to smaller ones only if some op needs that.

use std::ops::RangeInclusive;

use super::{
    join::join_products,
    lower::lower,
    plan::{self, Means, Needs, STEP_COST},
    split::{needs_splitting, split},
};
use crate::{
    DType, Result,
    base::{KIB, MIB},
    ir::{
        Target,
        graph::{Graph, Input, MAX_ELEMENTS, NodeId, Op, Origin},
        plan::Plan,
        program::{BufferId, Program},
    },
    storage::Cuts,
};

/// With smaller tiles a program would be nearly all overhead.
const MIN_TILE_BYTES: u64 = 16 * KIB;

/// Where a shard of a result is once the program has run.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Buffer(BufferId),
    /// It is a shard of an input that nothing else refers to.
    Moved(Input),
}

pub(crate) struct Planned {
    pub program: Program,
    pub plan: Plan,
    pub linkage: Linkage,
}

/// How a program stands to the graph that it came from.
pub(crate) struct Linkage {
    /// The inputs that have to be cut further before a run.
    pub recuts: Vec<(NodeId, Input, Cuts)>,
    pub results: Vec<(NodeId, Cuts, Vec<Outcome>)>,
    /// The program holds only while each of these arguments lies in its range.
    pub guards: Vec<(u32, RangeInclusive<u32>)>,
}

pub(crate) fn compile(
    graph: &Graph,
    arguments: &[u32],
    target: Target,
    room: u64,
) -> Result<Result<Planned, Needs>> {
    let with_tiles = |tile, source_tile| Draft::of(graph, arguments, target, tile, source_tile);
    let most = target.max_tile_bytes;
    let is_movable = |origin: &Origin| matches!(origin, Origin::Input(it, _) if !it.is_pinned);
    let inputs = graph.nodes.iter().filter(|it| is_movable(&it.origin));
    if inputs.map(|it| it.dtype.bytes(it.len)).sum::<u64>() <= room {
        let draft = with_tiles(most, most)?;
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(program) = super::many::join_elementwise(&draft.program, &target) {
            let plan = plan::unpaged(&program);
            if plan.bytes <= room {
                return Ok(Ok(Draft { program, ..draft }.with(plan)));
            }
        }
        let plan = plan::unpaged(&draft.program);
        if plan.bytes <= room {
            return Ok(Ok(draft.with(plan)));
        }
    }
    if room < 8 * MIN_TILE_BYTES {
        return Ok(Err(plan::needs_of(&with_tiles(most, most)?.program)));
    }
    // Streaming takes a few slots of a source's size from the room for resident ones.
    let draft_of = |tile: u64| with_tiles(tile, tile.min((room / 64).max(4 * MIB)));
    let mut tile = (1 << (room / 16).max(MIN_TILE_BYTES).ilog2()).min(most);
    let mut best = None;
    for larger in [8 * tile, 4 * tile, 2 * tile].into_iter().filter(|&it| it <= most.min(room / 3))
    {
        // An op may need too much with tiles so large.
        let _ = draft_of(larger).map(|it| it.compete(&mut best, room, &target));
    }
    let mut last_needs = u64::MAX;
    loop {
        match (draft_of(tile)?.compete(&mut best, room, &target), best.take()) {
            (_, Some(best)) => return Ok(Ok(best)),
            (Some(needs), _) if tile > MIN_TILE_BYTES && needs.bytes <= last_needs / 8 * 7 => {
                (tile, last_needs) = (tile / 2, needs.bytes)
            }
            (needs, _) => return Ok(Err(needs.expect("it has no plan"))),
        }
    }
}

/// A program that has no plan yet.
struct Draft {
    program: Program,
    linkage: Linkage,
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
            let program = join_products(lower(graph, target)?, &target);
            let whole = |&(node, buffer): &(NodeId, _)| {
                (node, Cuts::at(&[graph.nodes[node].len]), vec![Outcome::Buffer(buffer)])
            };
            let results = program.outputs.iter().map(whole).collect();
            return Ok(Self { program, linkage: Linkage { recuts, results, guards: Vec::new() } });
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
        let linkage = Linkage { results: results.collect(), recuts, guards: split.guards };
        Ok(Self { program, linkage })
    }

    /// Takes the place of the best so far, if it has a cheaper plan. Says what it needs if that is more than the room.
    fn compete(self, best: &mut Option<Planned>, room: u64, target: &Target) -> Option<Needs> {
        let cost = best.as_ref().map_or(u64::MAX, |it| it.plan.cost);
        // So many dispatches would undo whatever it gains.
        if self.program.dispatches.len() as u64 * STEP_COST >= cost / 2 {
            return None;
        }
        let means = Means { work_per_byte: target.work_per_byte, has_host: target.has_host };
        match plan::paged(&self.program, room, means) {
            Ok(plan) if plan.cost < cost => *best = Some(self.with(plan)),
            outcome => return outcome.err(),
        }
        None
    }

    fn with(self, plan: Plan) -> Planned {
        Planned { program: self.program, plan, linkage: self.linkage }
    }
}

/// The most elements in a tile.
fn capacity(graph: &Graph, tile: u64) -> usize {
    let of_longs = DType::I64.elements_in(tile);
    let has_longs = graph.nodes.iter().any(|it| it.dtype.lane().words() == 2 && it.len > of_longs);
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
            if let (Some(Op::Update), 3, 0) = (user.op(), user.operands.len(), position) {
                strides.push(edge.layout.shape[1] as isize);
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
