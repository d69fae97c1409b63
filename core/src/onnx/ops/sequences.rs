//! Lists of tensors. The host keeps the list, and the tensors stay where they are.

use super::{Call, Op, Rule::One, op};
use crate::{
    Result,
    formats::MAX_TENSORS,
    onnx::{
        ElementType,
        value::{Value, position},
    },
};

pub(super) const OPS: &[Op] = &[
    op(
        "SequenceEmpty",
        11,
        "",
        "dtype:e",
        One(|call| Value::sequence(call.element("dtype").unwrap_or(ElementType::F32), Vec::new())),
    ),
    op(
        "SequenceConstruct",
        11,
        "T*",
        "",
        One(|call| listed(call, call.values().cloned().collect())),
    ),
    op(
        "SequenceLength",
        11,
        "Q",
        "",
        One(|call| Ok(Value::int64(&[], [items(call).len() as i64]))),
    ),
    op("SequenceAt", 11, "QH", "", One(|call| Ok(items(call)[place(call, 1)?].clone()))),
    op("SequenceInsert", 11, "QTh", "", One(insert)),
    op("SequenceErase", 11, "Qh", "", One(erase)),
    op("SplitToSequence", 11, "Th", "axis:i keepdims:i", One(split)),
    op("ConcatFromSequence", 11, "Q", "!axis:i new_axis:i", One(concat)),
];

fn items<'a>(call: &Call<'a>) -> &'a [Value] {
    call.value(0).items()
}

fn listed(call: &Call<'_>, items: Vec<Value>) -> Result<Value> {
    Value::sequence(call.value(0).element, items)
}

/// The item that an input names, or else the last.
fn place(call: &Call<'_>, at: usize) -> Result<usize> {
    position("position", call.number(at)?.unwrap_or(-1.0) as i64, items(call).len())
}

fn insert(call: &Call<'_>) -> Result<Value> {
    let mut items = items(call).to_vec();
    let appends = call.number(2)?.is_none_or(|it| it == items.len() as f64);
    items.insert(if appends { items.len() } else { place(call, 2)? }, call.value(1).clone());
    // PyTorch leaves the type of an empty sequence at its default, whatever it then puts in.
    Value::sequence(call.value(1).element, items)
}

fn erase(call: &Call<'_>) -> Result<Value> {
    let mut items = items(call).to_vec();
    items.remove(place(call, 1)?);
    listed(call, items)
}

fn split(call: &Call<'_>) -> Result<Value> {
    let (x, axis) = (call.value(0), call.axis(0)?);
    let size = x.shape()[axis] as i64;
    let sizes = match call.given(1) {
        Some(given) if !given.shape().is_empty() => call.list(1),
        _ => {
            let each = call.number(1)?.unwrap_or(1.0) as i64;
            ensure!(
                each > 0 && size / each <= MAX_TENSORS as i64,
                "{size} cannot be split into parts of {each}"
            );
            (0..size).step_by(each as usize).map(|start| each.min(size - start)).collect()
        }
    };
    let fits = sizes.iter().all(|it| (0..=size).contains(it)) && sizes.iter().sum::<i64>() == size;
    ensure!(fits, "{size} cannot be split into {sizes:?}");
    let drops_axis = call.given(1).is_none() && call.int("keepdims", 1) == 0;
    let (mut start, mut parts) = (0, Vec::new());
    for len in sizes {
        let part = x.slice(axis, start, len as usize, 1)?;
        let rest = [&x.shape()[..axis], &x.shape()[axis + 1..]].concat();
        parts.push(if drops_axis { part.reshape(&rest)? } else { part });
        start += len;
    }
    listed(call, parts)
}

fn concat(call: &Call<'_>) -> Result<Value> {
    let (mut parts, axis) = (items(call).to_vec(), call.int("axis", 0));
    ensure!(!parts.is_empty(), "its sequence is empty");
    for part in parts.iter_mut().filter(|_| call.flag("new_axis")) {
        let mut shape = part.shape().to_vec();
        shape.insert(position("axis", axis, shape.len() + 1)?, 1);
        *part = part.reshape(&shape)?;
    }
    Value::concat(&parts.iter().collect::<Vec<_>>(), axis, call.device)
}
