//! Checks of matrix products. Their inputs are exact at every precision.

use std::sync::Arc;

use super::case::{Case, Data, Sample, dot, noise};
use crate::{
    BlockFormat, ByteSize, DType, Device, MatmulPrecision, Result, Tensor, autograd::grad,
    base::quantised::RUN, bf16, f16,
};

/// Exponents of an f16, in their place among its bits.
const SMALL: u16 = 0x1400;
const SUBNORMAL: u16 = 0;

pub(super) fn cases() -> Vec<Case> {
    let by_rows = |name, sizes| Case::new(name, move |on| product(sizes, false, on));
    let by_columns = |name, sizes| Case::new(name, move |on| product(sizes, true, on));
    let mut all = vec![
        by_rows("matmul", [67, 40, 132]),
        Case {
            precision: MatmulPrecision::Auto,
            ..Case::new("matmul on matrix units", |on| halves([135, 232, 140], DType::BF16, on))
        },
        by_columns("matmul, odd sizes", [33, 35, 9]).defaults_only(),
        by_rows("matmul, split depth", [36, 2048, 8]).defaults_only(),
        Case::new("matmul by f16 weights", |on| halves([67, 40, 132], DType::F16, on)),
        Case::new("vector by bf16 weights", |on| halves([1, 576, 72], DType::BF16, on))
            .defaults_only(),
        by_rows("vector by rows", [1, 96, 72]),
        by_columns("vector by columns", [2, 1032, 10]),
    ];
    for &format in BlockFormat::ALL {
        let name = format!("driver: subnormal scales of {format}");
        if format != BlockFormat::Mxfp4 {
            all.push(
                Case::new(name, move |on| quantised(format, SUBNORMAL, 1, on)).defaults_only(),
            );
        }
        let vector =
            Case::new(format!("vector by {format}"), move |on| quantised(format, SMALL, 1, on));
        all.push(match format {
            BlockFormat::Q4K => Case { precision: MatmulPrecision::Medium, ..vector },
            _ => vector.defaults_only(),
        });
    }
    all.extend([
        Case::new("matmul by q4_0", |on| quantised(BlockFormat::Q4_0, SMALL, 35, on))
            .defaults_only(),
        Case {
            precision: MatmulPrecision::Medium,
            ..Case::new("vectors by q4_0", |on| quantised(BlockFormat::Q4_0, SMALL, 19, on))
        }
        .defaults_only(),
        Case::new("vectors after a norm", after_norm).defaults_only(),
        Case::new("updates of many tensors", many_updates),
        Case::new("q4_0 on matrix units", |on| quantised(BlockFormat::Q4_0, SMALL, 1200, on))
            .rounded_to_f16()
            .defaults_only(),
        Case::new("vector by three weights", three_weights).defaults_only(),
        Case::new("gradient", gradient).defaults_only(),
        Case { budget: Some(ByteSize::mib(3)), ..by_columns("paged weights", [1, 1024, 1024]) }
            .defaults_only(),
    ]);
    all
}

/// Every row of one matrix times every row of another.
pub(super) fn row_products<'a>(a: &'a Data, b: &'a Data) -> impl Iterator<Item = f64> + 'a {
    a.rows().flat_map(|left| b.rows().map(move |right| dot(left, right)))
}

/// The same product on a device, with the right operand stored row after row.
pub(super) fn by_stored_rows(a: &Data, b: &Data, on: &Device) -> Result<Tensor> {
    let (columns, depth) = (b.shape[0], b.shape[1]);
    let values = (0..b.len()).map(|at| b[at % columns * depth + at / columns]).collect();
    a.on(on)?.matmul(&Data { shape: vec![depth, columns], values }.on(on)?)
}

fn product([rows, depth, columns]: [usize; 3], by_columns: bool, on: &Device) -> Result<Sample> {
    let (a, b) = (Data::random(&[rows, depth], 1), Data::random(&[columns, depth], 2));
    let result =
        if by_columns { a.on(on)?.linear(&b.on(on)?, None) } else { by_stored_rows(&a, &b, on) };
    Sample::of(result?, row_products(&a, &b))
}

/// A linear layer, as a language model has it.
fn halves([rows, depth, columns]: [usize; 3], dtype: DType, on: &Device) -> Result<Sample> {
    let (x, weights) = (Data::random(&[rows, depth], 1), Data::random(&[columns, depth], 2));
    let bits = |&it: &f64| match dtype {
        DType::F16 => f16::from_f64(it).to_le_bytes(),
        _ => bf16::from_f64(it).to_le_bytes(),
    };
    let stored = Arc::new(weights.iter().flat_map(bits).collect::<Vec<u8>>());
    let stored = Tensor::from_source(stored, 0, [columns, depth], dtype, on)?;
    Sample::of(x.on(on)?.linear(&stored, None)?, row_products(&x, &weights))
}

/// A hardware GPU makes one dispatch of them.
fn three_weights(on: &Device) -> Result<Sample> {
    let x = Data::random(&[1, 96], 1);
    let (vector, all) = (x.on(on)?, [40, 12, 7].map(|rows| Data::random(&[rows, 96], rows as u64)));
    // With the flips, each product has a buffer of its own, and does not write into the whole.
    let flipped = all.iter().rev().map(|it| vector.linear(&it.on(on)?, None)?.flip(1));
    Sample::of(
        Tensor::cat(&flipped.collect::<Result<Vec<_>>>()?, 1)?.flip(1)?,
        all.iter().flat_map(|it| row_products(&x, it)),
    )
}

/// A hardware GPU makes one dispatch of both.
fn after_norm(on: &Device) -> Result<Sample> {
    let (mut x, gains, weights) =
        (Data::random(&[5, 96], 1), Data::random(&[96], 2), Data::random(&[12, 96], 3));
    let result =
        x.on(on)?.rms_norm(96, Some(&gains.on(on)?), 1e-5)?.linear(&weights.on(on)?, None)?;
    for row in x.values.chunks_mut(96) {
        let size = (dot(row, row) / 96.0 + 1e-5).sqrt();
        row.iter_mut().zip(&*gains).for_each(|(it, gain)| *it *= gain / size);
    }
    Sample::of(result, row_products(&x, &weights))
}

/// So it does of these, as of an optimizer's.
fn many_updates(on: &Device) -> Result<Sample> {
    let all = [1, 1500, 7, 300].map(|len| Data::random(&[len], len as u64));
    let results = all.iter().map(|it| it.on(on)?.mul(it.len() as f64)).collect::<Result<_>>()?;
    Ok(Sample(
        results,
        all.iter().flat_map(|data| data.iter().map(|it| it * data.len() as f64)).collect(),
    ))
}

fn dequantised(format: BlockFormat, blocks: &[u8]) -> Vec<f64> {
    let mut values = Vec::new();
    for block in blocks.chunks(format.block_bytes()) {
        for run in 0..format.block_len() / RUN {
            let decoded = format.decode(block, run, BlockFormat::halves());
            values.extend((0..RUN).map(|at| f64::from(decoded.value(at))));
        }
    }
    values
}

fn quantised(format: BlockFormat, exponent: u16, rows: usize, on: &Device) -> Result<Sample> {
    let (shape, dtype) = ([7, 512], DType::Quantised(format));
    // Wherever the format has an f16 scale, this gives it that exponent.
    let pairs = noise(3).flat_map(|it| ((it >> 16) as u16 & 0x83ff | exponent).to_le_bytes());
    let mut blocks: Vec<u8> = pairs.take(dtype.bytes(7 * 512) as usize).collect();
    if format == BlockFormat::Mxfp4 {
        // It has a power of two of the same size instead.
        blocks
            .iter_mut()
            .step_by(format.block_bytes())
            .for_each(|it| *it = 112 + (exponent >> 10) as u8);
    }
    let blocks = Arc::new(blocks);
    let weights = Data { shape: shape.into(), values: dequantised(format, &blocks) };
    // Each run of 32 is exact in signed bytes too.
    let mut x = Data::random(&[rows, 512], 1);
    x.values.iter_mut().for_each(|it| *it = it.max(-127.0 / 128.0));
    x.values.chunks_mut(32).for_each(|run| run[5] = 127.0 / 128.0);
    let result = x.on(on)?.linear(&Tensor::from_source(blocks, 0, shape, dtype, on)?, None)?;
    Sample::of(result, row_products(&x, &weights))
}

/// That of half the sum of squares of a layer's outputs, for its weights.
fn gradient(on: &Device) -> Result<Sample> {
    let (x, weights) = (Data::random(&[2, 12], 1), Data::random(&[3, 12], 2));
    let leaf = weights.on(on)?.with_grad()?;
    let loss = x.on(on)?.linear(&leaf, None)?.tanh()?.square()?.sum((), false)?.mul(0.5)?;
    let slope = |weight: &[f64], column: usize| {
        let outputs = x.rows().map(|row| (dot(row, weight).tanh(), row[column]));
        outputs.map(|(y, x)| y * (1.0 - y * y) * x).sum()
    };
    let wanted = weights.rows().flat_map(|row| (0..12).map(move |column| slope(row, column)));
    Sample::of(grad(&loss, &[&leaf])?.remove(0), wanted)
}
