//! Reading and writing by index.

use super::{
    Call, Op,
    Rule::{One, Same},
    call::along,
    op,
};
use crate::{
    DType, Result, ScatterReduce, Tensor,
    onnx::{
        known::strides_of,
        value::{Value, position},
    },
};

pub(super) const OPS: &[Op] = &[
    op("Gather", 1, "TT", "axis:i", One(gather)),
    op("GatherElements", 11, "TT", "axis:i", Same(gather_elements)),
    op("GatherND", 11, "TT", "batch_dims:i", Same(gather_nd)),
    op("Scatter", 9, "TTT", "axis:i", Same(scatter_elements)),
    op(
        "ScatterElements",
        11,
        "TTT",
        "axis:i reduction:s=none|add|mul|max|min",
        Same(scatter_elements),
    ),
    op("ScatterND", 11, "TTT", "reduction:s=none|add|mul|max|min", Same(scatter_nd)),
    op("TensorScatter", 24, "TTt", "axis:i mode:s=linear|circular", Same(write_cache)),
    op("OneHot", 9, "THS", "axis:i", One(one_hot)),
    op("Trilu", 14, "Th", "upper:i", Same(triangle)),
    op("ReverseSequence", 10, "TT", "batch_axis:i=0|1 time_axis:i=0|1", Same(reverse_sequence)),
];

/// Checks indices, and counts negative ones from the end.
fn within(indices: &Tensor, size: usize) -> Result<Tensor> {
    Tensor::arange(size, indices.device())?.take_along_dim(indices, None)?.reshape(indices.shape())
}

fn gather(call: &Call<'_>) -> Result<Value> {
    let (table, given, axis) = (call.value(0), call.value(1), call.axis(0)?);
    let (shape, size) = (table.shape(), table.shape()[axis]);
    ensure!(!given.element.is_float(), "its indices are {}", given.element);
    let picked = match given.as_known() {
        Some(known) => {
            let positions = known.ints().into_iter().map(|it| position("index", it, size));
            table.take(axis, &positions.collect::<Result<Vec<_>>>()?, call.device)?
        }
        None => {
            let rows = within(&call.stored(1)?, size)?.flatten(0, -1)?;
            Value::exactly(table.element, &call.stored(0)?.index_select(axis as isize, &rows)?)?
        }
    };
    picked.reshape(&[&shape[..axis], given.shape(), &shape[axis + 1..]].concat())
}

fn gather_elements(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let axis = call.axis(0)?;
    x.gather(axis as isize, &within(&call.stored(1)?, x.shape()[axis])?)
}

/// The last dimension of the indices holds places in `shape`. It gives the number of each among
/// all such places, and how many dimensions they span.
fn flat_places(indices: &Tensor, shape: &[usize]) -> Result<(Tensor, usize)> {
    let depth = indices.shape().last().copied().filter(|it| (1..=shape.len()).contains(it));
    let depth =
        depth.ok_or_else(|| refusal!("{indices:?} are no places in the shape {shape:?}"))?;
    let mut places = Tensor::zeros((), DType::I32, indices.device())?;
    for (axis, stride) in strides_of(&shape[..depth]).into_iter().enumerate() {
        places =
            places.add(within(&indices.select(-1, axis as isize)?, shape[axis])?.mul(stride)?)?;
    }
    Ok((places, depth))
}

fn gather_nd(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let (indices, shape) = (call.stored(1)?, x.shape());
    let shared = position("number of batch dimensions", call.int("batch_dims", 0), indices.ndim())?;
    ensure!(
        shape.starts_with(&indices.shape()[..shared]),
        "{x:?} and {indices:?} differ in their batch"
    );
    let (places, depth) = flat_places(&indices, &shape[shared..])?;
    let [batch, rows, run, each] = [
        &shape[..shared],
        &shape[shared..][..depth],
        &shape[shared + depth..],
        &places.shape()[shared..],
    ]
    .map(|it| it.iter().product::<usize>());
    let picked =
        x.reshape([batch, rows, run])?.take_along_dim(&places.reshape([batch, each, 1])?, 1)?;
    picked.reshape([places.shape(), &shape[shared + depth..]].concat())
}

fn write(
    call: &Call<'_>,
    base: &Tensor,
    axis: usize,
    index: &Tensor,
    new: &Tensor,
) -> Result<Tensor> {
    let reduction = match call.text("reduction", "none") {
        "add" => ScatterReduce::Sum,
        "mul" => ScatterReduce::Prod,
        "max" => ScatterReduce::Amax,
        "min" => ScatterReduce::Amin,
        _ => return base.scatter(axis as isize, index, new),
    };
    base.scatter_reduce(axis as isize, index, new, reduction, true)
}

fn scatter_elements(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let axis = call.axis(0)?;
    write(call, &x, axis, &within(&call.stored(1)?, x.shape()[axis])?, &call.tensor(2)?)
}

fn scatter_nd(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let ((places, depth), new) = (flat_places(&call.stored(1)?, x.shape())?, call.tensor(2)?);
    let (covered, rest) = x.shape().split_at(depth);
    ensure!(
        new.shape() == [places.shape(), rest].concat(),
        "{new:?} does not fit its indices in {x:?}"
    );
    let (count, run) = (places.numel(), rest.iter().product::<usize>());
    let (base, index) = (x.reshape([covered.iter().product(), run])?, places.reshape([count, 1])?);
    write(call, &base, 0, &index.expand([count, run])?, &new.reshape([count, run])?)?
        .reshape(x.shape())
}

/// Each example's new positions go into its cache, from a place of its own.
fn write_cache(call: &Call<'_>, cache: Tensor) -> Result<Tensor> {
    let (new, axis, rank) = (call.tensor(1)?, call.axis(-2)?, cache.ndim());
    let mut places = along(&Tensor::arange(new.size(axis as isize)?, call.device)?, axis, rank)?;
    if let Some(starts) = call.optional(2)? {
        places = places.add(along(&starts, 0, rank)?)?;
    }
    if call.text("mode", "linear") == "circular" {
        places = places.remainder(cache.shape()[axis] as i64)?;
    }
    cache.scatter(axis as isize, &places.expand(new.shape())?, &new)
}

fn one_hot(call: &Call<'_>) -> Result<Value> {
    let (rank, depth) = (call.rank() + 1, call.number(1)?.unwrap_or_default() as i64);
    let (axis, values) = (position("axis", call.int("axis", -1), rank)?, call.stored(2)?);
    ensure!(values.shape() == [2], "it takes two values, and has {values:?}");
    let classes = along(
        &Tensor::arange(usize::try_from(depth).unwrap_or(usize::MAX), call.device)?,
        axis,
        rank,
    )?;
    let given = call.tensor(0)?.to_dtype(DType::I64)?.unsqueeze(axis as isize)?;
    let is_hot = given.lt(0)?.where_cond(given.add(depth)?, &given)?.eq(classes)?;
    Value::exactly(
        call.value(2).element,
        &is_hot.where_cond(values.select(0, 1)?, values.select(0, 0)?)?,
    )
}

fn triangle(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let offset = call.number(1)?.unwrap_or(0.0) as i32;
    if call.int("upper", 1) == 0 { x.tril(offset) } else { x.triu(offset) }
}

/// Reverses the first `lengths` positions of each example along an axis.
pub(super) fn reversed(x: &Tensor, lengths: &Tensor, [batch, time]: [usize; 2]) -> Result<Tensor> {
    ensure!(
        x.ndim() >= 2 && batch != time && lengths.shape() == [x.shape()[batch]],
        "{lengths:?} does not fit {x:?}"
    );
    let steps = along(&Tensor::arange(x.shape()[time], x.device())?, time, x.ndim())?;
    let lengths = along(lengths, batch, x.ndim())?;
    x.take_along_dim(
        &steps.lt(&lengths)?.where_cond(lengths.sub(1)?.sub(&steps)?, &steps)?,
        time as isize,
    )
}

fn reverse_sequence(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    reversed(
        &x,
        &call.stored(1)?,
        [call.int("batch_axis", 1) as usize, call.int("time_axis", 0) as usize],
    )
}
