//! Ops that make values out of shapes and numbers, random ones too.

use std::sync::atomic::Ordering;

use super::{
    Call, Op,
    Rule::{One, Several},
    op,
};
use crate::{
    DType, Result, RngState, Scalar, Tensor,
    onnx::{
        ElementType,
        known::{Known, is_small},
        value::{Value, shape_of},
    },
};

pub(super) const OPS: &[Op] = &[
    op("ConstantOfShape", 9, "Ht", "value:t", One(filled)),
    op("Range", 11, "HHH", "stash_type:i=1|11", One(range)),
    op("EyeLike", 9, "T", "dtype:e k:i", One(eye)),
    op("RandomUniform", 1, "", "!shape:I dtype:e low:f high:f seed:f", One(random)),
    op("RandomUniformLike", 1, "T", "dtype:e low:f high:f seed:f", One(random)),
    op("RandomNormal", 1, "", "!shape:I dtype:e mean:f scale:f seed:f", One(random)),
    op("RandomNormalLike", 1, "T", "dtype:e mean:f scale:f seed:f", One(random)),
    op("Bernoulli", 15, "T", "dtype:e seed:f", One(bernoulli)),
    op("Dropout", 7, "Thh", "ratio:f seed:i", Several(dropout)),
];

fn filled(call: &Call<'_>) -> Result<Value> {
    let zero = Value::known(ElementType::F32, Known::new(&[], [0.0.into()]));
    call.given(1).unwrap_or(&zero).reshape(&[])?.expand(&shape_of(&call.list(0))?, call.device)
}

fn range(call: &Call<'_>) -> Result<Value> {
    let element = call.value(0).element;
    let [start, end, step] =
        [0, 1, 2].map(|at| Result::<_>::Ok(call.number(at)?.unwrap_or_default()));
    let (start, end, step) = (start?, end?, step?);
    let count = ((end - start) / step).ceil();
    ensure!(count.is_finite(), "its steps do not lead to its limit");
    // Up to there a float holds every integer.
    ensure!(
        element.is_float() || start.abs().max(end.abs()) < 2f64.powi(53),
        "its ends exceed 2^53"
    );
    let shape = shape_of(&[count.max(0.0) as i64])?;
    if is_small(&shape) {
        let numbers = (0..shape[0]).map(|at| element.number((start + at as f64 * step).into()));
        let numbers =
            numbers.collect::<Option<Vec<_>>>().ok_or_else(|| refusal!("it leaves {element}"))?;
        return Ok(Value::known(element, Known::new(&shape, numbers)));
    }
    if element == ElementType::F64 {
        let steps = Tensor::arange(shape[0], call.device)?.to_dtype(DType::F64)?;
        return Value::of(element, &steps.mul(step)?.add(start)?);
    }
    let [start, end, step] = [start, end, step]
        .map(|it| if element.is_float() { it.into() } else { Scalar::Int(it as i64) });
    Value::of(element, &Tensor::arange_by(start, end, step, call.device)?)
}

/// That of the result.
fn element(call: &Call<'_>) -> ElementType {
    call.element("dtype").or(call.given(0).map(|it| it.element)).unwrap_or(ElementType::F32)
}

fn eye(call: &Call<'_>) -> Result<Value> {
    ensure!(call.rank() == 2, "it takes a matrix");
    let offset = call.int("k", 0).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let ones = Tensor::ones(call.value(0).shape(), DType::Bool, call.device)?;
    Value::of(element(call), &ones.tril(offset)?.triu(offset)?)
}

/// A node with a seed has a stream of its own, and leaves the device's as it was.
fn seeded(call: &Call<'_>, draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let seed = call
        .given_float("seed")
        .map(f64::to_bits)
        .or(call.given_int("seed").map(i64::cast_unsigned));
    let Some(seed) = seed else { return draw() };
    let draws = call.context.draws.fetch_add(1, Ordering::Relaxed);
    call.device.with_rng_state(RngState { seed, draws }, draw)
}

fn random(call: &Call<'_>) -> Result<Value> {
    let shape = call.ints("shape").map_or_else(|| Ok(call.value(0).shape().into()), shape_of)?;
    let (low, high) = (call.float("low", 0.0), call.float("high", 1.0));
    let drawn = seeded(call, || match call.op.name.contains("Normal") {
        true => Tensor::randn(&shape, call.device)?
            .mul(call.float("scale", 1.0))?
            .add(call.float("mean", 0.0)),
        false => Tensor::rand(&shape, call.device)?.mul(high - low)?.add(low),
    });
    Value::of(element(call), &drawn?)
}

fn bernoulli(call: &Call<'_>) -> Result<Value> {
    Value::of(element(call), &seeded(call, || call.tensor(0)?.bernoulli())?)
}

fn dropout(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, ratio) = (call.value(0), call.number(1)?.unwrap_or(call.float("ratio", 0.5)));
    if call.number(2)?.unwrap_or(0.0) == 0.0 || ratio == 0.0 {
        let all = Tensor::ones(x.shape(), DType::Bool, call.device)?;
        return Ok(vec![x.clone(), Value::of(ElementType::Bool, &all)?]);
    }
    ensure!((0.0..1.0).contains(&ratio), "its ratio must be at least 0, and below 1");
    let is_kept = seeded(call, || Tensor::rand(x.shape(), call.device)?.ge(ratio))?;
    let kept = is_kept.where_cond(call.tensor(0)?.div(1.0 - ratio)?, 0)?;
    Ok(vec![call.like_first(&kept)?, Value::of(ElementType::Bool, &is_kept)?])
}
