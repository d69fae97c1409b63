//! Finds or makes the buffer that holds a node.

use super::{Lowering, view_of};
use crate::{
    ByteSize, DType, Result,
    base::require,
    ir::{
        graph::{Edge, NodeId, Origin},
        program::{Access, Buffer, BufferId, Epilogue, Expr, Kernel, Role, Source, Store, View},
    },
    storage::allocation_size,
};

impl Lowering<'_> {
    pub(super) fn buffer(&mut self, dtype: DType, len: usize, role: Role) -> Result<BufferId> {
        let (bytes, limit) = (dtype.bytes(len), self.target.max_buffer_bytes);
        require!(
            bytes <= limit,
            "eval",
            "an op that cannot be split, such as a sort, needs {len} {dtype} elements ({}) in one \
             buffer, and this device allows {}; work on smaller pieces, or use the cpu device",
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
        self.buffers.insert(id, buffer);
        if self.graph.nodes[id].kept {
            self.program.outputs.push((id, buffer));
            let role = &mut self.program.buffers[buffer].role;
            if *role == Role::Temporary {
                *role = Role::Output;
            }
        }
    }

    pub(super) fn buffer_of(&mut self, id: NodeId) -> Result<BufferId> {
        if let Some(&buffer) = self.buffers.get(&id) {
            return Ok(buffer);
        }
        let node = &self.graph.nodes[id];
        let buffer = match node.origin {
            Origin::Input(input, _) => self.buffer(node.dtype, node.len, Role::Input(input))?,
            // It is generated, since any other gets its buffer before its users run.
            Origin::Computed { .. } => self.copy_of(id)?,
        };
        self.buffers.insert(id, buffer);
        Ok(buffer)
    }

    pub(super) fn access(&mut self, edge: &Edge) -> Result<Access> {
        let dtype = self.graph.nodes[edge.node].dtype;
        Ok(Access { buffer: self.buffer_of(edge.node)?, dtype, view: view_of(edge) })
    }

    /// Maps a position in the first `dims` dimensions to the first element there.
    pub(super) fn starts(&mut self, edge: &Edge, dims: usize) -> Result<Access> {
        let mut access = self.access(edge)?;
        access.view.runs = edge.layout.permute(&(0..dims).collect::<Vec<_>>()).runs();
        Ok(access)
    }

    /// A new temporary with all of a node.
    fn copy_of(&mut self, id: NodeId) -> Result<BufferId> {
        let node = &self.graph.nodes[id];
        let from = match self.generator(id, View::dense(node.len)) {
            Some(source) => source,
            None => Source::Load(self.access(&Edge::whole(id, node.len))?),
        };
        let (to, mut expr) = (self.temporary(node.dtype, node.len)?, Expr::default());
        let buffer = to.buffer;
        let stores = vec![Store::new(expr.push(to.dtype, from), to)];
        self.emit(Kernel::Elementwise { count: node.len }, Epilogue { expr, stores });
        Ok(buffer)
    }

    /// The node's own buffer if nothing else needs its value, and otherwise a copy.
    pub(super) fn base_for_update(&mut self, id: NodeId) -> Result<BufferId> {
        let node = &self.graph.nodes[id];
        let is_source = matches!(node.origin, Origin::Input(input, _) if !input.is_computed);
        match node.kept || self.users[id] > 1 || node.is_generated() || is_source {
            true => self.copy_of(id),
            false => self.buffer_of(id),
        }
    }
}
