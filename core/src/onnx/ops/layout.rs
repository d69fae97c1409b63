//! Ops that rearrange elements. They keep on the host what is there.

use super::{
    Call, Op,
    Rule::{One, Same, Several},
    call::axes,
    op,
};
use crate::{
    PadMode, Result, Tensor,
    formats::MAX_RANK,
    onnx::value::{Value, shape_of, signed},
};

pub(super) const OPS: &[Op] = &[
    op("Identity", 1, "A", "", One(|call| Ok(call.value(0).clone()))),
    op("Shape", 1, "T", "start:i end:i", One(shape)),
    op("Size", 1, "T", "", One(|call| Ok(Value::int64(&[], [call.value(0).numel() as i64])))),
    op("Reshape", 5, "TH", "allowzero:i", One(reshape)),
    op("Flatten", 1, "T", "axis:i", One(flatten)),
    op("Squeeze", 1, "Th", "axes:I", One(squeeze)),
    op("Unsqueeze", 1, "Th", "axes:I", One(unsqueeze)),
    op("Transpose", 1, "T", "perm:I", One(transpose)),
    op(
        "Expand",
        8,
        "TH",
        "",
        One(|call| call.value(0).expand(&shape_of(&call.list(1))?, call.device)),
    ),
    op("Tile", 6, "TH", "", One(tile)),
    op("Concat", 4, "T*", "!axis:i", One(concat)),
    op("Split", 2, "Th", "axis:i split:I num_outputs:i", Several(split)),
    op("Slice", 1, "Thhhh", "starts:I ends:I axes:I", One(slice)),
    op("Pad", 2, "Thhh", "mode:s=constant|reflect|edge|wrap pads:I value:f", Same(pad)),
    op("DepthToSpace", 1, "T", "!blocksize:i mode:s=DCR|CRD", One(depth_to_space)),
    op("SpaceToDepth", 1, "T", "!blocksize:i", One(space_to_depth)),
    op("CenterCropPad", 18, "TH", "axes:I", Same(centred)),
];

/// Counted from the end if it is negative, and then brought within `low` to `high`.
fn clamped(given: i64, size: usize, [low, high]: [i64; 2]) -> i64 {
    (if given < 0 { given + size as i64 } else { given }).min(high).max(low)
}

fn shape(call: &Call<'_>) -> Result<Value> {
    let (sizes, rank) = (signed(call.value(0).shape()), call.rank());
    let [start, end] = [call.int("start", 0), call.int("end", i64::MAX)]
        .map(|it| clamped(it, rank, [0, rank as i64]) as usize);
    Ok(Value::int64(&[end.saturating_sub(start)], sizes.into_iter().take(end).skip(start)))
}

fn reshape(call: &Call<'_>) -> Result<Value> {
    let (x, mut sizes) = (call.value(0), call.list(1));
    for (size, &own) in sizes.iter_mut().zip(x.shape()) {
        if *size == 0 && !call.flag("allowzero") {
            *size = own as i64;
        }
    }
    if let Some(open) = sizes.iter().position(|&it| it == -1) {
        sizes[open] = 1;
        let rest = x.numel().checked_div(shape_of(&sizes)?.iter().product());
        sizes[open] =
            rest.ok_or_else(|| refusal!("beside a size of 0, -1 could be any size"))? as i64;
    }
    x.reshape(&shape_of(&sizes)?)
}

fn flatten(call: &Call<'_>) -> Result<Value> {
    let axis = if call.int("axis", 1) == call.rank() as i64 { call.rank() } else { call.axis(1)? };
    let (before, after) = call.value(0).shape().split_at(axis);
    call.value(0).reshape(&[before.iter().product(), after.iter().product()])
}

fn squeeze(call: &Call<'_>) -> Result<Value> {
    let shape = call.value(0).shape();
    let named = call.list_or(1, "axes").map(|it| axes(&it, shape.len())).transpose()?;
    let named = named.unwrap_or_else(|| (0..shape.len()).filter(|&it| shape[it] == 1).collect());
    ensure!(
        named.iter().all(|&it| shape[it] == 1),
        "the axes {named:?} of {shape:?} must have size 1"
    );
    let kept = (0..shape.len()).filter(|it| !named.contains(it));
    call.value(0).reshape(&kept.map(|it| shape[it]).collect::<Vec<_>>())
}

fn unsqueeze(call: &Call<'_>) -> Result<Value> {
    let given = call.list_or(1, "axes").ok_or_else(|| refusal!("it lacks its axes"))?;
    let rank = call.rank() + given.len();
    ensure!(rank <= MAX_RANK, "{rank} dimensions are over {MAX_RANK}");
    let (new, mut own) = (axes(&given, rank)?, call.value(0).shape().iter().copied());
    let sizes = (0..rank).filter_map(|it| if new.contains(&it) { Some(1) } else { own.next() });
    call.value(0).reshape(&sizes.collect::<Vec<_>>())
}

fn transpose(call: &Call<'_>) -> Result<Value> {
    let rank = call.rank();
    let order =
        call.ints("perm").map_or_else(|| Ok((0..rank).rev().collect()), |it| axes(it, rank))?;
    ensure!(order.len() == rank, "{order:?} does not order {rank} axes");
    call.value(0).permute(&order)
}

fn tile(call: &Call<'_>) -> Result<Value> {
    let (x, counts) = (call.value(0), shape_of(&call.list(1))?);
    ensure!(counts.len() == call.rank(), "{counts:?} does not fit the shape {:?}", x.shape());
    (0..counts.len()).filter(|&it| counts[it] != 1).try_fold(x.clone(), |x, axis| {
        let mut shape = x.shape().to_vec();
        let [one, all] =
            [1, counts[axis]].map(|it| [&shape[..axis], &[it], &shape[axis..]].concat());
        shape[axis] = shape[axis].saturating_mul(counts[axis]);
        x.reshape(&one)?.expand(&all, call.device)?.reshape(&shape)
    })
}

fn concat(call: &Call<'_>) -> Result<Value> {
    Value::concat(&call.values().collect::<Vec<_>>(), call.int("axis", 0), call.device)
}

fn split(call: &Call<'_>) -> Result<Vec<Value>> {
    let (x, axis, count) = (call.value(0), call.axis(0)?, call.outputs.len() as i64);
    let size = x.shape()[axis] as i64;
    let even = || {
        let each = (size + count - 1) / count.max(1);
        (0..count).map(|at| (size - at * each).clamp(0, each)).collect()
    };
    let sizes: Vec<i64> = call.list_or(1, "split").unwrap_or_else(even);
    ensure!(
        sizes.iter().all(|it| (0..=size).contains(it))
            && sizes.iter().sum::<i64>() == size
            && [sizes.len() as i64, call.int("num_outputs", count)] == [count; 2],
        "{size} cannot be split into {sizes:?} for {count} outputs"
    );
    let mut end = 0;
    let part = |len: i64| {
        end += len;
        x.slice(axis, end - len, len as usize, 1)
    };
    sizes.into_iter().map(part).collect()
}

fn slice(call: &Call<'_>) -> Result<Value> {
    let (Some(starts), Some(ends)) = (call.list_or(1, "starts"), call.list_or(2, "ends")) else {
        return Err(refusal!("it lacks its starts or ends"));
    };
    let named = call.list_or(3, "axes").unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.given(4).map_or_else(|| vec![1; starts.len()], |_| call.list(4));
    ensure!(
        [ends.len(), named.len(), steps.len()] == [starts.len(); 3] && !steps.contains(&0),
        "it needs a start, an end and a step other than 0 for each axis"
    );
    let mut x = call.value(0).clone();
    for (at, axis) in axes(&named, call.rank())?.into_iter().enumerate() {
        let (size, step) = (x.shape()[axis], steps[at]);
        let last = size as i64 - i64::from(step < 0);
        let start = clamped(starts[at], size, [0, last]);
        let distance =
            (clamped(ends[at], size, [-i64::from(step < 0), last]) - start) * step.signum();
        let count = distance.clamp(0, size as i64).unsigned_abs().div_ceil(step.unsigned_abs());
        x = x.slice(axis, start, count as usize, step)?;
    }
    Ok(x)
}

fn pad(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let (given, rank) =
        (call.list_or(1, "pads").ok_or_else(|| refusal!("it lacks its pads"))?, x.ndim());
    let named =
        call.given(3).map_or_else(|| Ok((0..rank).collect()), |_| axes(&call.list(3), rank))?;
    ensure!(given.len() == 2 * named.len(), "{given:?} must be two amounts for each of {named:?}");
    let mut amounts = vec![[0; 2]; rank];
    for (at, &axis) in named.iter().enumerate() {
        amounts[rank - 1 - axis] = [given[at], given[at + named.len()]];
    }
    let mode = match call.text("mode", "constant") {
        "reflect" => PadMode::Reflect,
        "edge" => PadMode::Replicate,
        "wrap" => PadMode::Circular,
        _ => PadMode::Constant(call.number(2)?.unwrap_or(call.float("value", 0.0))),
    };
    x.pad(amounts.concat(), mode)
}

fn centred(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let (sizes, rank) = (shape_of(&call.list(1))?, x.ndim());
    let named = call.ints("axes").map_or_else(|| Ok((0..rank).collect()), |it| axes(it, rank))?;
    ensure!(sizes.len() == named.len(), "{sizes:?} must be a size for each of {named:?}");
    let mut amounts = vec![[0; 2]; rank];
    for (axis, size) in named.into_iter().zip(sizes) {
        let growth = size as i64 - x.shape()[axis] as i64;
        amounts[rank - 1 - axis] = [growth / 2, growth - growth / 2];
    }
    x.pad(amounts.concat(), PadMode::Constant(0.0))
}

/// The sizes of the image, and that of a block.
fn blocks(call: &Call<'_>) -> Result<[usize; 5]> {
    let (&[count, channels, height, width], size @ 1..=0x7fff) =
        (call.value(0).shape(), call.int("blocksize", 0))
    else {
        return Err(refusal!("it takes [N, C, H, W], and a positive block size"));
    };
    Ok([count, channels, height, width, size as usize])
}

fn depth_to_space(call: &Call<'_>) -> Result<Value> {
    let [count, channels, height, width, size] = blocks(call)?;
    let (x, kept) = (call.value(0), channels / (size * size));
    let spread = match call.text("mode", "DCR") {
        "DCR" => x.reshape(&[count, size, size, kept, height, width])?.permute(&[0, 3, 4, 1, 5, 2]),
        _ => x.reshape(&[count, kept, size, size, height, width])?.permute(&[0, 1, 4, 2, 5, 3]),
    };
    spread?.reshape(&[count, kept, height * size, width * size])
}

fn space_to_depth(call: &Call<'_>) -> Result<Value> {
    let [count, channels, height, width, size] = blocks(call)?;
    let cut = call.value(0).reshape(&[count, channels, height / size, size, width / size, size])?;
    cut.permute(&[0, 3, 5, 1, 2, 4])?.reshape(&[
        count,
        channels * size * size,
        height / size,
        width / size,
    ])
}
