//! A part of the graph with holes in it, which is copied with other nodes in their place.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Node, NodeView, node::State};
use crate::{
    DType, Result,
    base::{Lane, function::Function, require, sort_by_number},
    ir::graph::{Layout, Op},
};

/// How a template is applied.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Usage {
    Plain,
    /// Under a gate, so the checks of indices are copied in any case.
    Gated,
    /// To a batch of examples. Blanks are copied in any case, since one that is half filled cannot be repeated.
    Batched,
}

pub(crate) struct Template {
    pub(super) holes: Vec<u64>,
    /// The nodes that each copy makes afresh, oldest first. It shares all others.
    pub(super) copied: Vec<Arc<Node>>,
}

/// The nodes behind the roots that were made after `start`, oldest first, and the older ones that
/// those use.
fn split_at(op: &'static str, roots: &[&Arc<Node>], start: u64) -> Result<[Vec<Arc<Node>>; 2]> {
    let (mut inside, mut outside, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
    let mut stack: Vec<_> = roots.iter().map(|&it| it.clone()).collect();
    while let Some(node) = stack.pop() {
        if !seen.insert(node.id) {
            continue;
        }
        if node.id > start {
            require!(node.crossing().is_none(), op, "what it traces cannot move between devices");
            if let State::Pending { operands, .. } = &*node.state() {
                stack.extend(operands.iter().map(|it| it.node.clone()));
            }
        }
        (if node.id > start { &mut inside } else { &mut outside }).push(node);
    }
    sort_by_number(&mut inside, |node| node.id.into());
    Ok([inside, outside])
}

/// Rows that are 0 where a gate is closed.
fn gated(rows: &NodeView, gate: &NodeView) -> NodeView {
    let shape = &rows.layout.shape;
    let everywhere = |node, layout: &Layout| NodeView { node, layout: layout.broadcast(shape) };
    let zero = Node::pending(Op::Constant, Vec::new(), &[0], DType::I32, 1);
    let operands = vec![
        everywhere(gate.node.clone(), &gate.layout),
        rows.clone(),
        everywhere(zero, &Layout::dense(&[])),
    ];
    let select = Op::Map { function: Function::Select, lane: Lane::I32 };
    let node = Node::pending(select, operands, &[], DType::I32, rows.layout.len());
    NodeView { node, layout: Layout::dense(shape) }
}

impl Template {
    /// The nodes behind the roots that are older than `start`, and that newer ones use.
    pub fn surroundings(
        op: &'static str,
        roots: &[&Arc<Node>],
        start: u64,
    ) -> Result<Vec<Arc<Node>>> {
        split_at(op, roots, start).map(|[_, outside]| outside)
    }

    /// Of what was made after `start`.
    pub fn new(
        op: &'static str,
        roots: &[&Arc<Node>],
        holes: Vec<u64>,
        start: u64,
        usage: Usage,
    ) -> Result<Self> {
        let [mut copied, _] = split_at(op, roots, start)?;
        let mut varying: FxHashSet<u64> = holes.iter().copied().collect();
        copied.retain(|node| {
            let State::Pending { op, operands, .. } = &*node.state() else { return false };
            let varies = operands.iter().any(|it| varying.contains(&it.node.id));
            let is_needed = match usage {
                Usage::Plain => false,
                Usage::Gated => op.may_fail(),
                Usage::Batched => *op == Op::Blank,
            };
            (varies || is_needed) && varying.insert(node.id)
        });
        Ok(Self { holes, copied })
    }

    pub fn nodes(&self) -> usize {
        self.copied.len()
    }

    /// The copy of each hole and node, by its id. While the 0-d `gate` is false, no index is bad.
    pub fn copy(
        &self,
        fills: Vec<Arc<Node>>,
        gate: Option<&NodeView>,
    ) -> FxHashMap<u64, Arc<Node>> {
        let mut copies: FxHashMap<_, _> = self.holes.iter().copied().zip(fills).collect();
        for node in &self.copied {
            let State::Pending { op, operands, arguments } = &*node.state() else { continue };
            let mut operands = operands.clone();
            for operand in &mut operands {
                operand.node = copies.get(&operand.node.id).unwrap_or(&operand.node).clone();
            }
            if let (Op::Gather { checked: false, .. }, Some(gate)) = (op, gate) {
                operands[1] = gated(&operands[1], gate);
            }
            let copy = Node::pending(op.clone(), operands, arguments, node.dtype, node.len);
            copy.stands_alone.store(node.stands_alone.load(Relaxed), Relaxed);
            node.site.get().iter().for_each(|site| _ = copy.site.set(**site));
            copies.insert(node.id, copy);
        }
        copies
    }
}
