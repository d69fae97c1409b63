//! Reads a table at given rows. The CPU never shards, so it holds all of them.

use std::sync::OnceLock;

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    Error, Result,
    executor::cpu::{
        access::{Run, for_each_run, read_run},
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
            for_each_run(&gather.table.view, machine.arguments, block.clone(), |run, part| {
                let (rows, values) = (&rows[part.clone()], &mut values[part]);
                let address = |step, row: i32| {
                    Run { address: run.at(step), stride: gather.row_stride }.at(row as usize)
                };
                let read = |step, out: &mut [u32]| {
                    read_run(
                        table,
                        gather.table.dtype,
                        Run { address: address(step, rows[step]), ..run },
                        out,
                    );
                };
                if rows.iter().all(|&row| row == rows[0]) {
                    read(0, values);
                } else if gather.table.dtype.size() == 4 {
                    for (step, (value, &row)) in values.iter_mut().zip(rows).enumerate() {
                        *value = table.slice(address(step, row), 1)[0];
                    }
                } else {
                    values.chunks_mut(1).enumerate().for_each(|(step, out)| read(step, out));
                }
            });
            writer.write(block.start, values);
        }
    });
    bad_row.get().map_or(Ok(()), |&row| Err(Error::Index { index: row.into(), size: gather.rows }))
}
