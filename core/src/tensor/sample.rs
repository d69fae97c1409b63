//! Sampling an image at the points of a grid, whose coordinates go from -1 to 1.

use super::{Ints, Tensor, dims::shape_from, promote::promote};
use crate::{DType, Result, base::require};

/// How [`Tensor::grid_sample`] finds the values between pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SampleMode {
    /// PyTorch's bilinear.
    #[default]
    Linear,
    /// The nearest pixel.
    Nearest,
    /// PyTorch's bicubic.
    Cubic,
}

/// What [`Tensor::grid_sample`] sees outside the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SamplePadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The pixels at its edge.
    Border,
    /// Its mirror images.
    Reflection,
}

/// The settings of [`Tensor::grid_sample`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SampleOptions {
    mode: SampleMode,
    padding: SamplePadding,
    align_corners: bool,
}

impl SampleOptions {
    /// In place of linear interpolation.
    pub fn mode(self, mode: SampleMode) -> Self {
        Self { mode, ..self }
    }

    /// In place of zeros.
    pub fn padding(self, padding: SamplePadding) -> Self {
        Self { padding, ..self }
    }

    /// -1 and 1 are the centres of the outermost pixels, and not their outer edges.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }
}

/// The parameter of the cubic kernel.
const A: f64 = -0.75;

/// For each point, a pixel that it draws from.
struct Tap {
    index: Tensor,
    weight: Tensor,
    /// False where the padding's zero stands in for it.
    counts: Tensor,
}

impl Tap {
    /// With a tap along the next axis, of `size` pixels.
    fn across(&self, inner: &Self, size: usize) -> Result<Self> {
        Ok(Self {
            index: self.index.mul(size as i64)?.add(&inner.index)?,
            weight: self.weight.mul(&inner.weight)?,
            counts: self.counts.logical_and(&inner.counts)?,
        })
    }
}

/// One axis of the image, measured in pixels.
struct Axis {
    options: SampleOptions,
    size: f64,
    /// Where -1 and 1 lie.
    ends: [f64; 2],
}

impl Axis {
    fn new(options: SampleOptions, size: usize) -> Self {
        let (size, margin) = (size as f64, if options.align_corners { 0.0 } else { 0.5 });
        Self { options, size, ends: [-margin, size - 1.0 + margin] }
    }

    fn reflected(&self, places: &Tensor) -> Result<Tensor> {
        let [low, high] = self.ends;
        if self.options.padding != SamplePadding::Reflection || low == high {
            return Ok(places.clone());
        }
        let span = high - low;
        places.sub(low)?.remainder(2.0 * span)?.sub(span)?.abs()?.neg()?.add(high)
    }

    fn taps(&self, coordinates: &Tensor) -> Result<Vec<Tap>> {
        let (SampleOptions { mode, padding, .. }, [low, high]) = (self.options, self.ends);
        let mut places = coordinates.add(1)?.mul((high - low) / 2.0)?.add(low)?;
        if padding != SamplePadding::Reflection {
            // Further out nothing changes, but that f32 no longer tells neighbours apart.
            places = places.clamp(-3, self.size + 2.0)?;
        }
        let before =
            if mode == SampleMode::Nearest { places.round()? } else { places.floor()? }.detach();
        let tap = |offset: i32| {
            let pixel = before.add(offset)?;
            // Not by `abs`, whose slope is wrong for a point that lies right on a pixel.
            let distance = if offset > 0 { pixel.sub(&places)? } else { places.sub(&pixel)? };
            let weight = match mode {
                SampleMode::Nearest => distance.ones_like().ignoring(&[&places]),
                SampleMode::Linear => distance.rsub(1)?,
                _ if (0..=1).contains(&offset) => {
                    distance.mul(A + 2.0)?.sub(A + 3.0)?.mul(distance.square()?)?.add(1)?
                }
                _ => distance.sub(5)?.mul(&distance)?.add(8)?.mul(&distance)?.sub(4)?.mul(A)?,
            };
            let inside =
                self.reflected(&pixel)?.nan_to_num(0.0, None, None)?.clamp(0, self.size - 1.0)?;
            let counts =
                inside.eq(if padding == SamplePadding::Zeros { &pixel } else { &inside })?;
            Ok(Tap { index: inside.to_dtype(DType::I32)?, weight, counts })
        };
        match mode {
            SampleMode::Nearest => 0..=0,
            SampleMode::Linear => 0..=1,
            SampleMode::Cubic => -1..=2,
        }
        .map(tap)
        .collect()
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// Samples images [N, C, H, W] at the points of a grid [N, rows, columns, 2], whose last dimension holds x and y.
    /// It takes lines and volumes too.
    pub fn grid_sample(&self, grid: &Self, options: SampleOptions) -> Result<Self> {
        const OP: &str = "grid_sample";
        let (shape, rank) = (self.shape(), self.ndim());
        let fits = ((3..=5).contains(&rank) && grid.ndim() == rank)
            && [grid.shape()[0], grid.shape()[rank - 1]] == [shape[0], rank - 2]
            && !shape[2..].contains(&0);
        require!(fits, OP, "the grid {grid:?} does not fit the image {self:?}");
        self.require_float(OP)?;
        let dtype = promote(self.dtype(), grid.dtype());
        let points = grid.to_dtype(dtype.widened())?.flatten(1, -2)?.unsqueeze(1)?;
        // A point's coordinates are in the reverse order of the axes.
        let along = |axis: usize| {
            Axis::new(options, shape[axis]).taps(&points.select(3, (rank - 1 - axis) as isize)?)
        };
        let mut taps = along(2)?;
        for (axis, &size) in shape.iter().enumerate().skip(3) {
            let inner = along(axis)?;
            let pairs = taps.iter().flat_map(|outer| inner.iter().map(move |it| (outer, it)));
            taps = pairs.map(|(outer, it)| outer.across(it, size)).collect::<Result<_>>()?;
        }
        let (pixels, zero) =
            (self.flatten(2, -1)?, Self::zeros((), points.dtype(), self.device())?);
        let sum = taps.iter().try_fold(zero, |sum, Tap { index, weight, counts }| {
            sum.add(counts.where_cond(pixels.pick(2, index)?, 0)?.mul(weight)?)
        })?;
        sum.unflatten(2, &grid.shape()[1..rank - 1])?.to_dtype(dtype)
    }

    /// The grid for [`grid_sample`](Self::grid_sample) that these affine maps [N, 2, 3] make of images of `size`
    /// [N, C, H, W]. For volumes they are [N, 3, 4].
    pub fn affine_grid(&self, size: impl Ints, align_corners: bool) -> Result<Self> {
        const OP: &str = "affine_grid";
        let size = shape_from(OP, &size)?;
        let plane = size.get(2..).unwrap_or_default();
        let fits =
            matches!(plane.len(), 2 | 3) && self.shape() == [size[0], plane.len(), plane.len() + 1];
        require!(fits, OP, "{self:?} does not fit the size {size:?}, which needs 4 or 5 numbers");
        self.in_full_width(OP, |maps| {
            let mut coordinates = Vec::new();
            for (axis, &count) in plane.iter().enumerate().rev() {
                let width = if align_corners { count.max(2) - 1 } else { count };
                let doubled =
                    Self::positions(plane, axis, self.device())?.cast_like(&maps)?.mul(2)?;
                coordinates.push(doubled.sub(count as i64 - 1)?.div(width as i64)?);
            }
            coordinates.push(Self::ones(plane, maps.dtype(), self.device())?);
            Self::stack(&coordinates, -1)?
                .flatten(0, -2)?
                .matmul(&maps.transpose(1, 2)?)?
                .unflatten(1, plane)
        })
    }
}
