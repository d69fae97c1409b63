//! Folds [outer, len, inner] into [outer, parts, inner]. A *strip* is one position in
//! [outer, parts]; its input is one dense range, and the strips follow one another.

use std::ops::Range;

use super::{BLOCK, Machine, Writer, for_ranges, pieces, totals::Totals};
use crate::{
    executor::cpu::hooks::Reader,
    ir::program::{Epilogue, Reduce},
};

/// The steps along `len` of a strip, counted through all of `outer`.
fn steps(reduce: &Reduce, parts: usize, strip: usize) -> Range<usize> {
    let (base, start) = (strip / parts * reduce.len, strip % parts * reduce.part_size);
    base + start..base + reduce.len.min(start + reduce.part_size)
}

pub(super) fn run(reduce: &Reduce, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (inner, parts, lane) = (reduce.inner, reduce.parts(), reduce.input.dtype().lane());
    let strip_steps = reduce.len.min(reduce.part_size);
    let tools = || {
        let totals = Totals::new(reduce.fold, lane);
        (Reader::new(machine, &reduce.input), totals, Writer::new(machine, epilogue))
    };

    if parts == 1 && strip_steps * inner <= BLOCK {
        // Short strips are read many at a time.
        let strip_len = strip_steps * inner;
        return for_ranges(reduce.outer, strip_len, &|strips| {
            let (mut reader, mut totals, mut writer) = tools();
            for strips in pieces(strips, BLOCK / strip_len) {
                totals.restart(strips.len() * inner);
                totals.add(reader.block(strips.start * strip_len..strips.end * strip_len), inner);
                writer.write_words(strips.start * inner, totals.results(), lane);
            }
        });
    }

    // Wide strips are cut into tiles of columns, and narrow ones read several steps at a time.
    let (tiles, steps_per_read) = (inner.div_ceil(BLOCK), (BLOCK / inner).max(1));
    for_ranges(reduce.outer * parts * tiles, strip_steps * inner.min(BLOCK), &|tasks| {
        let (mut reader, mut totals, mut writer) = tools();
        for task in tasks {
            let (strip, column) = (task / tiles, task % tiles * BLOCK);
            let width = BLOCK.min(inner - column);
            totals.restart(width);
            for steps in pieces(steps(reduce, parts, strip), steps_per_read) {
                let start = steps.start * inner + column;
                totals.add(reader.block(start..start + steps.len() * width), width);
            }
            writer.write_words(strip * inner + column, totals.results(), lane);
        }
    });
}
