//! Moves clean data from its home to the GPU.

use std::ops::Range;

use super::Gpu;
use crate::{
    Result,
    graph::Trace,
    program::{BufferId, Kernel, Program, Role},
    storage::{Lease, Value},
};

/// A source that is not mapped is read in pieces of this size, so a shard is never whole in memory.
const READ_BYTES: usize = 8 << 20;

/// The value that a clean buffer is a shard of, and which of its bytes.
fn locate(role: Role, trace: &Trace) -> (&Value, Range<u64>) {
    let Role::Clean { input, shard } = role else {
        unreachable!("only clean buffers are uploaded")
    };
    (&trace.inputs[input], trace.inputs[input].shard_bytes(shard))
}

impl Gpu {
    pub(super) async fn upload(&mut self, role: Role, trace: &Trace, to: &Lease) -> Result<()> {
        let (value, shard) = locate(role, trace);
        self.upload_part(value, shard.start, 0..shard.end - shard.start, to).await
    }

    /// Uploads the rows that a gather will read, each to its usual place, and returns the table's
    /// buffer. The rest of `to` keeps stale data.
    pub(super) async fn upload_rows(
        &mut self,
        program: &Program,
        dispatch: usize,
        trace: &Trace,
        to: &Lease,
    ) -> Result<BufferId> {
        let dispatch = &program.dispatches[dispatch];
        let (Kernel::Gather(gather), Some((table, list))) =
            (&dispatch.kernel, dispatch.sparse_read())
        else {
            unreachable!("rows are planned only for a sparse read")
        };
        let (value, shard) = locate(program.buffers[table].role, trace);
        let list = trace.inputs[list].host_bytes().expect("checked indices are on the host");
        let rows =
            list.chunks_exact(4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize);
        let mut rows: Vec<_> = rows.filter(|row| gather.held_rows.contains(row)).collect();
        rows.sort_unstable();
        rows.dedup();

        let row_bytes = value.dtype.bytes(gather.row_stride as usize);
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            let start = (run[0] - gather.held_rows.start) as u64 * row_bytes;
            let end = (start + run.len() as u64 * row_bytes).next_multiple_of(4);
            self.upload_part(
                value,
                shard.start,
                start / 4 * 4..end.min(shard.end - shard.start),
                to,
            )
            .await?;
        }
        Ok(table)
    }

    async fn upload_part(
        &mut self,
        value: &Value,
        shard_start: u64,
        part: Range<u64>,
        to: &Lease,
    ) -> Result<()> {
        for start in part.clone().step_by(READ_BYTES) {
            let end = part.end.min(start + READ_BYTES as u64);
            let data = value.read_home(shard_start + start..shard_start + end).await?;
            self.queue.upload(&self.context, &data, to.on_gpu(), start).await?;
            self.uploaded += end - start;
        }
        Ok(())
    }
}
