//! Which bytes of clean data go from their home to a device.

use std::{borrow::Cow, ops::Range};

use crate::{
    Result,
    graph::Trace,
    program::{BufferId, Kernel, Program, Role},
    sort::sort_by_number,
    storage::{READ_BYTES, Value},
};

pub(super) struct Transfer<'a> {
    pub buffer: BufferId,
    /// The bytes that move, counted from the start of the buffer.
    pub pieces: Vec<Range<u64>>,
    value: &'a Value,
    shard: Range<u64>,
}

impl<'a> Transfer<'a> {
    fn empty(buffer: BufferId, program: &Program, trace: &'a Trace) -> Self {
        let Role::Clean { input, shard } = program.buffers[buffer].role else {
            unreachable!("only clean buffers are uploaded")
        };
        let value = &*trace.inputs[input];
        Self { buffer, pieces: Vec::new(), value, shard: value.shard_bytes(shard) }
    }

    fn add(&mut self, bytes: Range<u64>) {
        let end = bytes.end.min(self.shard.end - self.shard.start);
        let starts = (bytes.start..end).step_by(READ_BYTES);
        self.pieces.extend(starts.map(|start| start..end.min(start + READ_BYTES as u64)));
    }

    /// All of a clean buffer.
    pub fn whole(buffer: BufferId, program: &Program, trace: &'a Trace) -> Self {
        let mut transfer = Self::empty(buffer, program, trace);
        transfer.add(0..u64::MAX);
        transfer
    }

    /// The rows that a gather will read, each to its usual place. The rest of the buffer keeps
    /// stale data.
    pub fn rows(dispatch: usize, program: &Program, trace: &'a Trace) -> Self {
        let dispatch = &program.dispatches[dispatch];
        let (Kernel::Gather(gather), Some((table, list))) =
            (&dispatch.kernel, dispatch.sparse_read())
        else {
            unreachable!("rows are planned only for a sparse read")
        };
        let list = trace.inputs[list].host_bytes().expect("checked indices are on the host");
        let rows =
            list.chunks_exact(4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize);
        let mut rows: Vec<_> = rows.filter(|row| gather.held_rows.contains(row)).collect();
        sort_by_number(&mut rows, |&row| row as u64);
        rows.dedup();

        let mut transfer = Self::empty(table, program, trace);
        let row_bytes = transfer.value.dtype.bytes(gather.row_stride as usize);
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            let start = (run[0] - gather.held_rows.start) as u64 * row_bytes;
            transfer.add(start / 4 * 4..(start + run.len() as u64 * row_bytes).next_multiple_of(4));
        }
        transfer
    }

    pub async fn read(&self, piece: &Range<u64>) -> Result<Cow<'a, [u8]>> {
        self.value.read_home(self.shard.start + piece.start..self.shard.start + piece.end).await
    }
}
