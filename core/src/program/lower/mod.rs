//! Turns fused groups into dispatches that fit a device's limits.

mod attention;
mod buffers;
mod expression;
mod gather;
mod matmul;
mod reduce;

use rustc_hash::FxHashMap;

use self::expression::Fused;
use super::{Access, BufferId, Dispatch, Epilogue, Kernel, Norm, Program, Store, View};
use crate::{
    Result,
    fuse::{Group, fuse},
    graph::{Edge, Graph, NodeId, Op, Origin, Word},
};

/// What lowering knows of a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub fusion: bool,
    pub max_bindings: usize,
    pub max_buffer_bytes: u64,
    /// Tensors from the host or a file are cut into shards of at most this size.
    pub shard_bytes: u64,
    /// The most steps of a sum that one launch may take. Longer sums are split.
    pub max_serial_steps: usize,
    /// How many independent pieces of work keep the device busy.
    pub parallelism: usize,
}

pub(crate) fn lower(graph: &Graph, target: Target) -> Result<Program> {
    let groups = fuse(graph, &target);
    let mut users = vec![0; graph.nodes.len()];
    for edge in graph.nodes.iter().flat_map(|node| &node.operands) {
        users[edge.node] += 1;
    }
    let mut lowering = Lowering {
        graph,
        target,
        absorbed: groups.absorbed,
        users,
        whole: FxHashMap::default(),
        shards: FxHashMap::default(),
        program: Program::default(),
    };
    for group in &groups.groups {
        lowering.group(group)?;
    }
    Ok(lowering.program)
}

struct Lowering<'a> {
    graph: &'a Graph,
    target: Target,
    absorbed: Vec<bool>,
    users: Vec<usize>,
    /// The buffers that hold all of a node.
    whole: FxHashMap<NodeId, BufferId>,
    shards: FxHashMap<(NodeId, usize), BufferId>,
    program: Program,
}

fn view_of(edge: &Edge) -> View {
    let offset = Word { fixed: edge.layout.offset as u32, argument: edge.offset_argument };
    View { runs: edge.layout.runs(), offset, aligned: edge.aligned }
}

impl Lowering<'_> {
    fn group(&mut self, group: &Group) -> Result<()> {
        let root = &self.graph.nodes[group.root];
        if root.op() == Some(&Op::Blank) {
            return self.allocate(group.root).map(drop);
        }
        let mut fused = Fused { twin: group.twin, ..Fused::default() };
        let (value, to, count) = if root.op() == Some(&Op::Update) {
            let [window, update] = &root.operands[..] else {
                unreachable!("an update has two operands")
            };
            let value = self.operand(&mut fused, update)?;
            let buffer = self.base_for_update(window.node)?;
            self.assign(group.root, buffer);
            (
                value,
                Access { buffer, dtype: root.dtype, view: view_of(window) },
                update.layout.len(),
            )
        } else {
            (self.compute(&mut fused, group.root)?, self.allocate(group.root)?, root.len)
        };
        let mut stores = vec![Store { value, to }];
        for &node in &group.also_stored {
            stores.push(Store { value: fused.registers[&node], to: self.allocate(node)? });
        }
        let epilogue = Epilogue { expr: fused.expr, stores };
        match group.anchor {
            Some(anchor) => self.anchor(anchor, group.twin, epilogue),
            None => {
                self.emit(Kernel::Elementwise { count }, epilogue);
                Ok(())
            }
        }
    }

    fn anchor(&mut self, id: NodeId, twin: Option<NodeId>, epilogue: Epilogue) -> Result<()> {
        let node = &self.graph.nodes[id];
        match *node.op().expect("an anchor is computed") {
            Op::Matmul => self.matmul(node, twin.map(|twin| &self.graph.nodes[twin]), epilogue),
            Op::Attention => self.attention(id, epilogue),
            Op::Reduce { fold, len, inner } => self.reduce(node, fold, len, inner, epilogue),
            Op::Gather { rows, row_stride, checked } => {
                self.gather(node, rows, row_stride, checked, epilogue)
            }
            Op::Norm { len, centered } => {
                let input = self.prologue(&node.operands[0])?;
                let (rows, epsilon) = (node.len / len, self.argument(id, 0));
                self.emit(Kernel::Norm(Norm { input, rows, len, centered, epsilon }), epilogue);
                Ok(())
            }
            _ => unreachable!("fusion makes anchors of these ops alone"),
        }
    }

    fn emit(&mut self, kernel: Kernel, epilogue: Epilogue) {
        self.program.dispatches.push(Dispatch { kernel, epilogue });
    }

    fn argument(&self, node: NodeId, position: u32) -> Word {
        match self.graph.nodes[node].origin {
            Origin::Computed { first_argument, .. } => Word::argument(first_argument + position),
            Origin::Input { .. } => unreachable!("an input has no arguments"),
        }
    }
}
