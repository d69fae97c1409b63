//! Ops whose result has a shape that depends on data. The host makes the selection.

use std::cmp::Ordering;

use super::{
    Call, Op,
    Rule::{One, Several},
    op,
};
use crate::{
    Result, Scalar,
    onnx::{
        known::{Known, strides_of},
        value::{Value, signed},
    },
};

pub(super) const OPS: &[Op] = &[
    op("NonZero", 9, "D", "", One(non_zero)),
    op("Compress", 9, "TD", "axis:i", One(compress)),
    op("Unique", 11, "D", "axis:i sorted:i", Several(unique)),
    op("NonMaxSuppression", 10, "DDhhh", "center_point_box:i=0|1", One(suppress)),
];

fn numbers(call: &Call<'_>, at: usize) -> Vec<f64> {
    call.known(at).map(Known::floats).unwrap_or_default()
}

fn places_set(call: &Call<'_>, at: usize) -> Vec<usize> {
    numbers(call, at)
        .iter()
        .enumerate()
        .filter(|(_, it)| **it != 0.0)
        .map(|(place, _)| place)
        .collect()
}

fn non_zero(call: &Call<'_>) -> Result<Value> {
    let (shape, places) = (call.value(0).shape(), places_set(call, 0));
    let row = |(stride, &size)| places.iter().map(move |&it| it as i64 / stride % size as i64);
    Ok(Value::int64(
        &[shape.len(), places.len()],
        strides_of(shape).into_iter().zip(shape).flat_map(row),
    ))
}

/// The first input and its axis. With none named it is flattened.
fn with_axis(call: &Call<'_>) -> Result<(Value, usize)> {
    Ok(match call.given_int("axis") {
        Some(_) => (call.value(0).clone(), call.axis(0)?),
        None => (call.value(0).reshape(&[call.value(0).numel()])?, 0),
    })
}

/// The distinct slices, where each is first, which of them each slice is, and how often each occurs.
fn unique(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis) = with_axis(call)?;
    let (count, run) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let blocks: Vec<_> = x.as_known().iter().flat_map(|it| it.blocks(axis)).collect();
    let slice = |at: usize| blocks.iter().flat_map(move |it| &it[at * run..][..run]);
    let order = |a: &usize, b: &usize| {
        let mut orders = slice(*a).zip(slice(*b)).map(|pair| match pair {
            (Scalar::Int(a), Scalar::Int(b)) => a.cmp(b),
            // Adding zero makes -0 into 0.
            (a, b) => (a.as_f64() + 0.0).total_cmp(&(b.as_f64() + 0.0)),
        });
        orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut sorted: Vec<_> = (0..count).collect();
    sorted.sort_by(order);
    let mut groups: Vec<_> = sorted.chunk_by(|a, b| order(a, b).is_eq()).collect();
    if call.int("sorted", 1) == 0 {
        groups.sort_by_key(|it| it[0]);
    }
    let (firsts, mut inverse) = (groups.iter().map(|it| it[0]).collect::<Vec<_>>(), vec![0; count]);
    for (number, group) in (0..).zip(&groups) {
        group.iter().for_each(|&at| inverse[at] = number);
    }
    Ok(vec![
        x.take(axis, &firsts, call.device)?,
        Value::int64(&[groups.len()], signed(&firsts)),
        Value::int64(&[count], inverse),
        Value::int64(&[groups.len()], groups.iter().map(|it| it.len() as i64)),
    ])
}

fn compress(call: &Call<'_>) -> Result<Value> {
    let (x, axis) = with_axis(call)?;
    let places = places_set(call, 1);
    ensure!(places.last().is_none_or(|&it| it < x.shape()[axis]), "its condition is too long");
    x.take(axis, &places, call.device)
}

/// The intersection over the union, of boxes that are a range along each of two axes.
fn overlap(a: [[f64; 2]; 2], b: [[f64; 2]; 2]) -> f64 {
    let area =
        |it: [[f64; 2]; 2]| it.iter().map(|[low, high]| (high - low).max(0.0)).product::<f64>();
    let common = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    common / (area(a) + area(b) - common)
}

fn suppress(call: &Call<'_>) -> Result<Value> {
    let (shape, &[batch, classes, count]) = (call.value(0).shape(), call.value(1).shape()) else {
        return Err(refusal!("its scores must be [batch, classes, boxes]"));
    };
    ensure!(
        shape == [batch, count, 4],
        "its boxes are {shape:?}, and must be [{batch}, {count}, 4]"
    );
    let ranges = |it: &[f64]| {
        [0, 1].map(|axis| match (it[axis], it[axis + 2]) {
            (centre, size) if call.flag("center_point_box") => {
                [centre - size / 2.0, centre + size / 2.0]
            }
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<_> = numbers(call, 0).chunks(4).map(ranges).collect();
    let (most, allowed) = (call.number(2)?.unwrap_or(0.0) as usize, call.number(3)?.unwrap_or(0.0));
    let (least, mut picks) = (call.number(4)?, Vec::new());
    for (list, scores) in numbers(call, 1).chunks(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[list / classes * count..], Vec::new());
        let mut order: Vec<_> =
            (0..count).filter(|&it| least.is_none_or(|least| scores[it] > least)).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for candidate in order {
            // In f32, as the threshold is.
            let hides = |&it: &usize| overlap(boxes[it], boxes[candidate]) as f32 > allowed as f32;
            if kept.len() < most && !kept.iter().any(hides) {
                kept.push(candidate);
                picks.extend([list / classes, list % classes, candidate].map(|it| it as i64));
            }
        }
    }
    Ok(Value::int64(&[picks.len() / 3, 3], picks))
}
