//! Rewrites a graph so that no node is larger than a tile, and each shard is a node of its own.
//!
//! Every op describes its work as a space with operands and a result (`spaces`). That is cut into
//! tiles (`tiles`), and each tile becomes a small node of the same op (`sums`). Its operands are read in
//! place if they lie in one shard, and are otherwise copied together first (`arrays`). The later
//! stages see an ordinary graph, and fuse it as usual.

mod arrays;
#[cfg(feature = "geometric")]
mod geometric;
mod spaces;
mod sums;
mod tiles;
mod windows;

use std::ops::RangeInclusive;

use self::{arrays::Array, tiles::Space};
use crate::{
    DType,
    base::{SERVES_MODELS, function::Function, sort_distinct},
    ir::graph::{Edge, Graph, Input, NodeId, Op, Origin, TracedNode},
    storage::Cuts,
};

pub(crate) struct Split {
    pub graph: Graph,
    /// Each computed node that is kept, with its shards in the new graph.
    pub results: Vec<(NodeId, Cuts, Vec<NodeId>)>,
    /// An offset decides which shards a view reads, so the new graph holds only while these
    /// run-time arguments stay in these ranges.
    pub guards: Vec<(u32, RangeInclusive<u32>)>,
}

struct Splitter<'a> {
    arguments: &'a [u32],
    /// The most elements in a tile.
    capacity: usize,
    /// What stands for each of the old nodes, and then the copies. Until an edge is
    /// [fetched](Self::fetch), it names one of these, and its layout has the whole offset.
    arrays: Vec<Array>,
    split: Split,
}

/// Whether the graph is not fit to be lowered as it is.
pub(crate) fn needs_splitting(graph: &Graph, capacity: usize) -> bool {
    graph.nodes.iter().any(|node| match &node.origin {
        Origin::Input(_, cuts) => cuts.count() > 1,
        Origin::Computed { .. } => node.len > capacity,
    })
}

/// `recuts` has new cuts for some of the inputs.
pub(crate) fn split(
    graph: &Graph,
    recuts: &[(NodeId, Input, Cuts)],
    arguments: &[u32],
    capacity: usize,
) -> Split {
    let split = Split { graph: Graph::default(), results: Vec::new(), guards: Vec::new() };
    let blank = |node: &TracedNode| match &node.origin {
        Origin::Input(_, cuts) => Array::blank(node.dtype, cuts.clone()),
        Origin::Computed { .. } => Array::whole(node.dtype, node.len, None),
    };
    let mut arrays: Vec<_> = graph.nodes.iter().map(blank).collect();
    for (id, _, cuts) in recuts {
        arrays[*id] = Array::blank(graph.nodes[*id].dtype, cuts.clone());
    }
    let mut splitter = Splitter { arguments, capacity, arrays, split };
    let chains = chains(graph);
    let mut chain_ends: Vec<Vec<usize>> = vec![Vec::new(); graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let ends = &mut chain_ends[chains[id]];
        splitter.node(id, node, ends);
        let array = &splitter.arrays[id];
        for &shard in array.shards.iter().flatten() {
            splitter.split.graph.nodes[shard].stands_alone |= node.stands_alone;
        }
        if array.cuts.count() > 1 && array.cuts.ends() != &ends[..] {
            ends.extend(array.cuts.ends());
            sort_distinct(ends);
        }
    }
    for (id, node) in graph.nodes.iter().enumerate().filter(|it| it.1.kept && it.1.op().is_some()) {
        splitter.keep(id, node);
    }
    splitter.split
}

/// For each node, a number that it shares with those to which scalar functions link it element by
/// element. Such a chain is cut alike throughout, since only then does it fuse.
fn chains(graph: &Graph) -> Vec<usize> {
    let mut leaders: Vec<usize> = (0..graph.nodes.len()).collect();
    for (id, node) in graph.nodes.iter().enumerate() {
        for edge in node.operands.iter().filter(|_| matches!(node.op(), Some(Op::Map { .. }))) {
            if edge.layout.covers(graph.nodes[edge.node].len) {
                // Leaders only ever rise, so this node leads all that it joins.
                let mut member = edge.node;
                while member != id {
                    let leader = std::mem::replace(&mut leaders[member], id);
                    member = if leader == member { id } else { leader };
                }
            }
        }
    }
    (0..leaders.len()).rev().for_each(|id| leaders[id] = leaders[leaders[id]]);
    leaders
}

impl Splitter<'_> {
    fn node(&mut self, id: NodeId, node: &TracedNode, chain_ends: &[usize]) {
        let (op, first_argument) = match node.origin {
            Origin::Input(input, _) => return self.input(id, node, input),
            Origin::Computed { ref op, first_argument } => (op, first_argument),
        };
        let operands: Vec<_> = node.operands.iter().map(|edge| self.resolved(edge)).collect();
        let is_whole = |edge: &Edge| {
            let array = &self.arrays[edge.node];
            array.cuts.count() == 1 && array.len() <= self.capacity
        };
        if op.is_generated() || (node.len <= self.capacity && operands.iter().all(is_whole)) {
            let mut operands = node.operands.clone();
            operands.iter_mut().for_each(|edge| edge.node = self.shard(edge.node, 0));
            let origin = Origin::Computed { op: op.clone(), first_argument };
            self.arrays[id].shards[0] = Some(self.push(origin, operands, node.dtype, node.len));
            return;
        }
        self.arrays[id] = match op {
            Op::Blank => return,
            Op::Update if SERVES_MODELS && operands.len() == 3 => self.update_rows(&operands),
            Op::Update => self.update(&operands[0], &operands[1]),
            _ => {
                let mut space = Space::of(op, operands, node.len);
                if matches!(op, Op::Map { .. }) && !chain_ends.is_empty() {
                    let array = self.add(Array::blank(node.dtype, Cuts::at(chain_ends)));
                    space.guide = Some(Edge::to(array, space.result.clone()));
                }
                self.by_tiles(&space, op, first_argument, node)
            }
        };
    }

    fn input(&mut self, id: NodeId, node: &TracedNode, input: Input) {
        let cuts = self.arrays[id].cuts.clone();
        for shard in 0..cuts.count() {
            let len = cuts.range(shard).len();
            let origin = Origin::Input(Input { shard, ..input }, Cuts::at(&[len]));
            let new = self.push(origin, Vec::new(), node.dtype, len);
            self.split.graph.nodes[new].kept = node.kept;
            self.arrays[id].shards[shard] = Some(new);
        }
    }

    /// A shard belongs to one value, which may overwrite it. So one that is kept already is copied.
    fn keep(&mut self, id: NodeId, node: &TracedNode) {
        let cuts = self.arrays[id].cuts.clone();
        let own_shard = |shard| {
            let mut new = self.shard(id, shard);
            if self.split.graph.nodes[new].kept {
                let whole = Edge::whole(new, cuts.range(shard).len());
                new = self.map(Function::Identity, &[whole], node.dtype);
            }
            self.split.graph.nodes[new].kept = true;
            new
        };
        let shards = (0..cuts.count()).map(own_shard).collect();
        self.split.results.push((id, cuts, shards));
    }

    fn resolved(&self, edge: &Edge) -> Edge {
        let mut edge = edge.clone();
        edge.layout.offset += self.argument(&edge) as usize;
        edge
    }

    fn argument(&self, edge: &Edge) -> u32 {
        edge.offset_argument.map_or(0, |index| self.arguments[index as usize])
    }

    fn push(&mut self, origin: Origin, operands: Vec<Edge>, dtype: DType, len: usize) -> NodeId {
        let nodes = &mut self.split.graph.nodes;
        nodes.push(TracedNode { origin, operands, dtype, len, kept: false, stands_alone: false });
        nodes.len() - 1
    }

    /// A node with no arguments.
    fn computed(&mut self, op: Op, operands: Vec<Edge>, dtype: DType, len: usize) -> NodeId {
        self.push(Origin::Computed { op, first_argument: 0 }, operands, dtype, len)
    }

    fn map(&mut self, function: Function, operands: &[Edge], dtype: DType) -> NodeId {
        let (op, len) = (Op::Map { function, lane: dtype.lane() }, operands[0].layout.len());
        self.computed(op, operands.into(), dtype, len)
    }
}
