//! Lets an elementwise kernel write its results over inputs that nothing needs afterwards. That is
//! what makes an optimizer's step work in place.

use super::{Lowering, expression::Fused};
use crate::{
    Result,
    base::sort_distinct,
    compiler::fuse::Group,
    ir::{
        graph::{NodeId, Op, Origin},
        program::{Access, Source, View},
    },
};

impl Lowering<'_> {
    /// The inputs that this group may overwrite: it is their last reader, and reads each element
    /// just before it stores to the same place.
    pub(super) fn spent_inputs(&self, group: &Group, fused: &Fused) -> Vec<NodeId> {
        let root = &self.graph.nodes[group.root];
        // The CPU would copy such a value from the very memory that another store overwrites.
        let is_load =
            |&value: &usize| matches!(fused.expr.instructions[value].source, Source::Load(_));
        if self.may_fail
            || group.anchor.is_some()
            || root.op() == Some(&Op::Update)
            || fused.registers.values().any(is_load)
        {
            return Vec::new();
        }
        let is_spent = |id: &NodeId| {
            let node = &self.graph.nodes[*id];
            let mut loads =
                fused.expr.loads().filter(|it| Some(&it.buffer) == self.buffers.get(id));
            matches!(node.origin, Origin::Input(input, _) if input.is_computed)
                && (!node.kept && self.last_reader[*id] == group.root)
                && (node.len == root.len && node.dtype.size() == 4)
                && loads.all(|load| load.view == View::dense(root.len))
        };
        let mut spent: Vec<_> = fused.leaves.iter().copied().filter(is_spent).collect();
        sort_distinct(&mut spent);
        spent
    }

    /// Where a node is stored. One that outlasts the run takes over a spent input, if there is one.
    pub(super) fn place(&mut self, id: NodeId, spent: &mut Vec<NodeId>) -> Result<Access> {
        let node = &self.graph.nodes[id];
        let Some(input) = spent.pop_if(|_| node.kept && node.dtype.size() == 4) else {
            return self.allocate(id);
        };
        let buffer = self.buffer_of(input)?;
        self.assign(id, buffer);
        Ok(Access { buffer, dtype: node.dtype, view: View::dense(node.len) })
    }
}
