//! Groups the nodes of a graph into kernels.
//!
//! A group has at most one *anchor*: a node with a kernel of its own, such as a matmul. Scalar
//! functions after the anchor are its *epilogue*, and those before it its *prologue*. A group with
//! no anchor is all epilogue. A matrix-vector product may also have a *twin*: another product of the
//! same vectors that its epilogue uses, as in a gated feed-forward layer.
//!
//! Nodes are visited users first, and one joins a group only if all of its users are there and
//! read it whole and in order. So nothing is computed twice, and groups form no cycle.

use crate::{
    base::function::Function,
    ir::{
        Target,
        graph::{Graph, NodeId, Op},
    },
};

/// Bounds the size of a shader, and of its parameters.
const MAX_OPERANDS: usize = 64;

/// The nodes that run as one kernel, at the place of `root` in the graph's order.
#[derive(Debug)]
pub(crate) struct Group {
    pub root: NodeId,
    pub anchor: Option<NodeId>,
    pub twin: Option<NodeId>,
    /// Epilogue nodes that are stored besides the root.
    pub also_stored: Vec<NodeId>,
    /// The nodes that it reads from buffers through hooks.
    leaves: Vec<NodeId>,
    /// Its bindings besides those of the leaves.
    other_bindings: usize,
    operands: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    group: usize,
    in_prologue: bool,
}

/// What the users seen so far allow.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    None,
    Inside(Place),
    Buffer,
}

pub(crate) struct Groups {
    /// In the order in which they run.
    pub groups: Vec<Group>,
    /// For each node, whether it is computed within the kernel of its users.
    pub absorbed: Vec<bool>,
    /// For each node, the root of the last group that reads it.
    pub last_reader: Vec<NodeId>,
}

/// Whether the kernel reads this operand element by element, so that fused work can stand in.
fn is_read_through_hook(op: &Op, position: usize) -> bool {
    match op {
        Op::Map { .. } | Op::Reduce { .. } => true,
        Op::Gather { .. } => position == 1,
        Op::Update => position > 0,
        Op::Attention(_) | Op::Norm { .. } => position == 0,
        Op::AttentionBackward(_) => false,
        Op::Matmul(_) | Op::GatheredMatmul { .. } | Op::Convolve(..) => false,
        Op::Routine(_) | Op::Custom(_) => false,
        Op::Constant | Op::Iota | Op::Blank => false,
    }
}

fn is_anchor(op: &Op) -> bool {
    !matches!(op, Op::Map { .. } | Op::Update | Op::Blank)
}

/// With fusion off, every node is a group of its own.
pub(crate) fn fuse(graph: &Graph, target: &Target) -> Groups {
    let mut groups: Vec<Group> = Vec::new();
    let mut absorbed = vec![false; graph.nodes.len()];
    let mut last_reader = vec![0; graph.nodes.len()];
    let mut demands = vec![Demand::None; graph.nodes.len()];
    let users = graph.users();

    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let Some(op) = node.op().filter(|op| !op.is_generated()) else { continue };
        let joined = match demands[id] {
            Demand::Inside(place)
                if target.fusion
                    && may_join(graph, id, &groups[place.group], place, target)
                    && !is_running_sum(graph, id, &groups[place.group], &users) =>
            {
                let larger = groups[place.group].with(graph, id, op);
                larger.fits(target.max_bindings).then(|| {
                    groups[place.group] = larger;
                    place
                })
            }
            _ => None,
        };
        absorbed[id] = joined.is_some();
        let place = joined.unwrap_or_else(|| {
            groups.push(Group::empty(id).with(graph, id, op));
            Place { group: groups.len() - 1, in_prologue: false }
        });

        let inside =
            Demand::Inside(Place { in_prologue: place.in_prologue || is_anchor(op), ..place });
        for (position, edge) in node.operands.iter().enumerate() {
            last_reader[edge.node] = last_reader[edge.node].max(groups[place.group].root);
            let fusable = is_read_through_hook(op, position)
                && edge.layout.covers(graph.nodes[edge.node].len)
                && (demands[edge.node] == Demand::None || demands[edge.node] == inside);
            demands[edge.node] = if fusable { inside } else { Demand::Buffer };
        }
    }
    groups.reverse();
    Groups { groups, absorbed, last_reader }
}

fn may_join(graph: &Graph, id: NodeId, group: &Group, place: Place, target: &Target) -> bool {
    let node = &graph.nodes[id];
    match (node.op(), group.anchor) {
        _ if node.stands_alone => false,
        // The names of fused functions would clash with the user's.
        (Some(Op::Custom(_)), _) => false,
        // It writes only some of its elements.
        (Some(Op::Gather { .. }), _) if node.operands.len() == 3 => false,
        // A kernel may read an element of its prologue twice, or never.
        (Some(Op::Map { .. }), _) => !(place.in_prologue && node.kept),
        _ if place.in_prologue => false,
        (op, None) => op.is_some_and(is_anchor),
        (_, Some(anchor)) => group.twin.is_none() && are_twins(graph, [anchor, id], target),
    }
}

/// Whether it adds a product to a sum, which a group with a product of its own goes on with. It then
/// does better as the epilogue of its own product: fused with the later terms, as in the gradient of
/// a weight that is used many times, it would need all of them to exist at once.
fn is_running_sum(graph: &Graph, id: NodeId, group: &Group, users: &[usize]) -> bool {
    let is_product = |id: NodeId| matches!(graph.nodes[id].op(), Some(Op::Matmul(_)));
    let node = &graph.nodes[id];
    let (Some(Op::Map { function: Function::Add, .. }), [_, term]) =
        (node.op(), &node.operands[..])
    else {
        return false;
    };
    group.anchor.is_some_and(is_product)
        && (is_product(term.node) && users[term.node] == 1)
        && term.layout.covers(graph.nodes[term.node].len)
}

/// Whether two products differ only in their weights, and each would be a single dispatch.
fn are_twins(graph: &Graph, ids: [NodeId; 2], target: &Target) -> bool {
    let [a, b] = ids.map(|id| &graph.nodes[id]);
    let is_product = matches!(a.op(), Some(Op::Matmul(_) | Op::GatheredMatmul { .. }))
        && !a.dtype.is_computed_f64();
    let (true, [left, a, index @ ..], [other_left, b, other_index @ ..]) =
        (is_product && a.op() == b.op(), &a.operands[..], &b.operands[..])
    else {
        return false;
    };
    let [a_node, b_node] = [a, b].map(|edge| &graph.nodes[edge.node]);
    let &[.., depth] = &left.layout.shape[..] else { return false };
    (left == other_left && index == other_index)
        && (target.is_matvec(&left.layout, &a.layout, !index.is_empty())
            && depth <= target.max_serial_steps)
        && (a.layout == b.layout && a.aligned == b.aligned && a_node.dtype == b_node.dtype)
}

impl Group {
    fn empty(root: NodeId) -> Self {
        let (also_stored, leaves) = (Vec::new(), Vec::new());
        Self { root, anchor: None, twin: None, also_stored, leaves, other_bindings: 1, operands: 0 }
    }

    fn with(&self, graph: &Graph, id: NodeId, op: &Op) -> Self {
        let node = &graph.nodes[id];
        let mut group = Self {
            also_stored: self.also_stored.clone(),
            leaves: self.leaves.iter().copied().filter(|&leaf| leaf != id).collect(),
            operands: self.operands + node.operands.len(),
            ..*self
        };
        if node.kept && id != self.root {
            group.also_stored.push(id);
            group.other_bindings += 1;
        }
        if is_anchor(op) {
            *(if self.anchor.is_none() { &mut group.anchor } else { &mut group.twin }) = Some(id);
            // One is set aside for partial results, or for the flag of bad indices.
            // Attention's parts take the place of its results.
            group.other_bindings += usize::from(!matches!(op, Op::Attention(_)));
        }
        for (position, edge) in node.operands.iter().enumerate() {
            if !is_read_through_hook(op, position) {
                let is_written = matches!(op, Op::Gather { .. }) && position == 2;
                // Values that lie with their keys share that binding.
                let is_shared = matches!(op, Op::Attention(_))
                    && position == 2
                    && edge.node == node.operands[1].node;
                group.other_bindings += usize::from(is_anchor(op) && !is_written && !is_shared);
            } else if !graph.nodes[edge.node].is_generated() && !group.leaves.contains(&edge.node) {
                group.leaves.push(edge.node);
            }
        }
        group
    }

    fn fits(&self, max_bindings: usize) -> bool {
        self.leaves.len() + self.other_bindings <= max_bindings && self.operands <= MAX_OPERANDS
    }
}
