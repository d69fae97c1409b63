//! Builds the trees that a search for neighbours walks, out of ordinary ops.
//!
//! Points are sorted by example, and then along a Morton curve. Each run of a few is a leaf, and
//! each pair of neighbouring boxes has a box around it. Only speed depends on that order.

use super::{checks::MAX_EXAMPLES, launch, parts, rows_that_fit, runs_of};
use crate::{
    DType, Result, Tensor,
    error::require,
    graph::{Geometric, Neighbours},
};

/// Each moves bits of a 10-bit number further apart, until two zeros lie between them.
const SPREADS: [(i32, i32); 4] =
    [(16, 0x0300_00ff), (8, 0x0300_f00f), (4, 0x030c_30c3), (2, 0x0924_9249)];

/// The most points by which outliers are told.
const SAMPLED: usize = 64;

struct Tree {
    kernel: Neighbours,
    points: Tensor,
    indices: Tensor,
    boxes: Tensor,
}

/// As many trees as the budget and a thread's steps call for. Most often that is one.
pub(super) struct Forest {
    op: &'static str,
    trees: Vec<Tree>,
    /// Beside several, one of evenly spaced points. What is found there bounds the distance, so
    /// that most trees are left at their roots.
    sample: Option<Tree>,
}

/// The lowest corner and the side of a cube around all points but outliers, which would crowd the
/// others into a few cells.
fn bulk(points: &Tensor) -> Result<[Tensor; 2]> {
    let step = points.shape()[0].div_ceil(SAMPLED) | 1;
    let (sample, _) = points.slice(0, 0, i64::MAX, step)?.sort(0, false)?;
    let skipped = (sample.shape()[0] / 16) as isize;
    let (low, high) = (sample.select(0, skipped)?, sample.select(0, -1 - skipped)?);
    let margin = high.sub(&low)?.amax((), false)?;
    let low = low.sub(&margin)?.maximum(points.amin(0, false)?)?;
    let side = high.add(margin)?.minimum(points.amax(0, false)?)?.sub(&low)?.amax((), false)?;
    Ok([low, side.maximum(f32::MIN_POSITIVE)?])
}

/// A place on the curve for each point, by its first three coordinates.
fn curve_keys(points: &Tensor, batch: Option<&Tensor>) -> Result<Tensor> {
    let axes = points.shape()[1].min(3);
    let mut places = points.narrow(1, 0, axes)?.nan_to_num(0.0, Some(0.0), Some(0.0))?;
    if let Some(batch) = batch {
        // Examples may lie far apart.
        let [first, _] = runs_of(batch, batch)?;
        places = places.sub(places.pick(0, &first.unsqueeze(1)?)?)?;
    }
    let [low, side] = bulk(&places)?;
    let mut cells = places.sub(low)?.div(side)?.mul(1023)?.clamp(0, 1023)?.to_dtype(DType::I32)?;
    for (shift, mask) in SPREADS {
        cells = cells.bitwise_or(cells.bitwise_left_shift(shift)?)?.bitwise_and(mask)?;
    }
    let keys = cells.bitwise_left_shift(Tensor::arange(axes, points.device())?)?.sum(1, false)?;
    let Some(batch) = batch else { return Ok(keys) };
    let examples = batch.select(0, -1)?.add(1)?;
    let room = examples.full_like(MAX_EXAMPLES as i64)?.div_trunc(&examples)?;
    batch.mul(&room)?.add(keys.div_trunc(examples)?.minimum(room.sub(1)?)?)
}

impl Tree {
    /// Of every `step`-th point in `order`, from `start` to `end`.
    fn new(all: &Tensor, order: &Tensor, [start, end, step]: [usize; 3]) -> Result<Self> {
        let indices = order.slice(0, start as i64, end as i64, step)?.contiguous()?;
        let (points, count) = (all.pick(0, &indices.unsqueeze(1)?)?, indices.numel());
        let dims = all.shape()[1];
        let leaf_size = if dims <= Neighbours::UNROLLED_DIMS { 8 } else { 32 };
        let leaves = count.div_ceil(leaf_size).next_power_of_two();

        // The last point fills the leaves up. One that is not finite may widen a box, and no more.
        let filled = Tensor::arange(leaves * leaf_size, all.device())?.minimum(count as i64 - 1)?;
        let members = points.pick(0, &filled.unsqueeze(1)?)?.nan_to_num(0.0, None, None)?;
        let members = members.reshape((leaves, leaf_size, dims))?;
        let corners = [members.amin(1, false)?, members.amax(1, false)?.neg()?];
        let mut levels = vec![Tensor::cat(&corners, 1)?];
        for _ in 0..leaves.ilog2() {
            levels.push(levels[levels.len() - 1].reshape((-1, 2, 2 * dims))?.amin(1, false)?);
        }
        // There is no node 0.
        levels.push(Tensor::zeros([1, 2 * dims], DType::F32, all.device())?);
        levels.reverse();
        let kernel = Neighbours { dims, k: 0, points: count, leaf_size, leaves, start, step };
        Ok(Self { kernel, points, indices, boxes: Tensor::cat(&levels, 0)? })
    }
}

impl Forest {
    /// There is at least one point.
    pub fn new(op: &'static str, points: &Tensor, batch: Option<&Tensor>) -> Result<Self> {
        let (count, dims) = (points.shape()[0], points.shape()[1]);
        // At worst a thread waits at every node for each lane of its subgroup.
        let steps_a_point = if dims <= Neighbours::UNROLLED_DIMS { 6 } else { 5 * (dims + 2) };
        let in_time = points.device().target().max_thread_steps / steps_a_point;
        require!(in_time > 0, op, "this device cannot loop over {dims} coordinates; use the cpu");
        let most = in_time.min(rows_that_fit(points, 2 * dims));

        let keys = curve_keys(points, batch)?;
        let sorted = parts(count, rows_that_fit(points, 1))
            .map(|(start, len)| keys.narrow(0, start, len)?.argsort(0, false)?.add(start as i64));
        let order = Tensor::cat(&sorted.collect::<Result<Vec<_>>>()?, 0)?;
        let tree = |range| Tree::new(points, &order, range);
        let trees =
            parts(count, most).map(|(start, len)| tree([start as usize, start as usize + len, 1]));
        let trees = trees.collect::<Result<Vec<_>>>()?;
        let sample = (trees.len() > 1).then(|| tree([0, count, trees.len()])).transpose()?;
        Ok(Self { op, trees, sample })
    }

    /// The distances and indices of the next `k` neighbours, within the [`Neighbours::LIMITS`].
    pub fn search(&self, queries: &Tensor, k: usize, mut limits: [Tensor; 6]) -> Result<Tensor> {
        let in_tree = |tree: &Tree, limits: &Tensor, earlier: Option<&Tensor>| {
            let mut operands = vec![queries, limits, &tree.points, &tree.indices, &tree.boxes];
            operands.extend(earlier);
            let kernel = Geometric::Neighbours(Neighbours { k, ..tree.kernel });
            launch(self.op, kernel, &operands, &[queries.shape()[0], k, 2], DType::I32)
        };
        if let Some(sample) = &self.sample {
            limits[3] =
                in_tree(sample, &Tensor::stack(&limits, 1)?, None)?.select(1, -1)?.select(1, 0)?;
        }
        let limits = Tensor::stack(&limits, 1)?;
        let first = in_tree(&self.trees[0], &limits, None)?;
        self.trees[1..].iter().try_fold(first, |found, tree| in_tree(tree, &limits, Some(&found)))
    }
}
