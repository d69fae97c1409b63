//! Reads a sharded table one shard at a time.

use super::Lowering;
use crate::{
    Result,
    graph::{Edge, Layout, Origin, TracedNode},
    program::{Access, Epilogue, Gather, Kernel, View},
};

impl Lowering<'_> {
    pub(super) fn gather(
        &mut self,
        node: &TracedNode,
        rows: usize,
        row_stride: isize,
        checked: bool,
        epilogue: Epilogue,
    ) -> Result<()> {
        let [table, row] = &node.operands[..] else { unreachable!("a gather has two operands") };
        let source = &self.graph.nodes[table.node];
        // The rows that are picked must be the rows by which the table is stored.
        let by_stored_rows = table.offset_argument.is_none()
            && row_stride > 0
            && table.layout.reach().1 < row_stride as usize;
        let listed_in = match self.graph.nodes[row.node].origin {
            Origin::Input { index, clean: true, .. } if checked && by_stored_rows => Some(index),
            _ => None,
        };
        let (row, count) = (self.prologue(row)?, node.len);
        let gather = |table, held_rows| {
            let row = row.clone();
            Kernel::Gather(Gather {
                table,
                row,
                count,
                rows,
                held_rows,
                row_stride,
                checked,
                listed_in,
            })
        };

        let sharding = source.shards();
        let Some(sharding) =
            sharding.filter(|it| by_stored_rows && it.row_len == row_stride as usize)
        else {
            let access = self.table_access(table, rows, row_stride)?;
            self.emit(gather(access, 0..rows), epilogue);
            return Ok(());
        };
        let rows_per_shard = sharding.shard_len / sharding.row_len;
        for (shard, first) in (0..rows).step_by(rows_per_shard).enumerate() {
            let buffer = self.shard(table.node, shard)?;
            let access = Access { buffer, dtype: source.dtype, view: View::fixed(&table.layout) };
            self.emit(gather(access, first..rows.min(first + rows_per_shard)), epilogue.clone());
        }
        Ok(())
    }

    /// The table's view leaves out the dimension that is indexed, but the buffer must hold it.
    fn table_access(&mut self, table: &Edge, rows: usize, stride: isize) -> Result<Access> {
        let mut with_rows = table.clone();
        let Layout { shape, strides, .. } = &mut with_rows.layout;
        shape.push(rows);
        strides.push(stride);
        let mut access = self.access(&with_rows)?;
        access.view.runs = table.layout.runs();
        Ok(access)
    }
}
