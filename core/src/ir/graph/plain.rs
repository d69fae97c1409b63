//! A graph as plain data.

use super::{Layout, Op};
use crate::{DType, storage::Cuts};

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
    /// It is not fused into its users.
    pub stands_alone: bool,
}

/// A shard of a value that was evaluated already. Before splitting, it stands for all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Input {
    /// The value's place among the run's inputs.
    pub index: usize,
    pub shard: usize,
    /// As opposed to one from the host or a file, which can always be read again.
    pub is_computed: bool,
    pub is_pinned: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Input(Input, Cuts),
    /// Its arguments follow one another in the run's list.
    Computed {
        op: Op,
        first_argument: u32,
    },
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

    /// This argument and the one after it, which has the high bits of a 64-bit number.
    pub fn with_next(self) -> [Self; 2] {
        [self, Self { argument: self.argument.map(|index| index + 1), ..self }]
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

impl Graph {
    /// For each node, how many operands name it.
    pub fn users(&self) -> Vec<usize> {
        let mut users = vec![0; self.nodes.len()];
        self.nodes.iter().flat_map(|node| &node.operands).for_each(|edge| users[edge.node] += 1);
        users
    }
}

impl TracedNode {
    pub fn op(&self) -> Option<&Op> {
        match &self.origin {
            Origin::Computed { op, .. } => Some(op),
            Origin::Input(..) => None,
        }
    }

    pub fn is_generated(&self) -> bool {
        self.op().is_some_and(Op::is_generated)
    }
}

impl Edge {
    /// With no run-time offset.
    pub fn to(node: NodeId, layout: Layout) -> Self {
        Self { node, aligned: layout.offset.is_multiple_of(4), layout, offset_argument: None }
    }

    pub fn whole(node: NodeId, len: usize) -> Self {
        Self::to(node, Layout::dense(&[len]))
    }

    /// Another view of the same node, with the same run-time offset.
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }
}
