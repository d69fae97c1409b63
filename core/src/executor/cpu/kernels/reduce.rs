//! Folds [outer, len, inner] into [outer, parts, inner]. A *strip* is one position in
//! [outer, parts]; its input is one dense range, and the strips follow one another.

use std::ops::Range;

use bytemuck::{Pod, cast};

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    executor::cpu::{
        hooks::Reader,
        simd::{fold, for_fold, vectorised},
    },
    program::{Epilogue, Reduce},
};

pub(super) fn run(reduce: &Reduce, epilogue: &Epilogue, machine: &Machine<'_>) {
    for_fold!(reduce.fold, reduce.input.dtype().lane(), run_with(reduce, epilogue, machine));
}

/// The steps along `len` of a strip, counted through all of `outer`.
fn steps(reduce: &Reduce, parts: usize, strip: usize) -> Range<usize> {
    let (base, start) = (strip / parts * reduce.len, strip % parts * reduce.part_size);
    base + start..base + reduce.len.min(start + reduce.part_size)
}

fn run_with<T: Pod + Sync>(
    reduce: &Reduce,
    epilogue: &Epilogue,
    machine: &Machine<'_>,
    combine: impl Fn(T, T) -> T + Sync + Copy,
) {
    let (inner, parts) = (reduce.inner, reduce.parts());
    let identity: T = cast(reduce.fold.identity(reduce.input.dtype().lane()));
    let strip_steps = reduce.len.min(reduce.part_size);
    // Folds whole steps of `sums.len()` values each.
    let fold_steps = |sums: &mut [T], values: &[T]| {
        vectorised(
            #[inline(always)]
            || match sums {
                [sum] => *sum = combine(*sum, fold(values, identity, combine)),
                _ => {
                    for step in values.chunks(sums.len()) {
                        sums.iter_mut()
                            .zip(step)
                            .for_each(|(sum, &value)| *sum = combine(*sum, value));
                    }
                }
            },
        );
    };

    if parts == 1 && strip_steps * inner <= BLOCK {
        // Short strips are read many at a time.
        let strip_len = strip_steps * inner;
        return for_ranges(reduce.outer, strip_len, &|strips| {
            let (mut reader, mut writer) =
                (Reader::new(machine, &reduce.input), Writer::new(machine, epilogue));
            let mut sums = Vec::new();
            for strips in pieces(strips, BLOCK / strip_len) {
                sums.clear();
                sums.resize(strips.len() * inner, identity);
                let values = reader.block(strips.start * strip_len..strips.end * strip_len);
                for (sums, values) in sums.chunks_mut(inner).zip(values.chunks(strip_len)) {
                    fold_steps(sums, values);
                }
                writer.write(strips.start * inner, &sums);
            }
        });
    }

    // Wide strips are cut into tiles of columns, and narrow ones read several steps at a time.
    let (tiles, steps_per_read) = (inner.div_ceil(BLOCK), (BLOCK / inner).max(1));
    for_ranges(reduce.outer * parts * tiles, strip_steps * inner.min(BLOCK), &|tasks| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &reduce.input), Writer::new(machine, epilogue));
        let mut sums = Vec::new();
        for task in tasks {
            let (strip, column) = (task / tiles, task % tiles * BLOCK);
            sums.clear();
            sums.resize(BLOCK.min(inner - column), identity);
            for steps in pieces(steps(reduce, parts, strip), steps_per_read) {
                let start = steps.start * inner + column;
                let values = reader.block(start..start + steps.len() * sums.len());
                fold_steps(&mut sums, values);
            }
            writer.write(strip * inner + column, &sums);
        }
    });
}
