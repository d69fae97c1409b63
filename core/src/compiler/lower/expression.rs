//! Builds prologues and epilogues from the scalar functions of a group.

use rustc_hash::FxHashMap;

use super::{Lowering, view_of};
use crate::{
    Result,
    base::function::Function,
    ir::{
        graph::{Dims, Edge, NodeId, Op},
        program::{Expr, Register, Source, View},
    },
};

/// An expression under construction.
#[derive(Default)]
pub(super) struct Fused {
    pub expr: Expr,
    pub registers: FxHashMap<NodeId, Register>,
    pub twin: Option<NodeId>,
    /// The nodes that it reads from buffers.
    pub leaves: Vec<NodeId>,
}

impl Lowering<'_> {
    pub(super) fn prologue(&mut self, edge: &Edge) -> Result<Expr> {
        let mut fused = Fused::default();
        let value = self.operand(&mut fused, edge)?;
        fused.expr.instructions.truncate(value + 1);
        Ok(fused.expr)
    }

    pub(super) fn operand(&mut self, fused: &mut Fused, edge: &Edge) -> Result<Register> {
        if self.absorbed[edge.node] {
            return self.compute(fused, edge.node);
        }
        let source = match self.generator(edge.node, view_of(edge)) {
            Some(source) => source,
            None => {
                fused.leaves.push(edge.node);
                Source::Load(self.access(edge)?)
            }
        };
        Ok(fused.expr.push(self.graph.nodes[edge.node].dtype, source))
    }

    pub(super) fn generator(&self, node: NodeId, view: View) -> Option<Source> {
        match self.graph.nodes[node].op()? {
            Op::Constant => Some(Source::Scalar(self.argument(node, 0))),
            Op::Iota => Some(Source::Address(view)),
            _ => None,
        }
    }

    /// Adds a node of the group to the expression. Fusion bounds the depth of this recursion.
    pub(super) fn compute(&mut self, fused: &mut Fused, id: NodeId) -> Result<Register> {
        if let Some(&register) = fused.registers.get(&id) {
            return Ok(register);
        }
        let node = &self.graph.nodes[id];
        let wide = if let Some(&Op::Map { function, lane }) = node.op() {
            let mut operands = Dims::new();
            for edge in &node.operands {
                let value = self.operand(fused, edge)?;
                operands.push(fused.expr.convert(value, lane.dtype()));
            }
            match function {
                Function::Identity => operands[0],
                _ => fused.expr.push(lane.dtype(), Source::Apply(function, operands)),
            }
        } else {
            fused.expr.push(
                node.dtype.lane().dtype(),
                Source::Result(usize::from(fused.twin == Some(id))),
            )
        };
        let register = fused.expr.convert(wide, node.dtype);
        fused.registers.insert(id, register);
        Ok(register)
    }
}
