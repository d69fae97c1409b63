//! Turns the pending nodes behind some tensors into plain data.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Layout, Node, NodeView, Op, node::State};
use crate::{
    DType, Error, Result,
    storage::{Lease, Sharding, Value},
};

/// A position in [`Graph::nodes`].
pub(crate) type NodeId = usize;

/// The structure of some work, with operands before their users. It is a program's cache key, so
/// it holds no data, scalar or offset.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Graph {
    pub nodes: Vec<TracedNode>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct TracedNode {
    pub origin: Origin,
    pub operands: Vec<Edge>,
    pub dtype: DType,
    pub len: usize,
    /// Something outside the graph refers to it, so its value must outlast the run.
    pub kept: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// Evaluated already. `index` is its place among the run's inputs.
    Input { index: usize, sharding: Sharding, clean: bool },
    /// Its arguments follow one another in the run's list.
    Computed { op: Op, first_argument: u32 },
}

/// A view of a node. The whole offset is the layout's plus the argument, if there is one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Edge {
    pub node: NodeId,
    pub layout: Layout,
    pub offset_argument: Option<u32>,
    /// The whole offset is a multiple of four, as vector loads need.
    pub aligned: bool,
}

/// A 32-bit number that is fixed in part, and in part given at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word {
    pub fixed: u32,
    pub argument: Option<u32>,
}

impl Word {
    pub fn argument(index: u32) -> Self {
        Self { fixed: 0, argument: Some(index) }
    }

    pub fn resolve(self, arguments: &[u32]) -> u32 {
        self.fixed.wrapping_add(self.argument.map_or(0, |index| arguments[index as usize]))
    }
}

impl From<usize> for Word {
    fn from(value: usize) -> Self {
        Self { fixed: value as u32, argument: None }
    }
}

impl TracedNode {
    pub fn op(&self) -> Option<&Op> {
        match &self.origin {
            Origin::Computed { op, .. } => Some(op),
            Origin::Input { .. } => None,
        }
    }

    pub fn is_generated(&self) -> bool {
        self.op().is_some_and(Op::is_generated)
    }

    /// How an input is cut, if it has more than one shard.
    pub fn shards(&self) -> Option<Sharding> {
        match self.origin {
            Origin::Input { sharding, .. } if sharding.count(self.len) > 1 => Some(sharding),
            _ => None,
        }
    }
}

/// What one run of a [`Graph`] needs besides it.
#[derive(Default)]
pub(crate) struct Trace {
    pub inputs: Vec<Arc<Value>>,
    pub arguments: Vec<u32>,
    nodes: Vec<Arc<Node>>,
}

impl Trace {
    /// The caller holds the device's lock, so no other thread settles these nodes meanwhile.
    pub fn of(roots: &[&Arc<Node>]) -> Result<(Graph, Self)> {
        let (mut graph, mut trace) = (Graph::default(), Self::default());
        let mut ids = FxHashMap::default();
        let mut stack: Vec<Arc<Node>> = roots.iter().rev().map(|&root| root.clone()).collect();
        while let Some(node) = stack.last().cloned() {
            if ids.contains_key(&Arc::as_ptr(&node)) {
                stack.pop();
                continue;
            }
            let state = node.state();
            if let State::Pending { operands, .. } = &*state {
                let depth = stack.len();
                let unseen = operands.iter().filter(|it| !ids.contains_key(&Arc::as_ptr(&it.node)));
                stack.extend(unseen.rev().map(|operand| operand.node.clone()));
                if stack.len() > depth {
                    continue;
                }
            }
            let (origin, operands) = trace.record(&state, &graph, &ids)?;
            drop(state);
            ids.insert(Arc::as_ptr(&node), graph.nodes.len());
            let (dtype, len) = (node.dtype, node.len);
            graph.nodes.push(TracedNode { origin, operands, dtype, len, kept: false });
            trace.nodes.push(node);
        }
        trace.mark_kept(&mut graph);
        Ok((graph, trace))
    }

    fn record(
        &mut self,
        state: &State,
        graph: &Graph,
        ids: &FxHashMap<*const Node, NodeId>,
    ) -> Result<(Origin, Vec<Edge>)> {
        match state {
            State::Lost(error) => Err(error.clone()),
            State::Ready(value) => {
                let (index, clean) = (self.inputs.len(), value.home.is_some());
                self.inputs.push(value.clone());
                Ok((Origin::Input { index, sharding: value.sharding, clean }, Vec::new()))
            }
            State::Pending { op, operands, arguments } => {
                let first_argument = self.arguments.len() as u32;
                self.arguments.extend(arguments);
                let edges = operands.iter().enumerate().map(|(position, operand)| {
                    let is_window = *op == Op::Update && position == 0;
                    self.edge(operand, ids[&Arc::as_ptr(&operand.node)], graph, is_window)
                });
                Ok((Origin::Computed { op: op.clone(), first_argument }, edges.collect()))
            }
        }
    }

    fn edge(&mut self, operand: &NodeView, node: NodeId, graph: &Graph, is_window: bool) -> Edge {
        let mut layout = operand.layout.clone();
        let aligned = layout.offset.is_multiple_of(4);
        // The offset decides which shards are read, so there it is structure.
        let is_sharded = graph.nodes[node].shards().is_some();
        let offset_argument = (is_window || (layout.offset != 0 && !is_sharded)).then(|| {
            self.arguments.push(std::mem::take(&mut layout.offset) as u32);
            self.arguments.len() as u32 - 1
        });
        Edge { node, layout, offset_argument, aligned }
    }

    /// A node is kept if it has owners besides its users in the graph and this trace.
    fn mark_kept(&self, graph: &mut Graph) {
        let mut owners = vec![1; graph.nodes.len()];
        for edge in graph.nodes.iter().flat_map(|node| &node.operands) {
            owners[edge.node] += 1;
        }
        for ((traced, node), owners) in graph.nodes.iter_mut().zip(&self.nodes).zip(owners) {
            traced.kept = Arc::strong_count(node) > owners && !traced.is_generated();
        }
    }

    /// Call it before a run overwrites these inputs. If the run fails, nothing computes on what
    /// is left of them.
    pub fn give_up(&self, nodes: &[NodeId]) {
        for &node in nodes {
            let reason = "its input was being updated in place by a run that failed or was dropped";
            self.nodes[node].set_state(State::Lost(Error::invalid("eval", reason)));
        }
    }

    /// Stores a result.
    pub fn settle(&self, node: NodeId, lease: Arc<Lease>) {
        let node = &self.nodes[node];
        node.set_state(State::Ready(Arc::new(Value::computed(lease, node.dtype, node.len))));
    }
}
