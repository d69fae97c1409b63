//! Builds the trees that a search for neighbours walks, out of ordinary ops.
//!
//! Points are sorted along a [curve]. Each run of a few is a leaf, and each pair of neighbouring
//! boxes has a box around it.

use super::{
    curve::{self, Cloud},
    launch, parts, rank, rows_that_fit,
};
use crate::{
    DType, Result, Tensor,
    base::require,
    ir::graph::{Geometric, Neighbours},
};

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
    /// Where each query would stand among the sorted points. The boxes of a curve overlap, and a
    /// search that starts in the wrong one looks at five times as many points.
    homes: Tensor,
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
    pub fn new(op: &'static str, (points, batch): Cloud<'_>, queries: Cloud<'_>) -> Result<Self> {
        let (count, dims) = (points.shape()[0], points.shape()[1]);
        // At worst a thread waits at every node for each lane of its subgroup.
        let steps_a_point = if dims <= Neighbours::UNROLLED_DIMS { 6 } else { 5 * (dims + 2) };
        let in_time = points.device().target().max_thread_steps / steps_a_point;
        require!(in_time > 0, op, "this device cannot loop over {dims} coordinates; use the cpu");
        let most = in_time.min(rows_that_fit(points, 2 * dims));

        let [keys, query_keys] = curve::keys((points, batch), queries)?;
        let (mut sorted, mut order) = (Vec::new(), Vec::new());
        for (start, len) in parts(count, rows_that_fit(points, 1)) {
            let (part, places) = keys.narrow(0, start, len)?.sort(0, false)?;
            sorted.push(part);
            order.push(places.add(start as i64)?);
        }
        let homes = rank(&query_keys, &Tensor::cat(&sorted, 0)?, false)?;
        let order = Tensor::cat(&order, 0)?;
        let tree = |range| Tree::new(points, &order, range);
        let trees =
            parts(count, most).map(|(start, len)| tree([start as usize, start as usize + len, 1]));
        let trees = trees.collect::<Result<Vec<_>>>()?;
        let sample = (trees.len() > 1).then(|| tree([0, count, trees.len()])).transpose()?;
        Ok(Self { op, trees, sample, homes })
    }

    /// The distances and indices of the next `k` neighbours, within all [`Neighbours::LIMITS`] but the last.
    pub fn search(&self, queries: &Tensor, k: usize, limits: &[Tensor; 6]) -> Result<Tensor> {
        let mut limits = limits.to_vec();
        limits.push(self.homes.clone());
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
