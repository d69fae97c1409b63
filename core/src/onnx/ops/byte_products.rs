//! Exact products with a weight of bytes, on processors that multiply those four at a time (AVX-512 VNNI).

use std::{arch::x86_64::*, sync::LazyLock};

use crate::{CustomItem, CustomOp, DType, Device, DeviceKind, PadMode, Result, Tensor};

/// An item of the op is so many columns of up to so many rows.
const COLUMNS: usize = 64;
const MAX_ROWS: usize = 64;
/// The sums of so many rows stay in registers.
const HELD: usize = 4;

pub(super) fn run_on(device: &Device) -> bool {
    device.info().kind == DeviceKind::Cpu && is_x86_feature_detected!("avx512vnni")
}

fn padded(x: Tensor, dim: usize, multiple: usize) -> Result<Tensor> {
    let extra = (x.shape()[dim].next_multiple_of(multiple) - x.shape()[dim]) as i64;
    match extra {
        0 => Ok(x),
        _ => x.pad([[0, 0, 0, extra], [0, extra, 0, 0]][dim], PadMode::Constant(0.0)),
    }
}

/// From signed bytes [depth, columns] and their zero points to blocks of columns. A block has a line of words for
/// every four steps of depth, one of zero points, and one of the sums of the centred weights.
pub(super) fn packed(weight: &Tensor, zero: &Tensor) -> Result<Tensor> {
    let zeros = zero.reshape((1, -1))?.expand([1, weight.size(1)?])?;
    let sums = weight.sub(&zeros)?.sum(0, true)?.to_dtype(DType::I32)?;
    let bytes = padded(weight.bitwise_and(0xff)?, 0, 4)?.unflatten(0, (-1, 4))?;
    let words = (1..4).try_fold(bytes.select(1, 0)?, |words, at| {
        words.bitwise_or(bytes.select(1, at)?.bitwise_left_shift(8 * at as i32)?)
    })?;
    let lines = padded(Tensor::cat(&[words, zeros, sums], 0)?, 1, COLUMNS)?;
    lines.unflatten(1, (-1, COLUMNS))?.transpose(0, 1)?.contiguous()
}

/// Unsigned bytes [rows, depth], less their one zero point, times a centred weight with so many columns. All are `i32`.
pub(super) fn product(
    x: &Tensor,
    zero: &Tensor,
    packed: &Tensor,
    columns: usize,
) -> Result<Tensor> {
    static OP: LazyLock<CustomOp> = LazyLock::new(|| {
        let op = CustomOp::new("MatMulInteger", "").dtype(DType::I32).input("x", DType::I32, 2);
        let op = op.input("zero", DType::I32, 0).input("weight", DType::I32, 2);
        op.shape(|items| Ok(vec![items[0][0], COLUMNS])).cpu(|item, sums| {
            // SAFETY: `run_on` has found the instructions.
            unsafe { multiply(item, sums) }
        })
    });
    let rows = x.size(0)?;
    let height = rows.div_ceil(rows.div_ceil(MAX_ROWS)).next_multiple_of(HELD);
    let blocks = padded(x.clone(), 0, height)?.unflatten(0, (-1, 1, height))?;
    let sums = OP.apply(&[&blocks, zero, packed])?.transpose(1, 2)?.flatten(2, 3)?.flatten(0, 1)?;
    sums.narrow(0, 0, rows)?.narrow(1, 0, columns)
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply(item: &CustomItem<'_>, results: &mut [i32]) -> Result<()> {
    let (x, zero, depth) = (item.input::<i32>(0)?, item.input::<i32>(1)?[0], item.shape(0)[1]);
    let [words @ .., zeros, totals] = item.input::<i32>(2)?.as_chunks::<COLUMNS>().0 else {
        unreachable!("it was packed")
    };
    let vectors = |line: &[i32; COLUMNS]| bytemuck::cast::<_, [__m512i; 4]>(*line);
    let mut bytes: [_; HELD] = std::array::from_fn(|_| vec![0i32; words.len()]);
    for (rows, results) in x.chunks(HELD * depth).zip(results.as_chunks_mut().0.chunks_mut(HELD)) {
        let mut sums = [[_mm512_setzero_si512(); 4]; HELD];
        for ((row, bytes), sums) in rows.chunks(depth).zip(&mut bytes).zip(&mut sums) {
            let narrow: &mut [u8] = bytemuck::cast_slice_mut(bytes);
            narrow.iter_mut().zip(row).for_each(|(byte, &value)| *byte = value as u8);
            // What the two zero points take away.
            let total = row.iter().fold(0i32, |sum, &it| sum.wrapping_add(it));
            let start = |at: usize| {
                zeros[at]
                    .wrapping_mul(total)
                    .wrapping_add(zero.wrapping_mul(totals[at]))
                    .wrapping_neg()
            };
            *sums = vectors(&std::array::from_fn(start));
        }
        let bytes = bytes.each_ref().map(|it| &it[..words.len()]);
        for (step, line) in words.iter().enumerate() {
            for (sums, bytes) in sums.iter_mut().zip(bytes) {
                for (sum, weights) in sums.iter_mut().zip(vectors(line)) {
                    *sum = _mm512_dpbusd_epi32(*sum, _mm512_set1_epi32(bytes[step]), weights);
                }
            }
        }
        results.copy_from_slice(&bytemuck::cast::<_, [[i32; COLUMNS]; HELD]>(sums));
    }
    Ok(())
}
