//! Turns fused groups into dispatches that fit a device's limits.

mod attention;
mod buffers;
mod expression;
mod gather;
mod in_place;
mod matmul;
mod narrow;
mod reduce;

use rustc_hash::FxHashMap;

use self::expression::Fused;
use crate::{
    Result,
    base::{IS_NATIVE, SERVES_MODELS},
    compiler::fuse::{Group, fuse},
    ir::{
        Target,
        graph::{Edge, Graph, NodeId, Op, Origin, Word},
        program::{
            Access, BufferId, Custom, Dispatch, Epilogue, Kernel, Narrowed, Norm, Program, Shift,
            Store, View,
        },
    },
};

/// The rounding errors of a running sum grow with its length, and past this they would show in f32.
const LONG_SUM: usize = 4096;

pub(crate) fn lower(graph: &Graph, target: Target) -> Result<Program> {
    let groups = fuse(graph, &target);
    let mut lowering = Lowering {
        graph,
        target,
        absorbed: groups.absorbed,
        last_reader: groups.last_reader,
        may_fail: graph.nodes.iter().any(|it| it.op().is_some_and(Op::may_fail)),
        users: graph.users(),
        buffers: FxHashMap::default(),
        last_narrowed: None,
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
    last_reader: Vec<NodeId>,
    /// A run can fail on its data, and must then leave its inputs as they were.
    may_fail: bool,
    users: Vec<usize>,
    buffers: FxHashMap<NodeId, BufferId>,
    last_narrowed: Option<(Edge, (Access, Narrowed))>,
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
        let (mut stores, mut count) = (Vec::new(), root.len);
        let mut whole = group.also_stored.clone();
        if root.op() == Some(&Op::Update) {
            let (window, update) = (&root.operands[0], &root.operands[1]);
            let (value, mut shift) = (self.operand(&mut fused, update)?, None);
            if let Some(rows) = root.operands.get(2).filter(|_| SERVES_MODELS) {
                let (rows, width) = (self.operand(&mut fused, rows)?, window.layout.shape[1]);
                shift = Some(Shift { rows, width, len: root.len });
            }
            let buffer = self.base_for_update(window.node)?;
            self.assign(group.root, buffer);
            let to = Access { buffer, dtype: root.dtype, view: view_of(window) };
            stores.push(Store { value, to, shift });
            count = update.layout.len();
        } else if let (Some(Op::Gather { .. }), [_, _, base]) = (root.op(), &root.operands[..]) {
            let value = self.compute(&mut fused, group.root)?;
            let buffer = self.base_for_update(base.node)?;
            self.assign(group.root, buffer);
            let to = Access { buffer, dtype: root.dtype, view: View::dense(root.len) };
            stores.push(Store::new(value, to));
        } else {
            self.compute(&mut fused, group.root)?;
            whole.insert(0, group.root);
        }
        let mut spent = self.spent_inputs(group, &fused);
        for node in whole {
            stores.push(Store::new(fused.registers[&node], self.place(node, &mut spent)?));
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
            Op::Routine(ref routine) => {
                let operands = node.operands.iter().map(|edge| self.access(edge));
                let operands = operands.collect::<Result<_>>()?;
                self.emit(
                    Kernel::Routine { routine: **routine, operands, count: node.len },
                    epilogue,
                );
                Ok(())
            }
            Op::Custom(ref call) => {
                let dims = call.item_dims(node.operands[0].layout.shape.len());
                let starts = node.operands.iter().map(|edge| self.starts(edge, dims));
                let (starts, items) =
                    (starts.collect::<Result<_>>()?, node.len / call.result_len());
                self.emit(
                    Kernel::Custom(Custom { call: (**call).clone(), items, starts }),
                    epilogue,
                );
                Ok(())
            }
            Op::Matmul(_) | Op::GatheredMatmul { .. } | Op::Convolve(..) => {
                self.matmul(node, twin.map(|twin| &self.graph.nodes[twin]), epilogue)
            }
            Op::Attention(ref form) => self.attention(id, form, epilogue),
            Op::AttentionBackward(ref pass) if IS_NATIVE => {
                self.attention_backward(id, pass, epilogue)
            }
            Op::Reduce { fold, len, inner } => {
                let input = self.prologue(&node.operands[0])?;
                self.reduce(input, fold, [node.len / inner, len, inner], epilogue)
            }
            Op::Gather { .. } => self.gather(node, epilogue),
            Op::Norm { len, scaling } => {
                let input = self.prologue(&node.operands[0])?;
                let (rows, epsilon) = (node.len / len, self.argument(id, 0));
                let saved = node.operands.get(1).map(|it| self.access(it)).transpose()?;
                self.emit(
                    Kernel::Norm(Norm { input, rows, len, scaling, epsilon, saved }),
                    epilogue,
                );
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
            Origin::Input(..) => unreachable!("an input has no arguments"),
        }
    }
}
