//! Root-mean-square and layer normalisation, and softmax.

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    base::function::math::{exp, maximum},
    executor::cpu::{
        hooks::Reader,
        simd::{fold, precise_sum, vectorised},
    },
    ir::{
        graph::Scaling,
        program::{Epilogue, Norm},
    },
};

pub(super) fn run(norm: &Norm, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (len, epsilon) = (norm.len, f32::from_bits(machine.word(norm.epsilon)));
    for_ranges(norm.rows, 2 * len, &|rows| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &norm.input), Writer::new(machine, epilogue));
        let mut values = Vec::new();
        for rows in pieces(rows, BLOCK.div_ceil(len)) {
            values.resize(rows.len() * len, 0f32);
            reader.read(rows.start * len, &mut values);
            vectorised(
                #[inline(always)]
                || {
                    for row in values.chunks_mut(len) {
                        if norm.scaling == Scaling::Softmax {
                            softmax(row);
                            continue;
                        }
                        let mean = match norm.scaling {
                            Scaling::Standard => precise_sum(row, |it| it) / len as f64,
                            _ => 0.0,
                        };
                        let squares = precise_sum(row, |it| (it - mean) * (it - mean));
                        let scale = 1.0 / (squares / len as f64 + f64::from(epsilon)).sqrt();
                        row.iter_mut()
                            .for_each(|it| *it = ((f64::from(*it) - mean) * scale) as f32);
                    }
                },
            );
            writer.write(rows.start * len, &values);
        }
    });
}

#[inline(always)]
pub(super) fn softmax(row: &mut [f32]) {
    let highest = fold(row, f32::MIN, maximum);
    row.iter_mut().for_each(|value| *value = exp(*value - highest));
    let total = precise_sum(row, |it| it) as f32;
    row.iter_mut().for_each(|value| *value /= total);
}
