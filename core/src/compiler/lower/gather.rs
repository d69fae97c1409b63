//! Notes which gathers could have their rows fetched alone.

use super::Lowering;
use crate::{
    Result,
    ir::{
        graph::{Op, Origin, TracedNode},
        program::{Epilogue, Gather, Kernel},
    },
};

impl Lowering<'_> {
    pub(super) fn gather(&mut self, node: &TracedNode, epilogue: Epilogue) -> Result<()> {
        let (Some(&Op::Gather { rows, ref held, row_stride, checked }), [table, row, ..]) =
            (node.op(), &node.operands[..])
        else {
            unreachable!("a gather has a table and rows")
        };
        // The rows that are picked must be the rows by which the table is stored.
        let by_stored_rows = table.offset_argument.is_none()
            && row_stride > 0
            && (row_stride as usize).is_multiple_of(self.graph.nodes[table.node].dtype.block_len())
            && table.layout.reach().1 < row_stride as usize;
        let listed_in = match self.graph.nodes[row.node].origin {
            Origin::Input(it, _) if checked && by_stored_rows && !it.is_computed => Some(it.index),
            _ => None,
        };
        let gather = Gather {
            row: self.prologue(row)?,
            table: self.access(table)?,
            count: node.len,
            rows,
            held_rows: held.clone(),
            row_stride,
            checked,
            listed_in,
        };
        self.emit(Kernel::Gather(gather), epilogue);
        Ok(())
    }
}
