//! Ops that work along axes.

use super::{
    Call, Op,
    Rule::{One, Same, Several},
    call::{along, axes},
    op,
};
use crate::{
    ClassOptions, Reduction, Result, Tensor,
    onnx::{
        ElementType,
        value::{Value, position},
    },
};

const REDUCING: &str = "axes:I keepdims:i noop_with_empty_axes:i";
const FINDING: &str = "axis:i keepdims:i select_last_index:i";
const RUNNING: &str = "exclusive:i reverse:i";
const LOSS: &str = "ignore_index:i reduction:s=none|sum|mean";

pub(super) const OPS: &[Op] = &[
    op("ReduceL1", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceL2", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceLogSum", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceLogSumExp", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceMax", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceMean", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceMin", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceProd", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceSum", 1, "Th", REDUCING, Same(reduce)),
    op("ReduceSumSquare", 1, "Th", REDUCING, Same(reduce)),
    op("ArgMax", 1, "T", FINDING, One(find)),
    op("ArgMin", 1, "T", FINDING, One(find)),
    op("CumProd", 26, "TH", RUNNING, Same(running)),
    op("CumSum", 11, "TH", RUNNING, Same(running)),
    // A sorted result is also what `sorted=0` allows.
    op("TopK", 10, "TH", "axis:i largest:i sorted:i", Several(top)),
    op("Softmax", 1, "T", "axis:i", Same(|call, x| by_rows(call, &x, Tensor::softmax))),
    op("LogSoftmax", 1, "T", "axis:i", Same(|call, x| by_rows(call, &x, Tensor::log_softmax))),
    op("Hardmax", 1, "T", "axis:i", Same(|call, x| by_rows(call, &x, hardmax))),
    op("NegativeLogLikelihoodLoss", 12, "TTs", LOSS, Same(|call, x| class_loss(call, &x))),
    op("SoftmaxCrossEntropyLoss", 12, "TTs", LOSS, Several(cross_entropy)),
];

fn reduce(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let named = axes(&call.list_or(1, "axes").unwrap_or_default(), x.ndim())?;
    let keeps = call.int("keepdims", 1) != 0;
    // Over no axis, the rest of the op still applies to each element.
    let (x, named, keeps) = match named.is_empty() {
        false => (x, named, keeps),
        true if call.flag("noop_with_empty_axes") || x.ndim() == 0 => {
            (x.unsqueeze(0)?, vec![0], false)
        }
        true => (x.clone(), (0..x.ndim()).collect(), keeps),
    };
    let (count, element) =
        (named.iter().map(|&it| x.shape()[it]).product::<usize>(), call.value(0).element);
    let (sum, floats) = (|it: Tensor| it.sum(&named, keeps), call.floats(0)?.reshape(x.shape())?);
    let of_nothing = |end: usize| match element.is_float() {
        true => sum(x.clone())?.full_like([f64::NEG_INFINITY, f64::INFINITY][end]),
        false => sum(x.clone())?.full_like(element.range()[end]),
    };
    match &call.op.name["Reduce".len()..] {
        "L1" => sum(x.abs()?),
        "L2" => sum(floats.square()?)?.sqrt(),
        "LogSum" => sum(floats)?.log(),
        "Max" | "LogSumExp" if count == 0 => of_nothing(0),
        "Min" if count == 0 => of_nothing(1),
        "LogSumExp" => floats.logsumexp(&named, keeps),
        "Max" => x.amax(&named, keeps),
        "Min" => x.amin(&named, keeps),
        "Mean" if element.is_float() => x.mean(&named, keeps),
        "Mean" => sum(x.clone())?.div_trunc(count as i64),
        "Prod" => x.prod(&named, keeps),
        "Sum" => sum(x.clone()),
        _ => sum(x.square()?),
    }
}

fn find(call: &Call<'_>) -> Result<Value> {
    let (x, axis, keeps) = (call.tensor(0)?, call.axis(0)?, call.int("keepdims", 1) != 0);
    let first = if call.op.name == "ArgMax" { Tensor::argmax } else { Tensor::argmin };
    let found = match call.flag("select_last_index") {
        true => first(&x.flip(axis)?, axis as isize, keeps)?.rsub(x.shape()[axis] as i64 - 1)?,
        false => first(&x, axis as isize, keeps)?,
    };
    Value::of(ElementType::I64, &found)
}

fn running(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let axis = position("axis", call.number(1)?.unwrap_or_default() as i64, x.ndim())?;
    let (dim, is_sum) = (axis as isize, call.op.name == "CumSum");
    let turned = |it: Tensor| if call.flag("reverse") { it.flip(axis) } else { Ok(it) };
    let mut x = turned(x)?;
    if let Some(rest) = x.shape()[axis].checked_sub(1).filter(|_| call.flag("exclusive")) {
        x = Tensor::cat(
            &[x.narrow(dim, 0, 1)?.full_like(i32::from(!is_sum))?, x.narrow(dim, 0, rest)?],
            dim,
        )?;
    }
    turned(if is_sum { x.cumsum(dim) } else { x.cumprod(dim) }?)
}

fn top(call: &Call<'_>) -> Result<Vec<Value>> {
    let count = call.number(1)?.filter(|&it| it >= 0.0).ok_or_else(|| refusal!("k is negative"))?;
    let (values, places) = call.tensor(0)?.topk(
        count as usize,
        call.axis(-1)? as isize,
        call.int("largest", 1) != 0,
    )?;
    Ok(vec![call.like_first(&values)?, Value::of(ElementType::I64, &places)?])
}

/// Before opset 13, a row was everything from the axis on.
fn by_rows(
    call: &Call<'_>,
    x: &Tensor,
    rule: fn(&Tensor, isize) -> Result<Tensor>,
) -> Result<Tensor> {
    if call.context.opset >= 13 {
        return rule(x, call.axis(-1)? as isize);
    }
    let axis = call.axis(1)? as isize;
    rule(&x.flatten(axis, -1)?, axis)?.reshape(x.shape())
}

fn hardmax(x: &Tensor, dim: isize) -> Result<Tensor> {
    along(&Tensor::arange(x.size(dim)?, x.device())?, dim as usize, x.ndim())?
        .eq(x.argmax(dim, true)?)
}

fn class_loss(call: &Call<'_>, logs: &Tensor) -> Result<Tensor> {
    let reduction = match call.text("reduction", "mean") {
        "none" => Reduction::None,
        "sum" => Reduction::Sum,
        _ => Reduction::Mean,
    };
    let ignored = call.int("ignore_index", i64::MIN).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let options = ClassOptions::default().reduction(reduction).ignore_index(ignored);
    logs.nll_loss(&call.tensor(1)?, &call.optional(2)?.iter().fold(options, ClassOptions::weight))
}

fn cross_entropy(call: &Call<'_>) -> Result<Vec<Value>> {
    let logs = call.tensor(0)?.log_softmax(1)?;
    Ok(vec![call.like_first(&class_loss(call, &logs)?)?, call.like_first(&logs)?])
}
