//! Turns the pending nodes behind some tensors into plain data.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{Node, NodeView, node::State};
use crate::{
    Error, Result,
    base::{Site, require, sort_by_number},
    executor::Operands,
    ir::graph::{Edge, Graph, Input, MAX_ELEMENTS, NodeId, Op, Origin, TracedNode},
};

/// What one run of a [`Graph`] needs besides it.
#[derive(Default)]
pub(crate) struct Trace {
    pub operands: Operands,
    /// For each node of the graph.
    pub nodes: Vec<Arc<Node>>,
}

/// A node, and whether this is its second computation, for users that come after it was forgotten.
type Visit = (Arc<Node>, bool);

/// Where each visit stands in the graph. That is noted in the nodes themselves, under a number that
/// only this trace has, since hash tables would take most of its time.
#[derive(Clone, Copy)]
struct Places(u64);

impl Places {
    const BITS: u32 = 28;
    /// For a visit that is known, but has no place yet.
    const PENDING: NodeId = (1 << Self::BITS) - 1;

    fn new() -> Self {
        static TRACES: AtomicU64 = AtomicU64::new(1);
        Self(TRACES.fetch_add(1, Relaxed) << Self::BITS)
    }

    fn noted(self, node: &Node, is_repeat: bool) -> Option<NodeId> {
        let place = node.places[usize::from(is_repeat)].load(Relaxed) ^ self.0;
        (place >> Self::BITS == 0).then_some(place as NodeId)
    }

    fn get(self, node: &Node, is_repeat: bool) -> Option<NodeId> {
        self.noted(node, is_repeat).filter(|&it| it != Self::PENDING)
    }

    fn set(self, node: &Node, is_repeat: bool, place: NodeId) {
        node.places[usize::from(is_repeat)].store(self.0 | place as u64, Relaxed);
    }
}

/// Whether a user computes this operand afresh.
fn repeats((user, is_repeat): &Visit, operand: &Node) -> bool {
    let limit = operand.forgotten_after.load(Relaxed);
    limit < u64::MAX && (*is_repeat || user.id > limit) && operand.value().is_none()
}

/// The first computation of every node that the roots need, newest first.
fn first_visits(roots: &[&Arc<Node>], places: Places) -> Vec<Visit> {
    let (mut found, mut stack) = (Vec::new(), Vec::new());
    let meet = |node: &Arc<Node>, is_repeat, stack: &mut Vec<Visit>| {
        if places.noted(node, is_repeat).is_none() {
            places.set(node, is_repeat, Places::PENDING);
            stack.push((node.clone(), is_repeat));
        }
    };
    roots.iter().for_each(|root| meet(root, false, &mut stack));
    while let Some(visit) = stack.pop() {
        if let State::Pending { operands, .. } = &*visit.0.state() {
            operands.iter().for_each(|it| meet(&it.node, repeats(&visit, &it.node), &mut stack));
        }
        found.extend((!visit.1).then_some(visit));
    }
    sort_by_number(&mut found, |(node, _)| (!node.id).into());
    found
}

impl Node {
    /// Has it stay pending even while a handle refers to it.
    pub fn never_store(&self) {
        self.forgotten_after.store(u64::MAX - 1, Relaxed);
    }
}

impl Trace {
    /// The caller holds the device's lock, so no other thread traces or settles these nodes meanwhile.
    pub fn of(roots: &[&Arc<Node>]) -> Result<(Graph, Self)> {
        for Node { len, .. } in roots.iter().map(|root| &***root) {
            require!(
                *len <= MAX_ELEMENTS,
                "eval",
                "a result of {len} elements has more than {MAX_ELEMENTS} elements; reduce it first"
            );
        }
        let (mut graph, mut trace, places) = (Graph::default(), Self::default(), Places::new());
        let mut stack = first_visits(roots, places);
        graph.nodes.reserve_exact(stack.len());
        trace.nodes.reserve_exact(stack.len());
        while let Some(visit) = stack.pop() {
            if places.get(&visit.0, visit.1).is_some() {
                continue;
            }
            let state = visit.0.state();
            // Only repeats can be missing, and they go just before their first user.
            if let State::Pending { operands, .. } = &*state {
                let operands = operands.iter().map(|it| (&it.node, repeats(&visit, &it.node)));
                let mut missing =
                    operands.filter(|it| places.get(it.0, it.1).is_none()).rev().peekable();
                if missing.peek().is_some() {
                    stack.push(visit.clone());
                    stack.extend(missing.map(|(node, is_repeat)| (node.clone(), is_repeat)));
                    continue;
                }
            }
            let (origin, operands) = trace.record(&visit, &state, places)?;
            drop(state);
            places.set(&visit.0, visit.1, graph.nodes.len());
            let Node { dtype, len, ref stands_alone, .. } = *visit.0;
            let stands_alone = stands_alone.load(Relaxed);
            graph.nodes.push(TracedNode {
                origin,
                operands,
                dtype,
                len,
                kept: false,
                stands_alone,
            });
            trace.nodes.push(visit.0);
        }
        trace.mark_kept(&mut graph, places, roots);
        Ok((graph, trace))
    }

    fn record(
        &mut self,
        visit: &Visit,
        state: &State,
        places: Places,
    ) -> Result<(Origin, Vec<Edge>)> {
        match state {
            State::Lost(error) => Err(error.clone()),
            // Only work that an eval takes along gets here, once its copy has failed.
            State::Crossing(_) => Err(Error::invalid("to", "a copy has not arrived")),
            State::Ready(value) => {
                visit.0.check_doubt()?;
                let input = Input {
                    index: self.operands.inputs.len(),
                    shard: 0,
                    is_computed: value.source.is_none(),
                    is_pinned: value.is_pinned(),
                };
                self.operands.inputs.push(value.clone());
                Ok((Origin::Input(input, value.cuts.clone()), Vec::new()))
            }
            State::Pending { op, operands, arguments } => {
                let first_argument = self.operands.arguments.len() as u32;
                self.operands.arguments.extend(arguments);
                let edges = operands.iter().enumerate().map(|(position, operand)| {
                    let is_window = *op == Op::Update && position == 0;
                    let place = places.get(&operand.node, repeats(visit, &operand.node));
                    self.edge(operand, place.expect("operands come first"), is_window)
                });
                Ok((Origin::Computed { op: op.clone(), first_argument }, edges.collect()))
            }
        }
    }

    fn edge(&mut self, operand: &NodeView, node: NodeId, is_window: bool) -> Edge {
        let mut layout = operand.layout.clone();
        let aligned = layout.offset.is_multiple_of(4);
        let is_argument = (is_window || layout.offset != 0) && layout.offset <= MAX_ELEMENTS;
        let offset_argument = is_argument.then(|| {
            self.operands.arguments.push(std::mem::take(&mut layout.offset) as u32);
            self.operands.arguments.len() as u32 - 1
        });
        Edge { node, layout, offset_argument, aligned }
    }

    /// A node is kept if it has owners besides this trace and the users that the run does away with.
    /// A forgotten node with such owners stays pending instead, and so goes on owning its operands.
    fn mark_kept(&self, graph: &mut Graph, places: Places, roots: &[&Arc<Node>]) {
        // A node that is computed twice is counted at its first place.
        let first_place = |at: NodeId| places.get(&self.nodes[at], false).unwrap_or(at);
        let mut owners = vec![0; graph.nodes.len()];
        (0..graph.nodes.len()).for_each(|at| owners[first_place(at)] += 1);
        for (at, node) in self.nodes.iter().enumerate().rev().filter(|it| first_place(it.0) == it.0)
        {
            let traced = &mut graph.nodes[at];
            let is_lent =
                |input: &Input| input.is_pinned && self.operands.inputs[input.index].is_lent();
            let is_held = Arc::strong_count(node) > owners[at]
                || matches!(&traced.origin, Origin::Input(input, _) if is_lent(input));
            let stays_pending = is_held
                && (node.forgotten_after.load(Relaxed) < u64::MAX && traced.op().is_some())
                && roots.iter().all(|root| root.id != node.id);
            if !stays_pending {
                traced.kept = is_held && !traced.is_generated();
                traced.operands.iter().for_each(|edge| owners[first_place(edge.node)] += 1);
            }
        }
    }

    /// Its lookups that may fail, for [`Error::blaming`].
    pub fn lookups(&self) -> impl Iterator<Item = (Site, usize)> {
        self.nodes.iter().filter_map(|it| it.lookup())
    }
}
