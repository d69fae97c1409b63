//! ONNX's linear quantisation. The arithmetic is done in 32 bits, but for products with a weight on some processors.

use super::{
    Call, Op,
    Rule::{One, Same, Several},
    call::along,
    op,
    windows::{correlate, window},
};
use crate::{
    DType, Result, Tensor,
    onnx::{
        ElementType,
        value::{Value, position},
    },
};

/// So many products of two bytes add up exactly in f32.
const EXACT_DEPTH: usize = 256;

pub(super) const OPS: &[Op] = &[
    // `saturate` is about 8-bit floats, which are refused.
    op(
        "QuantizeLinear",
        10,
        "TSs",
        "axis:i block_size:i output_dtype:e precision:i=0|1 saturate:i",
        One(quantize),
    ),
    op("DequantizeLinear", 10, "TSs", "axis:i block_size:i output_dtype:e", One(dequantize)),
    op("DynamicQuantizeLinear", 11, "T", "", Several(quantize_to_fit)),
    op(
        "MatMulInteger",
        10,
        "TTss",
        "",
        One(|call| Value::of(ElementType::I32, &product(call, [0, 2], [1, 3])?)),
    ),
    op("QLinearMatMul", 10, "TSSTSSSS", "", One(scaled_product)),
    op(
        "ConvInteger",
        10,
        "TTss",
        window!("kernel_shape:I group:i"),
        One(|call| Value::of(ElementType::I32, &convolution(call, [0, 2], [1, 3])?)),
    ),
    op("QLinearConv", 10, "TSSTSSSSt", window!("kernel_shape:I group:i"), One(scaled_convolution)),
    // The last setting before the bias, `g_idx`, is refused at a run. The product is in f32, whatever accuracy is asked for.
    op(
        "com.microsoft.MatMulNBits",
        1,
        "TTSsst",
        "!K:i !N:i !block_size:i accuracy_level:i bits:i=2|4|8 weight_prepacked:i=0",
        Same(block_product),
    ),
];

fn floats(call: &Call<'_>, at: usize) -> Result<Tensor> {
    call.optional(at)?
        .map_or_else(|| Tensor::zeros((), DType::F32, call.device), |it| it.to_dtype(DType::F32))
}

/// A scale or a zero point: one for all, one for each position along an axis, or one for each block.
fn spread(call: &Call<'_>, at: usize) -> Result<Tensor> {
    let given = floats(call, at)?;
    if given.numel() == 1 {
        return given.reshape(());
    }
    let axis = position("axis", call.int("axis", 1), call.rank())?;
    match usize::try_from(call.int("block_size", 0)).unwrap_or(usize::MAX) {
        0 => along(&given, axis, call.rank()),
        block => given.repeat_interleave(block, axis as isize)?.narrow(
            axis as isize,
            0,
            call.value(0).shape()[axis],
        ),
    }
}

fn rounded(element: ElementType, x: Tensor, zero: Tensor) -> Result<Value> {
    ensure!(!element.is_float() && element.size() <= 2, "it cannot quantise to {element}");
    let [low, high] = element.range();
    Value::exactly(element, &x.round()?.add(zero)?.clamp(low, high)?)
}

fn quantize(call: &Call<'_>) -> Result<Value> {
    let element = call.given(2).map(|it| it.element).or(call.element("output_dtype"));
    rounded(
        element.unwrap_or(ElementType::U8),
        floats(call, 0)?.div(spread(call, 1)?)?,
        spread(call, 2)?,
    )
}

fn dequantize(call: &Call<'_>) -> Result<Value> {
    let element = call.element("output_dtype").unwrap_or(call.value(1).element);
    Value::of(element, &floats(call, 0)?.sub(spread(call, 2)?)?.mul(spread(call, 1)?)?)
}

fn quantize_to_fit(call: &Call<'_>) -> Result<Vec<Value>> {
    let x = floats(call, 0)?;
    let low = x.amin((), false)?.minimum(0)?;
    let width = x.amax((), false)?.maximum(0)?.sub(&low)?;
    let scale = width.eq(0)?.where_cond(1, &width)?.div(255)?;
    let zero = low.neg()?.div(&scale)?.clamp(0, 255)?.round()?;
    let bytes = rounded(ElementType::U8, x.div(&scale)?, zero.clone())?;
    Ok(vec![bytes, Value::of(ElementType::F32, &scale)?, Value::exactly(ElementType::U8, &zero)?])
}

/// A vector has one for each row of a left operand.
fn by_row(numbers: Tensor) -> Result<Tensor> {
    if numbers.ndim() == 1 && numbers.numel() > 1 { numbers.unsqueeze(1) } else { Ok(numbers) }
}

fn check_bytes(call: &Call<'_>, factors: [usize; 2]) -> Result<()> {
    ensure!(factors.iter().all(|&it| call.value(it).element.size() == 1), "it takes bytes");
    Ok(())
}

/// Each pair is the places of a matrix and of its zero point among the inputs.
fn product(call: &Call<'_>, left: [usize; 2], right: [usize; 2]) -> Result<Tensor> {
    check_bytes(call, [left[0], right[0]])?;
    #[cfg(target_arch = "x86_64")]
    if let Some(sums) = product_of_bytes(call, left, right)? {
        return Ok(sums);
    }
    let left = floats(call, left[0])?.sub(by_row(floats(call, left[1])?)?)?;
    let right = floats(call, right[0])?.sub(floats(call, right[1])?)?;
    let lefts = left.split(EXACT_DEPTH, -1)?;
    let rights = right.split(EXACT_DEPTH, right.ndim().saturating_sub(2) as isize)?;
    ensure!(lefts.len() == rights.len(), "{left:?} and {right:?} differ in depth");
    let zero = Tensor::zeros((), DType::I32, call.device)?;
    lefts
        .iter()
        .zip(&rights)
        .try_fold(zero, |sum, (a, b)| sum.add(a.matmul(b)?.to_dtype(DType::I32)?))
}

/// The same, if the processor and the operands suit.
#[cfg(target_arch = "x86_64")]
fn product_of_bytes(
    call: &Call<'_>,
    left: [usize; 2],
    right: [usize; 2],
) -> Result<Option<Tensor>> {
    use super::byte_products::{packed, product, run_on};

    let count = |at| call.given(at).map_or(1, Value::numel);
    let ([batch @ .., depth], &[rows, columns]) =
        (call.value(left[0]).shape(), call.value(right[0]).shape())
    else {
        return Ok(None);
    };
    let fits = *depth == rows && count(left[1]) == 1 && [1, columns].contains(&count(right[1]));
    let has_elements = count(left[0]) > 0 && columns > 0;
    if !(fits && has_elements && run_on(call.device) && right.iter().all(|&at| call.is_fixed(at))) {
        return Ok(None);
    }
    // The instruction takes unsigned bytes on the left and signed ones on the right. The zero points move along.
    let shifted = |places: [usize; 2], wanted: ElementType| {
        let shift = wanted.range()[0] - call.value(places[0]).element.range()[0];
        places.map(|at| {
            let given = call
                .optional(at)?
                .map_or_else(|| Tensor::zeros((), DType::I32, call.device), Ok)?;
            if shift == 0 { Ok(given) } else { given.add(shift) }
        })
    };
    let weight = call.prepared(|| {
        let [weight, zero] = shifted(right, ElementType::I8);
        packed(&weight?, &zero?)
    })?;
    let [x, zero] = shifted(left, ElementType::U8);
    product(&x?.reshape((-1, rows))?, &zero?.reshape(())?, &weight, columns)?
        .reshape([batch, &[columns]].concat())
        .map(Some)
}

fn scaled_product(call: &Call<'_>) -> Result<Value> {
    let scale = by_row(floats(call, 1)?)?.mul(floats(call, 4)?)?.div(floats(call, 6)?)?;
    rounded(call.value(7).element, product(call, [0, 2], [3, 5])?.mul(scale)?, floats(call, 7)?)
}

/// Each pair is the places of a tensor and of its zero point among the inputs.
fn convolution(call: &Call<'_>, input: [usize; 2], kernel: [usize; 2]) -> Result<Tensor> {
    check_bytes(call, [input[0], kernel[0]])?;
    let (weight, zero, zeros) =
        (floats(call, kernel[0])?, floats(call, input[1])?, floats(call, kernel[1])?);
    let fits = zero.numel() == 1 && [1, weight.size(0)?].contains(&zeros.numel());
    ensure!(fits, "its input has one zero point, and its weight one or one for each channel");
    let x = floats(call, input[0])?.sub(zero.reshape(())?)?;
    let mut weight = weight.sub(along(&zeros, 0, weight.ndim())?)?;
    // A deep sum is exact in f32 only for small weights, so they go digit by digit.
    let depth = weight.numel() / weight.size(0)?.max(1);
    let base = 256 * EXACT_DEPTH / depth.max(1) + 1;
    ensure!(base > 1, "it sums {depth} products, and at most {} are exact", 256 * EXACT_DEPTH);
    let (mut sum, mut worth) = (Tensor::zeros((), DType::I32, call.device)?, 1);
    while worth < 256 {
        let digits = weight.fmod(base as f64)?;
        sum = sum.add(correlate(call, &x, &digits)?.to_dtype(DType::I32)?.mul(worth as i64)?)?;
        weight = weight.sub(digits)?.div(base as f64)?.round()?;
        worth *= base;
    }
    Ok(sum)
}

fn scaled_convolution(call: &Call<'_>) -> Result<Value> {
    let by_channel = |it: &Tensor| along(it, 1, call.rank());
    let sums = call
        .optional(8)?
        .iter()
        .try_fold(convolution(call, [0, 2], [3, 5])?, |sum, bias| sum.add(by_channel(bias)?))?;
    let scale = by_channel(&floats(call, 1)?.mul(floats(call, 4)?)?.div(floats(call, 6)?)?)?;
    rounded(call.value(7).element, sums.mul(scale)?, floats(call, 7)?)
}

/// [rows, codes] of the codes that an input's bytes hold, the first in the lowest bits.
fn unpacked(call: &Call<'_>, at: usize, rows: i64) -> Result<Tensor> {
    ensure!(call.value(at).element == ElementType::U8, "input {at} must be bytes");
    let bits = call.int("bits", 4) as i32;
    let shifts = Tensor::arange(8 / bits as usize, call.device)?.mul(bits)?;
    let bytes = call.stored(at)?.reshape((rows, -1, 1))?.to_dtype(DType::I32)?;
    bytes
        .bitwise_right_shift(shifts)?
        .bitwise_and((1 << bits) - 1)?
        .flatten(1, 2)?
        .to_dtype(DType::F32)
}

/// Each block of a row of the weight has its own scale and zero point.
fn block_product(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    ensure!(call.given(4).is_none(), "its g_idx is not supported");
    let [depth, rows, block] = ["K", "N", "block_size"].map(|it| call.int(it, 0));
    ensure!(depth > 0 && rows > 0 && block > 0, "its K, N and block_size must be positive");
    let codes = unpacked(call, 1, rows)?.unflatten(1, (-1, block))?;
    let blocks = codes.shape()[1];
    ensure!(
        blocks as i64 == (depth - 1) / block + 1,
        "its rows have {blocks} blocks, and its K is {depth}"
    );
    let by_block = |it: Tensor| it.reshape((rows, blocks, 1));
    let centred = match call.given(3) {
        None => codes.sub(1 << (call.int("bits", 4) - 1))?,
        Some(given) if given.element.is_float() => codes.sub(by_block(call.tensor(3)?)?)?,
        Some(_) => codes.sub(by_block(unpacked(call, 3, rows)?.narrow(1, 0, blocks)?)?)?,
    };
    let weight =
        centred.mul(by_block(call.tensor(2)?)?)?.flatten(1, 2)?.narrow(1, 0, depth as usize)?;
    x.linear(&weight, call.optional(5)?.as_ref())
}
