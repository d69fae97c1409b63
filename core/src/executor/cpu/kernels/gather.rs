//! Reads a table at given rows. The CPU never shards, so it holds all of them.

use std::sync::OnceLock;

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    Error, Result,
    executor::cpu::{
        access::{Run, read_run},
        hooks::Reader,
    },
    program::{Epilogue, Gather},
};

pub(super) fn run(gather: &Gather, epilogue: &Epilogue, machine: &Machine<'_>) -> Result<()> {
    let table = machine.regions[gather.table.buffer];
    let bad_row = OnceLock::new();
    for_ranges(gather.count, 4, &|range| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &gather.row), Writer::new(machine, epilogue));
        let mut values = [0u32; BLOCK];
        for block in pieces(range, BLOCK) {
            let (rows, values) = (reader.block::<i32>(block.clone()), &mut values[..block.len()]);
            if let Some(&row) =
                rows.iter().find(|&&row| row.cast_unsigned() as usize >= gather.rows)
            {
                bad_row.get_or_init(|| row);
                return;
            }
            machine.addresses(&gather.table.view, block.clone(), values);
            for (value, &row) in values.iter_mut().zip(rows) {
                let address =
                    Run { address: *value as usize, stride: gather.row_stride }.at(row as usize);
                read_run(
                    table,
                    gather.table.dtype,
                    Run { address, stride: 0 },
                    std::slice::from_mut(value),
                );
            }
            writer.write(block.start, values);
        }
    });
    bad_row.get().map_or(Ok(()), |&row| Err(Error::Index { index: row.into(), size: gather.rows }))
}
