//! Finds or makes the buffer that holds a node.

use std::ops::Range;

use super::{Lowering, view_of};
use crate::{
    ByteSize, DType, Result,
    error::require,
    graph::{Edge, Layout, NodeId, Origin},
    program::{Access, Buffer, BufferId, Epilogue, Expr, Kernel, Role, Source, Store, View},
    storage::{Sharding, allocation_size},
};

impl Lowering<'_> {
    pub(super) fn buffer(&mut self, dtype: DType, len: usize, role: Role) -> Result<BufferId> {
        let (bytes, limit) = (dtype.bytes(len), self.target.max_buffer_bytes);
        require!(
            bytes <= limit,
            "eval",
            "an op needs {len} {dtype} elements ({}) in one buffer, and this device allows {}; \
             work on smaller pieces, or use the cpu device",
            ByteSize(bytes),
            ByteSize(limit)
        );
        self.program.buffers.push(Buffer { bytes: allocation_size(bytes), role });
        Ok(self.program.buffers.len() - 1)
    }

    pub(super) fn temporary(&mut self, dtype: DType, len: usize) -> Result<Access> {
        let buffer = self.buffer(dtype, len, Role::Temporary)?;
        Ok(Access { buffer, dtype, view: View::dense(len) })
    }

    pub(super) fn allocate(&mut self, id: NodeId) -> Result<Access> {
        let node = &self.graph.nodes[id];
        let access = self.temporary(node.dtype, node.len)?;
        self.assign(id, access.buffer);
        Ok(access)
    }

    pub(super) fn assign(&mut self, id: NodeId, buffer: BufferId) {
        self.whole.insert(id, buffer);
        if self.graph.nodes[id].kept {
            self.program.outputs.push((id, buffer));
            let role = &mut self.program.buffers[buffer].role;
            if *role == Role::Temporary {
                *role = Role::Output;
            }
        }
    }

    pub(super) fn shard(&mut self, id: NodeId, shard: usize) -> Result<BufferId> {
        if let Some(&buffer) = self.shards.get(&(id, shard)) {
            return Ok(buffer);
        }
        let node = &self.graph.nodes[id];
        let Origin::Input { index: input, sharding, clean } = node.origin else {
            unreachable!("a computed node gets its buffer before its users run")
        };
        let role = if clean { Role::Clean { input, shard } } else { Role::Dirty { input } };
        let buffer = self.buffer(node.dtype, sharding.range(shard, node.len).len(), role)?;
        self.shards.insert((id, shard), buffer);
        Ok(buffer)
    }

    /// The view in a single buffer.
    pub(super) fn access(&mut self, edge: &Edge) -> Result<Access> {
        let node = &self.graph.nodes[edge.node];
        let mut view = view_of(edge);
        let buffer = if let Some(&buffer) = self.whole.get(&edge.node) {
            buffer
        } else if let Some(sharding) = node.shards() {
            // Only the shards that the view reaches are needed.
            let (first, last) = edge.layout.reach();
            let reached = first / sharding.shard_len..last / sharding.shard_len + 1;
            let offset = edge.layout.offset - reached.start * sharding.shard_len;
            view = View::fixed(&Layout { offset, ..edge.layout.clone() });
            match reached.len() {
                1 => self.shard(edge.node, reached.start)?,
                _ => self.join_shards(edge.node, sharding, reached)?,
            }
        } else if node.is_generated() {
            let buffer = self.copy_of(edge.node)?;
            self.whole.insert(edge.node, buffer);
            buffer
        } else {
            self.shard(edge.node, 0)?
        };
        Ok(Access { buffer, dtype: node.dtype, view })
    }

    pub(super) fn join_shards(
        &mut self,
        id: NodeId,
        sharding: Sharding,
        shards: Range<usize>,
    ) -> Result<BufferId> {
        let node = &self.graph.nodes[id];
        let start = sharding.range(shards.start, node.len).start;
        let len = sharding.range(shards.end - 1, node.len).end - start;
        let joined = self.temporary(node.dtype, len)?;
        for shard in shards {
            let range = sharding.range(shard, node.len);
            let layout = Layout { offset: range.start - start, ..Layout::dense(&[range.len()]) };
            let buffer = self.shard(id, shard)?;
            let from = Access { buffer, dtype: node.dtype, view: View::dense(range.len()) };
            let to = Access { view: View::fixed(&layout), ..joined.clone() };
            self.copy(Source::Load(from), to, range.len());
        }
        Ok(joined.buffer)
    }

    pub(super) fn copy(&mut self, from: Source, to: Access, count: usize) {
        let mut expr = Expr::default();
        let stores = vec![Store { value: expr.push(to.dtype, from), to }];
        self.emit(Kernel::Elementwise { count }, Epilogue { expr, stores });
    }

    /// A new temporary with all of a node.
    pub(super) fn copy_of(&mut self, id: NodeId) -> Result<BufferId> {
        let node = &self.graph.nodes[id];
        if let Some(sharding) = node.shards() {
            return self.join_shards(id, sharding, 0..sharding.count(node.len));
        }
        let layout = Layout::dense(&[node.len]);
        let from = match self.generator(id, View::fixed(&layout)) {
            Some(source) => source,
            None => Source::Load(self.access(&Edge {
                node: id,
                layout,
                offset_argument: None,
                aligned: true,
            })?),
        };
        let copy = self.temporary(node.dtype, node.len)?;
        self.copy(from, copy.clone(), node.len);
        Ok(copy.buffer)
    }

    /// The node's own buffer if nothing else needs its value, and otherwise a copy.
    pub(super) fn base_for_update(&mut self, id: NodeId) -> Result<BufferId> {
        let node = &self.graph.nodes[id];
        if node.kept || self.users[id] > 1 || node.is_generated() {
            return self.copy_of(id);
        }
        match node.origin {
            Origin::Computed { .. } => Ok(self.whole[&id]),
            Origin::Input { clean: true, .. } => self.copy_of(id),
            Origin::Input { clean: false, .. } => {
                self.program.overwritten.push(id);
                self.shard(id, 0)
            }
        }
    }
}
