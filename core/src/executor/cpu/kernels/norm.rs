//! Root-mean-square and layer normalisation, and softmax, with their gradients.

use super::{BLOCK, Machine, Writer, for_ranges, pieces};
use crate::{
    base::{IS_NATIVE, function::math::exp},
    executor::cpu::{
        hooks::Reader,
        simd::{highest, precise_sum, vectorised},
    },
    ir::{
        graph::Scaling,
        program::{Epilogue, Expr, Norm},
    },
};

pub(super) fn run(norm: &Norm, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (len, epsilon) = (norm.len, f32::from_bits(machine.word(norm.epsilon)));
    if let Some(saved) = norm.saved.clone().filter(|_| IS_NATIVE) {
        return backward(norm, &Expr::load(saved), epilogue, machine);
    }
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
                        match norm.scaling {
                            Scaling::Softmax => softmax(row),
                            scaling => _ = standardize(row, scaling, epsilon),
                        }
                    }
                },
            );
            writer.write(rows.start * len, &values);
        }
    });
}

#[inline(always)]
fn softmax(row: &mut [f32]) {
    let highest = highest(row, f32::MIN);
    row.iter_mut().for_each(|value| *value = exp(*value - highest));
    let total = precise_sum(row, |it| it) as f32;
    row.iter_mut().for_each(|value| *value /= total);
}

/// Returns the scale.
#[inline(always)]
fn standardize(row: &mut [f32], scaling: Scaling, epsilon: f32) -> f64 {
    let len = row.len() as f64;
    let mean = if scaling == Scaling::Standard { precise_sum(row, |it| it) / len } else { 0.0 };
    let squares = precise_sum(row, |it| (it - mean) * (it - mean));
    let scale = 1.0 / (squares / len + f64::from(epsilon)).sqrt();
    row.iter_mut().for_each(|it| *it = ((f64::from(*it) - mean) * scale) as f32);
    scale
}

fn backward(norm: &Norm, saved: &Expr, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (len, epsilon) = (norm.len, f32::from_bits(machine.word(norm.epsilon)));
    for_ranges(norm.rows, 4 * len, &|rows| {
        let (mut readers, mut writer) = (
            [&norm.input, saved].map(|it| Reader::new(machine, it)),
            Writer::new(machine, epilogue),
        );
        let (mut both, mut products) = ([Vec::new(), Vec::new()], vec![0f32; len]);
        for rows in pieces(rows, BLOCK.div_ceil(len)) {
            for (values, reader) in both.iter_mut().zip(&mut readers) {
                values.resize(rows.len() * len, 0f32);
                reader.read(rows.start * len, values);
            }
            let [gradients, values] = &mut both;
            vectorised(
                #[inline(always)]
                || {
                    for (gradients, values) in gradients.chunks_mut(len).zip(values.chunks_mut(len))
                    {
                        pull_back(gradients, values, &mut products, norm.scaling, epsilon);
                    }
                },
            );
            writer.write(rows.start * len, gradients);
        }
    });
}

/// Turns the gradients of one row's results into those of its inputs.
#[inline(always)]
fn pull_back(
    gradients: &mut [f32],
    values: &mut [f32],
    products: &mut [f32],
    scaling: Scaling,
    epsilon: f32,
) {
    let scale = if scaling == Scaling::Softmax {
        1.0
    } else {
        standardize(values, scaling, epsilon) as f32
    };
    for ((product, gradient), value) in products.iter_mut().zip(&*gradients).zip(&*values) {
        *product = gradient * value;
    }
    let (sum, len) = (precise_sum(products, |it| it), values.len() as f64);
    if scaling == Scaling::Softmax {
        return gradients
            .iter_mut()
            .zip(values)
            .for_each(|(it, value)| *it = (*it - sum as f32) * *value);
    }
    let mean =
        if scaling == Scaling::Standard { precise_sum(gradients, |it| it) / len } else { 0.0 };
    let (mean, trend) = (mean as f32, (sum / len) as f32);
    gradients
        .iter_mut()
        .zip(values)
        .for_each(|(it, value)| *it = (*it - mean - *value * trend) * scale);
}
