//! Which bytes of a buffer go from its home to the device.

use std::ops::Range;

use super::{Operands, Runner};
use crate::{
    Result,
    base::sort_distinct,
    ir::program::{Dispatch, Kernel},
    storage::{Home, Lease, pieces},
};

pub(super) struct Transfer {
    home: Home,
    /// Counted from the start of the buffer.
    pub ranges: Vec<Range<u64>>,
}

impl Transfer {
    pub fn of(home: Home, bytes: Range<u64>) -> Self {
        Self { home, ranges: Vec::from([bytes]) }
    }

    /// The rows that a gather will read, each to its usual place. The rest of the buffer keeps
    /// stale data.
    pub fn rows(home: Home, dispatch: &Dispatch, operands: &Operands) -> Self {
        let (Kernel::Gather(gather), Some((_, list))) = (&dispatch.kernel, dispatch.sparse_read())
        else {
            unreachable!("rows are planned only for a sparse read")
        };
        let list = operands.inputs[list].host_bytes().expect("checked indices are on the host");
        let rows =
            list.chunks_exact(4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize);
        let mut rows: Vec<_> = rows.filter(|row| gather.held_rows.contains(row)).collect();
        sort_distinct(&mut rows);

        let row_bytes = gather.table.dtype.bytes(gather.row_stride as usize);
        let range = |run: &[usize]| {
            let start = (run[0] - gather.held_rows.start) as u64 * row_bytes;
            start / 4 * 4..(start + run.len() as u64 * row_bytes).next_multiple_of(4)
        };
        Self { home, ranges: rows.chunk_by(|a, b| a + 1 == *b).map(range).collect() }
    }

    /// Leaves out a buffer's padding, which its home does not have.
    pub fn within(mut self, bytes: u64) -> Self {
        self.ranges.iter_mut().for_each(|range| range.end = range.end.min(bytes));
        self
    }
}

impl Runner {
    pub(super) async fn upload(&mut self, transfer: &Transfer, to: &Lease) -> Result<()> {
        for range in &transfer.ranges {
            for piece in pieces(range.clone()) {
                let (start, data) = (piece.start, transfer.home.read(piece).await?);
                #[cfg(not(target_arch = "wasm32"))]
                if self.executor.bus().is_some_and(|it| it.reaches(&data)) {
                    self.lenders.push(std::sync::Arc::downgrade(&transfer.home.source));
                }
                self.executor.upload(&data, to, start).await?;
                self.uploaded += data.len() as u64;
            }
        }
        transfer.home.source.check_unchanged()
    }

    /// Gives a home to bytes that left the device.
    pub(super) async fn hold(&mut self, data: Vec<u8>) -> Result<Home> {
        #[cfg(not(target_arch = "wasm32"))]
        if self.tiers.is_crowded_out(data.len() as u64) {
            self.drop_kept();
        }
        self.tiers.hold(data).await
    }

    /// Sends off the rest of the work. It waits for the copies that the GPU makes by itself.
    pub(super) async fn finish(&mut self) -> Result<()> {
        self.executor.finish().await?;
        #[cfg(not(target_arch = "wasm32"))]
        {
            self.trim_arena();
            let lenders: Vec<_> = self.lenders.drain(..).filter_map(|it| it.upgrade()).collect();
            crate::storage::check_sources(lenders.iter().map(|it| &**it))?;
        }
        Ok(())
    }
}
