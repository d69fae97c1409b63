//! Resizing, one dimension at a time. The host works out which places each result reads, which
//! depends on the sizes alone.

use super::{
    Ints, PoolOptions, Tensor,
    dims::{collect, element_count, sizes_for},
};
use crate::{Result, base::require, ir::graph::Dims};

/// How [`Tensor::interpolate`] finds the values between elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at or before the place.
    Nearest,
    /// The element whose centre is nearest.
    NearestExact,
    /// The mean of the elements that the result covers.
    Area,
    /// PyTorch's linear, bilinear and trilinear.
    Linear {
        /// The first and last elements keep their places.
        align_corners: bool,
    },
    /// PyTorch's bicubic.
    Cubic {
        /// The first and last elements keep their places.
        align_corners: bool,
    },
}

/// The size that [`Tensor::interpolate`] gives. Each takes one number, or one for each dimension.
#[derive(Clone, Debug)]
pub struct Resize(Target);

#[derive(Clone, Debug)]
enum Target {
    Size(Dims<i64>),
    Factors(Vec<f64>),
}

impl Resize {
    /// To these sizes. PyTorch's `recompute_scale_factor` amounts to this too.
    pub fn to(size: impl Ints) -> Self {
        Self(Target::Size(collect(&size)))
    }

    /// By these factors, with the sizes rounded down.
    pub fn by(factors: &[f64]) -> Self {
        Self(Target::Factors(factors.into()))
    }
}

/// The places that one result reads, with their weights. `step` is the input's length for each result.
fn taps(mode: Interpolation, at: usize, [input, output]: [usize; 2], step: f32) -> Vec<(i64, f32)> {
    let align_corners = match mode {
        Interpolation::Nearest => return vec![((at as f32 * step) as i64, 1.0)],
        Interpolation::NearestExact => return vec![(((at as f32 + 0.5) * step) as i64, 1.0)],
        Interpolation::Area => {
            let [at, input, output] = [at, input, output].map(|it| it as u64);
            let (start, end) = (at * input / output, ((at + 1) * input).div_ceil(output));
            return (start..end).map(|place| (place as i64, 1.0 / (end - start) as f32)).collect();
        }
        Interpolation::Linear { align_corners } | Interpolation::Cubic { align_corners } => {
            align_corners
        }
    };
    let place = match align_corners {
        true => (input - 1) as f32 / (output - 1).max(1) as f32 * at as f32,
        false => step * (at as f32 + 0.5) - 0.5,
    };
    if let Interpolation::Linear { .. } = mode {
        let place = place.max(0.0);
        return vec![(place as i64, 1.0 - place.fract()), (place as i64 + 1, place.fract())];
    }
    // Keys' cubic kernel, with a = -0.75.
    let weight = |x: f32| {
        if x <= 1.0 {
            (1.25 * x - 2.25) * x * x + 1.0
        } else {
            -0.75 * (x - 1.0) * (x - 2.0) * (x - 2.0)
        }
    };
    let first = place.floor() as i64 - 1;
    (first..first + 4).map(|tap| (tap, weight((tap as f32 - place).abs()))).collect()
}

impl Tensor {
    /// Resizes the dimensions after the batch and the channels.
    pub fn interpolate(&self, resize: &Resize, mode: Interpolation) -> Result<Self> {
        const OP: &str = "interpolate";
        let plane = self.shape().get(2..).unwrap_or_default();
        require!(
            !plane.is_empty() && !plane.contains(&0),
            OP,
            "shape {:?} must be [N, C] and more sizes above zero",
            self.shape()
        );
        let (sizes, steps): (Dims, Vec<f32>) = match &resize.0 {
            Target::Size(given) => {
                let sizes = sizes_for(OP, "size", given, plane.len(), 1)?;
                sizes.iter().zip(plane).map(|(&to, &from)| (to, from as f32 / to as f32)).unzip()
            }
            Target::Factors(given) => {
                require!(
                    [1, plane.len()].contains(&given.len()),
                    OP,
                    "it has {} factors, and takes one or {}",
                    given.len(),
                    plane.len()
                );
                let pairs = plane.iter().zip(given.iter().cycle());
                pairs
                    .map(|(&from, factor)| ((from as f64 * factor) as usize, (1.0 / factor) as f32))
                    .unzip()
            }
        };
        require!(!sizes.contains(&0), OP, "{plane:?} would become {sizes:?}, which is empty");
        element_count(OP, &sizes)?;
        let resized = (2..self.ndim()).rev().try_fold(self.clone(), |x, axis| {
            let ends = [plane[axis - 2], sizes[axis - 2]];
            if !matches!(mode, Interpolation::Nearest | Interpolation::NearestExact) {
                self.require_float(OP)?;
            }
            // In these cases PyTorch goes by the sizes, even if the factor was a little larger.
            let step = match (mode, plane.len(), ends[1] as f64 / ends[0] as f64) {
                (Interpolation::Linear { .. }, _, 1.0) => return Ok(x),
                (Interpolation::Nearest, 2, ratio @ (1.0 | 2.0)) => 1.0 / ratio as f32,
                _ => steps[axis - 2],
            };
            x.resampled(axis, (0..ends[1]).map(|at| taps(mode, at, ends, step)).collect())
        });
        resized?.cast_like(self)
    }

    /// The means of windows that cover the last two dimensions evenly, as many as `output_size`. A
    /// size of -1 is kept.
    pub fn adaptive_avg_pool2d(&self, output_size: impl Ints) -> Result<Self> {
        const OP: &str = "adaptive_avg_pool2d";
        let (plane, mut given) = (self.plane(OP, 2)?, collect(&output_size));
        given.resize(given.len().max(2), given.first().copied().unwrap_or(-1));
        given
            .iter_mut()
            .zip(plane)
            .filter(|(size, _)| **size == -1)
            .for_each(|(size, &own)| *size = own as i64);
        let sizes = sizes_for(OP, "output size", &given, 2, 0)?;
        if sizes[..] == [1, 1] {
            return self.mean([-2, -1], true);
        }
        if plane.iter().zip(&sizes).all(|(from, to)| from.is_multiple_of(*to)) {
            return self.avg_pool2d(&PoolOptions::new([plane[0] / sizes[0], plane[1] / sizes[1]]));
        }
        let pooled = [1, 0].into_iter().try_fold(self.widened()?, |x, side| {
            let window = |at| taps(Interpolation::Area, at, [plane[side], sizes[side]], 0.0);
            x.resampled(self.ndim() - 2 + side, (0..sizes[side]).map(window).collect())
        });
        pooled?.cast_like(self)
    }

    /// Weighted sums along a dimension, for a filter that [`interpolate`](Self::interpolate) lacks.
    /// Each position of the result lists the places that it reads, with their weights. A place outside
    /// the dimension is clamped. Integers stay exact if each result copies one place, with a weight of 1.
    pub fn resample(&self, dim: isize, results: Vec<Vec<(i64, f32)>>) -> Result<Self> {
        let axis = self.axis("resample", dim)?;
        require!(
            self.shape()[axis] > 0 && !results.iter().any(Vec::is_empty),
            "resample",
            "each result must read a place, and dimension {dim} of {self:?} must have one"
        );
        self.resampled(axis, results)
    }

    fn resampled(&self, axis: usize, results: Vec<Vec<(i64, f32)>>) -> Result<Self> {
        let (size, width) = (self.shape()[axis], results.iter().map(Vec::len).max().unwrap_or(1));
        // The pager cannot know that a lookup stays near its own place, and would pair every tile with
        // every shard. So a large plane goes in bands.
        let row_bytes = 4 * self.shape()[axis + 1..].iter().product::<usize>().max(1) as u64;
        let rows =
            (self.0.device.target().max_whole_bytes / 4 / row_bytes).min(u32::MAX.into()) as usize;
        if size.max(results.len() * width) <= rows || results.is_empty() {
            return self.resampled_band(axis, &results, width, 0);
        }
        let band = |results: &[Vec<(i64, f32)>]| {
            let places = results.iter().flatten().map(|(place, _)| *place);
            let [first, last] = [places.clone().min(), places.max()]
                .map(|place| place.unwrap_or(0).clamp(0, size as i64 - 1) as usize);
            self.sliced(axis, first, last + 1 - first, 1).resampled_band(
                axis,
                results,
                width,
                first as i64,
            )
        };
        let bands = results.chunks((rows / width.max(size / results.len())).max(1)).map(band);
        Self::cat(&bands.collect::<Result<Vec<_>>>()?, axis as isize)
    }

    /// This tensor starts at the place `first`.
    fn resampled_band(
        &self,
        axis: usize,
        results: &[Vec<(i64, f32)>],
        width: usize,
        first: i64,
    ) -> Result<Self> {
        let last = self.shape()[axis] as i64 - 1;
        let tap =
            |taps: &[(i64, f32)], at: usize| taps.get(at).copied().unwrap_or((taps[0].0, 0.0));
        let all = results.iter().flat_map(|taps| (0..width).map(|at| tap(taps, at)));
        let (places, weights): (Vec<i32>, Vec<f32>) = all
            .map(|(place, weight)| (place.saturating_sub(first).clamp(0, last) as i32, weight))
            .unzip();
        let count = places.len();
        let picked =
            self.index_select(axis as isize, &Self::from_vec(places, count, &self.0.device)?)?;
        if width == 1 && weights.iter().all(|&it| it == 1.0) {
            return Ok(picked);
        }
        let weights = Self::from_vec(weights, count, &self.0.device)?.along(axis, self.ndim())?;
        let mut terms = picked.mul(&weights)?;
        if results.iter().any(|taps| taps.len() < width) {
            // A tap that only fills up a list must not turn an infinity into NaN.
            terms = weights.eq(0)?.where_cond(0, terms)?;
        }
        terms.unflatten(axis as isize, [results.len(), width])?.sum(axis + 1, false)
    }
}
