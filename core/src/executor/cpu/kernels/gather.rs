//! Reads a table at given rows. Elements whose row is in another shard are left to its dispatch.

use std::{ops::Range, sync::OnceLock};

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    Error, Result,
    executor::cpu::{
        access::{Run, for_each_run, read_run, words_of},
        hooks::Reader,
    },
    ir::program::{Epilogue, Gather},
};

pub(super) fn run(gather: &Gather, epilogue: &Epilogue, machine: &Machine<'_>) -> Result<()> {
    let bad_row = OnceLock::new();
    for_ranges(gather.count, 4, &|range| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &gather.row), Writer::new(machine, epilogue));
        let (lane, mut values) = (gather.table.dtype.lane(), [0u32; 2 * BLOCK]);
        for block in pieces(range, BLOCK) {
            let rows = reader.block::<i32>(block.clone());
            if let Some(&row) =
                rows.iter().find(|&&row| row.cast_unsigned() as usize >= gather.rows)
            {
                bad_row.get_or_init(|| row);
                return;
            }
            let is_held = |row: &i32| gather.held_rows.contains(&(*row as usize));
            let is_whole = gather.held_rows.len() == gather.rows;
            let mut start = block.start;
            for rows in rows.chunk_by(|a, b| is_whole || is_held(a) == is_held(b)) {
                if is_held(&rows[0]) {
                    let values = &mut values[..rows.len() * lane.words()];
                    read_rows(gather, machine, start..start + rows.len(), rows, values);
                    writer.write_words(start, values, lane);
                }
                start += rows.len();
            }
        }
    });
    bad_row.get().map_or(Ok(()), |&row| Err(Error::bad_index(row, gather.rows)))
}

fn read_rows(
    gather: &Gather,
    machine: &Machine<'_>,
    indices: Range<usize>,
    rows: &[i32],
    values: &mut [u32],
) {
    let (table, lane) = (machine.region(gather.table.buffer), gather.table.dtype.lane());
    for_each_run(&gather.table.view, machine.arguments, indices, |run, part| {
        let (rows, values) = (&rows[part.clone()], &mut values[words_of(part, lane)]);
        let address = |step, row: i32| {
            let row = row as usize - gather.held_rows.start;
            Run { address: run.at(step), stride: gather.row_stride }.at(row)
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
            values.chunks_mut(lane.words()).enumerate().for_each(|(step, out)| read(step, out));
        }
    });
}
