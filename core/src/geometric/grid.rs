//! Clusters by the cells of a grid.

use super::checks;
use crate::{
    DType, Result, Tensor,
    base::{Site, Violation, require},
};

const OP: &str = "grid_cluster";

/// The settings of [`grid_cluster`]. A list has a number for each coordinate, or one for all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GridOptions {
    start: Option<Vec<f32>>,
    end: Option<Vec<f32>>,
    batch: Option<Tensor>,
}

impl GridOptions {
    /// The grid's lowest corner, in place of the points' least coordinates.
    pub fn start(self, start: &[f32]) -> Self {
        Self { start: Some(start.into()), ..self }
    }

    /// A place in its last cell, in place of their greatest.
    pub fn end(self, end: &[f32]) -> Self {
        Self { end: Some(end.into()), ..self }
    }

    /// Gives each example a copy of the grid, as if it were one more coordinate.
    pub fn batch(self, batch: &Tensor) -> Self {
        Self { batch: Some(batch.clone()), ..self }
    }
}

/// The id of each point's cell, which along an axis is `trunc((pos - start) / size)`. The first axis
/// varies fastest, and ids are not compacted.
///
/// The eval fails if a point lies outside the grid, or if `i32` cannot number the cells.
#[track_caller]
pub fn grid_cluster(pos: &Tensor, size: &[f32], options: &GridOptions) -> Result<Tensor> {
    let _site = Site::enter("grid_cluster");
    let (points, device) = (checks::points(OP, pos)?, pos.device());
    let (count, dims) = (points.shape()[0], points.shape()[1]);
    let by_axis = |name: &str, values: &[f32]| {
        require!(
            [1, dims].contains(&values.len()) && values.iter().all(|it| it.is_finite()),
            OP,
            "the {name} must be 1 or {dims} finite numbers"
        );
        Tensor::from_slice(values, values.len(), device)?.expand(dims)
    };
    require!(size.iter().all(|&it| it > 0.0), OP, "the size of a cell must be above 0");
    let size = by_axis("size", size)?;
    let start = options.start.as_ref().map(|it| by_axis("start", it)).transpose()?;
    let end = options.end.as_ref().map(|it| by_axis("end", it)).transpose()?;
    let batch = options.batch.as_ref();
    let batch =
        batch.map(|it| checks::batch_vector(OP, it, count, checks::MAX_EXAMPLES)).transpose()?;
    if count == 0 {
        return Tensor::zeros(0, DType::I32, device);
    }
    let start = start.map_or_else(|| points.amin(0, false), Ok)?;
    let end = end.map_or_else(|| points.amax(0, false), Ok)?;
    let cell_of = |place: &Tensor| place.sub(&start)?.div_trunc(&size);
    let (cells, last) = (cell_of(&points)?, cell_of(&end)?);
    let is_inside =
        cells.ge(0)?.logical_and(&cells.le(&last)?)?.logical_and(&points.isfinite()?)?;

    // Each axis with its cells and its highest one.
    let (cells, highest) = (cells.to_dtype(DType::I32)?, last.to_dtype(DType::I32)?.relu()?);
    let mut axes: Vec<_> = cells.unbind(1)?.into_iter().zip(highest.unbind(0)?).collect();
    axes.extend(batch.map(|it| it.select(0, -1).map(|last| (it, last))).transpose()?);
    let most = Tensor::full((), i32::MAX, DType::I32, device)?;
    let (mut ids, mut stride) = (most.zeros_like(), most.ones_like());
    let mut overflows = last.ge(2f32.powi(31))?.any((), false)?;
    for (cell, highest) in axes {
        ids = ids.add(cell.mul(&stride)?)?;
        overflows = overflows.logical_or(&highest.ge(most.div_trunc(&stride)?)?)?;
        stride = stride.mul(highest.add(1)?)?;
    }
    let is_outside = is_inside.all((), false)?.logical_not()?;
    let ids = checks::guarded(&ids, &is_outside, Violation::OutsideGrid)?;
    checks::guarded(
        &ids,
        &overflows.logical_and(&is_outside.logical_not()?)?,
        Violation::GridOverflow,
    )
}
