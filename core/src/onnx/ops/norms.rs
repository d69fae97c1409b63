//! Normalisation.

use super::{
    Call, Op,
    Rule::{One, Same, Several},
    call::{axes, plus},
    op,
};
use crate::{
    PadMode, Result, RunningStats, Tensor,
    onnx::{ElementType, value::Value},
};

pub(super) const OPS: &[Op] = &[
    op(
        "BatchNormalization",
        7,
        "TTTSS",
        "epsilon:f momentum:f spatial:i=1 training_mode:i",
        Several(batch),
    ),
    op("GroupNormalization", 18, "TTT", "!num_groups:i epsilon:f stash_type:i=1", Same(group)),
    op("InstanceNormalization", 6, "TTT", "epsilon:f", Same(group)),
    op("LayerNormalization", 1, "TTt", "axis:i epsilon:f stash_type:i=1", Several(layer)),
    op("RMSNormalization", 23, "TT", "axis:i epsilon:f stash_type:i=1", One(root_mean_square)),
    op(
        "SimplifiedLayerNormalization",
        1,
        "TT",
        "axis:i epsilon:f stash_type:i=1",
        Several(simplified),
    ),
    op(
        "com.microsoft.SkipLayerNormalization",
        1,
        "TTTtt",
        "epsilon:f",
        Several(|call| with_skip(call, true)),
    ),
    op(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        1,
        "TTTt",
        "epsilon:f",
        Several(|call| with_skip(call, false)),
    ),
    op("LpNormalization", 1, "T", "axis:i p:i=1|2", Same(unit)),
    op("MeanVarianceNormalization", 9, "T", "axes:I", Same(standard)),
    op("LRN", 1, "T", "!size:i alpha:f beta:f bias:f", Same(local)),
];

fn epsilon(call: &Call<'_>) -> f32 {
    call.float("epsilon", 1e-5) as f32
}

fn batch(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, weight, bias) = (call.tensor(0)?, call.optional(1)?, call.optional(2)?);
    let kept = RunningStats { mean: call.tensor(3)?, var: call.tensor(4)? };
    if !call.flag("training_mode") {
        return Ok(vec![call.like_first(&x.batch_norm(
            &kept,
            weight.as_ref(),
            bias.as_ref(),
            epsilon(call),
        )?)?]);
    }
    let (result, seen) = x.batch_norm_train(weight.as_ref(), bias.as_ref(), epsilon(call))?;
    // Unlike PyTorch, it keeps the biased variance.
    let (count, momentum) =
        ((x.numel() / kept.mean.numel().max(1)) as f64, call.float("momentum", 0.9));
    let running = |at: usize, old: &Tensor, new: Tensor| {
        Value::of(call.value(at).element, &new.lerp(old, momentum)?)
    };
    let variance = running(4, &kept.var, seen.var.mul((count - 1.0) / count)?)?;
    Ok(vec![call.like_first(&result)?, running(3, &kept.mean, seen.mean)?, variance])
}

fn group(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let channels = x.size(1)?;
    let groups = usize::try_from(call.int("num_groups", channels as i64)).unwrap_or(0);
    // Before opset 21, there was a scale and a bias for each group.
    let for_channels = |at| match call.tensor(at)? {
        it if it.numel() == groups && groups > 0 && groups != channels => {
            it.repeat_interleave(channels / groups, 0)
        }
        it => Ok(it),
    };
    x.group_norm(groups, Some(&for_channels(1)?), Some(&for_channels(2)?), epsilon(call))
}

fn layer(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis) = (call.tensor(0)?, call.axis(-1)?);
    let scaled =
        x.layer_norm(&x.shape()[axis..], None, None, epsilon(call))?.mul(call.tensor(1)?)?;
    let result = plus(scaled, call.optional(2)?)?;
    let mut outputs = vec![call.like_first(&result)?];
    if call.wants(1) {
        let last: Vec<_> = (axis..x.ndim()).collect();
        for it in [x.mean(&last, true)?, x.var(&last, 0.0, true)?.add(epsilon(call))?.rsqrt()?] {
            outputs.push(Value::of(ElementType::F32, &it)?);
        }
    }
    Ok(outputs)
}

fn root_mean_square(call: &Call<'_>) -> Result<Value> {
    let x = call.tensor(0)?;
    let scaled =
        x.rms_norm(&x.shape()[call.axis(-1)?..], None, epsilon(call))?.mul(call.tensor(1)?)?;
    Value::of(call.value(1).element, &scaled)
}

fn simplified(call: &Call<'_>) -> Result<Vec<Value>> {
    let mut outputs = vec![root_mean_square(call)?];
    if call.wants(1) {
        let last: Vec<_> = (call.axis(-1)?..call.rank()).collect();
        let squares = call.tensor(0)?.square()?.mean(&last, true)?;
        outputs.push(Value::of(ElementType::F32, &squares.add(epsilon(call))?.rsqrt()?)?);
    }
    Ok(outputs)
}

/// The norm of a residual sum, its statistics, and that sum.
fn with_skip(call: &Call<'_>, is_centred: bool) -> Result<Vec<Value>> {
    let bias = call.optional(if is_centred { 4 } else { 3 })?;
    let sum = plus(call.tensor(0)?.add(call.tensor(1)?)?, bias)?;
    ensure!(sum.shape() == call.value(0).shape(), "its skip or bias is larger than its input");
    let (width, gain, epsilon) =
        ([sum.size(-1)?], call.optional(2)?, call.float("epsilon", 1e-12) as f32);
    let (norm, mean) = match is_centred {
        true => (
            sum.layer_norm(&width[..], gain.as_ref(), call.optional(3)?.as_ref(), epsilon)?,
            sum.mean(-1, true)?,
        ),
        false => {
            (sum.rms_norm(&width[..], gain.as_ref(), epsilon)?, sum.mean(-1, true)?.zeros_like())
        }
    };
    let factor = sum.sub(&mean)?.square()?.mean(-1, true)?.add(epsilon)?.rsqrt()?;
    let [mean, factor] = [mean, factor].map(|it| Value::of(ElementType::F32, &it));
    Ok(vec![call.like_first(&norm)?, mean?, factor?, call.like_first(&sum)?])
}

fn unit(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let length = x.vector_norm(call.int("p", 2) as f64, call.axis(-1)?, true)?;
    x.div(length.eq(0)?.where_cond(1, &length)?)
}

fn standard(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let named = axes(call.ints("axes").unwrap_or(&[0, 2, 3]), x.ndim())?;
    x.sub(x.mean(&named, true)?)?.div(x.std(&named, 0.0, true)?.add(1e-9)?)
}

fn local(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let size = call.int("size", 0);
    ensure!(size > 0, "its size must be positive");
    let squares =
        x.square()?.transpose(1, -1)?.pad([(size - 1) / 2, size / 2], PadMode::Constant(0.0))?;
    let sums = squares.unfold(-1, size as usize, 1)?.sum(-1, false)?.transpose(1, -1)?;
    let base = sums.mul(call.float("alpha", 1e-4) / size as f64)?.add(call.float("bias", 1.0))?;
    x.div(base.pow(call.float("beta", 0.75))?)
}
