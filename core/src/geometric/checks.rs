//! Checks of points and indices.

use crate::{
    Result, Tensor,
    base::{Violation, require},
    tensor::HostCheck,
};

/// The examples of a batch vector are packed into the keys by which points are sorted.
pub(super) const MAX_EXAMPLES: usize = 1 << 30;

/// As f32 [points, coordinates], with no gradient.
pub(super) fn points(op: &'static str, given: &Tensor) -> Result<Tensor> {
    require!(
        given.ndim() == 1 || (given.ndim() == 2 && given.shape()[1] > 0),
        op,
        "the points have shape {:?}, and must be [points, coordinates]",
        given.shape()
    );
    let points = given.detach().as_single(op)?;
    if given.ndim() == 1 { points.unsqueeze(1) } else { Ok(points) }
}

fn integers(op: &'static str, name: &str, given: &Tensor) -> Result<Tensor> {
    require!(
        given.dtype().is_integer(),
        op,
        "the {name} must hold integers, not {}",
        given.dtype()
    );
    given.as_indices(op)
}

/// `indices`, but their eval fails if any of `is_bad` is true. They are zeros then, so that no
/// kernel runs on bad ones even in the branch of a `cond` that is not taken.
pub(super) fn guarded(indices: &Tensor, is_bad: &Tensor, violation: Violation) -> Result<Tensor> {
    let is_bad = is_bad.any((), false)?;
    is_bad.where_cond(0, indices)?.add(is_bad.where_cond(violation.index(), 0)?.checked_zero()?)
}

fn is_outside(indices: &Tensor, count: usize) -> Result<Tensor> {
    indices.lt(0)?.logical_or(&indices.ge(count as i64)?)
}

fn is_below(index: i32, count: usize) -> bool {
    usize::try_from(index).is_ok_and(|it| it < count)
}

pub(super) fn count(op: &'static str, name: &str, count: usize) -> Result<()> {
    require!(count <= MAX_EXAMPLES, op, "{count} {name} are more than {MAX_EXAMPLES}");
    Ok(())
}

pub(super) fn batch_vector(
    op: &'static str,
    given: &Tensor,
    points: usize,
    examples: usize,
) -> Result<Tensor> {
    let (batch, shape) = (integers(op, "batch vector", given)?, given.shape());
    require!(shape == [points], op, "the batch vector has shape {shape:?}, and must be [{points}]");
    count(op, "examples", examples)?;
    let on_host = HostCheck::new(move |batch| {
        let mut before = 0;
        for (at, example) in batch.enumerate() {
            require!(
                is_below(example, examples),
                op,
                "the batch vector names example {example}, which is not from 0 to below {examples}"
            );
            require!(
                example >= before,
                op,
                "the batch vector is not sorted: at {at}, example {example} follows {before}"
            );
            before = example;
        }
        Ok(())
    });
    if batch.checked_on_host(on_host)? {
        return Ok(batch);
    }
    let falls = batch.narrow(0, 1, points - 1)?.lt(batch.narrow(0, 0, points - 1)?)?;
    let is_bad = is_outside(&batch, examples)?.logical_or(&falls.any((), false)?)?;
    guarded(&batch, &is_bad, Violation::Batch)
}

pub(super) fn segment_index(op: &'static str, given: &Tensor, segments: usize) -> Result<Tensor> {
    let (index, shape) = (integers(op, "index", given)?, given.shape());
    require!(shape.len() == 1, op, "the index has shape {shape:?}, and must be 1-d");
    count(op, "segments", segments)?;
    let on_host = HostCheck::new(move |indices| {
        for index in indices {
            require!(is_below(index, segments), op, "there is no segment {index} among {segments}");
        }
        Ok(())
    });
    match index.checked_on_host(on_host)? {
        true => Ok(index),
        false => guarded(&index, &is_outside(&index, segments)?, Violation::Segment),
    }
}

/// An edge of two nodes, or padding.
pub(super) fn edge(op: &'static str, at: usize, ends: [i32; 2], nodes: [usize; 2]) -> Result<()> {
    for (node, count) in ends.into_iter().zip(nodes) {
        require!(
            is_below(node, count) || ends == [-1; 2],
            op,
            "edge {at} names node {node}, which is missing: there are {count}"
        );
    }
    Ok(())
}

/// As i32.
pub(super) fn edge_shape(op: &'static str, given: &Tensor) -> Result<Tensor> {
    let shape = given.shape();
    require!(
        matches!(shape, [2, _]),
        op,
        "the edge index has shape {shape:?}, and must be [2, edges]"
    );
    integers(op, "edge index", given)
}

/// The sources and the targets.
pub(super) fn edge_index(
    op: &'static str,
    given: &Tensor,
    nodes: [usize; 2],
) -> Result<[Tensor; 2]> {
    let mut index = edge_shape(op, given)?;
    count(op, "nodes", nodes[0].max(nodes[1]))?;
    let on_host = HostCheck::new(move |ends| {
        let pairs = std::iter::from_fn(|| Some([ends.next()?, ends.next()?]));
        pairs.enumerate().try_for_each(|(at, ends)| edge(op, at, ends, nodes))
    });
    if !index.transpose(0, 1)?.checked_on_host(on_host)? {
        let is_missing = |row: usize| is_outside(&index.select(0, row as isize)?, nodes[row]);
        let is_real = index.ne(-1)?.any(0, false)?;
        let is_bad = is_missing(0)?.logical_or(&is_missing(1)?)?.logical_and(&is_real)?;
        index = guarded(&index, &is_bad, Violation::Edge)?;
    }
    Ok([index.select(0, 0)?, index.select(0, 1)?])
}
