//! Resizing, one dimension at a time. The host works out which places each result reads, which
//! depends on the sizes alone.

use super::{
    Ints, PoolOptions, Tensor,
    dims::{collect, element_count, sizes_for},
};
use crate::{DType, Result, base::require, ir::graph::Dims};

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
pub struct Resize {
    target: Target,
    /// A function, so that a program which does not smooth links no code for that.
    taps: fn(Stretch, Interpolation, usize) -> Vec<Tap>,
}

#[derive(Clone, Debug)]
enum Target {
    Size(Dims<i64>),
    Factors(Vec<f64>),
}

impl Resize {
    /// To these sizes. PyTorch's `recompute_scale_factor` amounts to this too.
    pub fn to(size: impl Ints) -> Self {
        Self { target: Target::Size(collect(&size)), taps: Stretch::taps }
    }

    /// By these factors, with the sizes rounded down.
    pub fn by(factors: &[f64]) -> Self {
        Self { target: Target::Factors(factors.into()), taps: Stretch::taps }
    }

    /// PyTorch's `antialias=True`: a linear or cubic filter takes in all the elements that a result covers.
    #[must_use]
    pub fn antialias(self) -> Self {
        Self { taps: Stretch::smooth_taps, ..self }
    }
}

/// A place that a result reads, and its weight.
type Tap = (i64, f64);

/// One dimension that is resized.
#[derive(Clone, Copy)]
struct Stretch {
    input: usize,
    output: usize,
    /// The input's length for each result.
    step: f64,
    is_f64: bool,
}

/// Keys' cubic kernel.
fn cubic(a: f64, x: f64) -> f64 {
    if x <= 1.0 {
        ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0
    } else {
        a * (x - 1.0) * (x - 2.0) * (x - 2.0)
    }
}

impl Stretch {
    /// PyTorch finds the places in f32, unless the tensor is f64. That decides which element is nearest.
    fn rounded(self, x: f64) -> f64 {
        if self.is_f64 { x } else { (x as f32).into() }
    }

    fn step(self, align_corners: bool) -> f64 {
        self.rounded(if align_corners {
            (self.input - 1) as f64 / (self.output - 1).max(1) as f64
        } else {
            self.step
        })
    }

    fn taps(self, mode: Interpolation, at: usize) -> Vec<Tap> {
        let centre = self.rounded(self.step(false) * (at as f64 + 0.5));
        let place = match mode {
            Interpolation::Nearest => {
                return vec![(self.rounded(self.step(false) * at as f64) as i64, 1.0)];
            }
            Interpolation::NearestExact => return vec![(centre as i64, 1.0)],
            Interpolation::Area => {
                let [at, input, output] = [at, self.input, self.output].map(|it| it as u64);
                let (start, end) = (at * input / output, ((at + 1) * input).div_ceil(output));
                return (start..end)
                    .map(|place| (place as i64, 1.0 / (end - start) as f64))
                    .collect();
            }
            Interpolation::Linear { align_corners } | Interpolation::Cubic { align_corners } => {
                self.rounded(if align_corners { self.step(true) * at as f64 } else { centre - 0.5 })
            }
        };
        if let Interpolation::Linear { .. } = mode {
            let place = place.max(0.0);
            return vec![(place as i64, 1.0 - place.fract()), (place as i64 + 1, place.fract())];
        }
        let first = place.floor() as i64 - 1;
        (first..first + 4).map(|tap| (tap, cubic(-0.75, (tap as f64 - place).abs()))).collect()
    }

    /// With the filter widened by the step, as Pillow does it.
    fn smooth_taps(self, mode: Interpolation, at: usize) -> Vec<Tap> {
        let (align_corners, reach, filter): (_, _, fn(f64) -> f64) = match mode {
            Interpolation::Linear { align_corners } => (align_corners, 1.0, |x| 1.0 - x),
            Interpolation::Cubic { align_corners } => (align_corners, 2.0, |x| cubic(-0.5, x)),
            _ => return self.taps(mode, at),
        };
        let step = self.step(align_corners);
        let (centre, width) = (step * (at as f64 + 0.5), step.max(1.0));
        let [start, end] = [-reach, reach]
            .map(|side| ((centre + side * width + 0.5) as i64).clamp(0, self.input as i64));
        let weight = |place: i64| filter(((place as f64 + 0.5 - centre).abs() / width).min(reach));
        let total: f64 = (start..end).map(weight).sum();
        (start..end).map(|place| (place, weight(place) / total)).collect()
    }
}

#[coracle_derive::ops]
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
        let (sizes, steps): (Dims, Vec<f64>) = match &resize.target {
            Target::Size(given) => {
                let sizes = sizes_for(OP, "size", given, plane.len(), 1)?;
                sizes.iter().zip(plane).map(|(&to, &from)| (to, from as f64 / to as f64)).unzip()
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
                pairs.map(|(&from, factor)| ((from as f64 * factor) as usize, 1.0 / factor)).unzip()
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
                (Interpolation::Nearest, 2, ratio @ (1.0 | 2.0)) => 1.0 / ratio,
                _ => steps[axis - 2],
            };
            let stretch =
                Stretch { input: ends[0], output: ends[1], step, is_f64: x.dtype() == DType::F64 };
            x.resampled(axis, (0..ends[1]).map(|at| (resize.taps)(stretch, mode, at)).collect())
        });
        resized?.cast_like(self)
    }

    /// The means of windows that cover the last two dimensions evenly, as many as `output_size`. A
    /// size of -1 is kept.
    pub fn adaptive_avg_pool2d(&self, output_size: impl Ints) -> Result<Self> {
        const OP: &str = "adaptive_avg_pool2d";
        let (plane, sizes) = self.adaptive_sizes(OP, &output_size)?;
        if sizes[..] == [1, 1] {
            return self.mean([-2, -1], true);
        }
        if plane.iter().zip(&sizes).all(|(from, to)| from.is_multiple_of(*to)) {
            return self.avg_pool2d(&PoolOptions::new([plane[0] / sizes[0], plane[1] / sizes[1]]));
        }
        let pooled = [1, 0].into_iter().try_fold(self.widened()?, |x, side| {
            let stretch =
                Stretch { input: plane[side], output: sizes[side], step: 0.0, is_f64: true };
            let window = |at| stretch.taps(Interpolation::Area, at);
            x.resampled(self.ndim() - 2 + side, (0..sizes[side]).map(window).collect())
        });
        pooled?.cast_like(self)
    }

    /// The sizes of its plane, and those of the result.
    pub(super) fn adaptive_sizes(
        &self,
        op: &'static str,
        output_size: &dyn Ints,
    ) -> Result<(&[usize], Dims)> {
        let (plane, mut given) = (self.plane(op, 2)?, collect(output_size));
        given.resize(given.len().max(2), given.first().copied().unwrap_or(-1));
        given
            .iter_mut()
            .zip(plane)
            .filter(|(size, _)| **size == -1)
            .for_each(|(size, &own)| *size = own as i64);
        Ok((plane, sizes_for(op, "output size", &given, 2, 0)?))
    }

    /// Weighted sums along a dimension, for a filter that [`interpolate`](Self::interpolate) lacks.
    /// Each position of the result lists the places that it reads, with their weights. A place outside
    /// the dimension is clamped. Integers stay exact if each result copies one place, with a weight of 1.
    pub fn resample(&self, dim: isize, results: Vec<Vec<(i64, f64)>>) -> Result<Self> {
        let axis = self.axis("resample", dim)?;
        require!(
            self.shape()[axis] > 0 && !results.iter().any(Vec::is_empty),
            "resample",
            "each result must read a place, and dimension {dim} of {self:?} must have one"
        );
        self.resampled(axis, results)
    }

    fn resampled(&self, axis: usize, results: Vec<Vec<Tap>>) -> Result<Self> {
        let (size, width) = (self.shape()[axis], results.iter().map(Vec::len).max().unwrap_or(1));
        // The pager cannot know that a lookup stays near its own place, and would pair every tile with
        // every shard. So a large plane goes in bands.
        let row_bytes = 4 * self.shape()[axis + 1..].iter().product::<usize>().max(1) as u64;
        let rows =
            (self.0.device.target().max_whole_bytes / 4 / row_bytes).min(u32::MAX.into()) as usize;
        if size.max(results.len() * width) <= rows || results.is_empty() {
            return self.resampled_band(axis, &results, width, 0);
        }
        let band = |results: &[Vec<Tap>]| {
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
        results: &[Vec<Tap>],
        width: usize,
        first: i64,
    ) -> Result<Self> {
        let last = self.shape()[axis] as i64 - 1;
        let tap = |taps: &[Tap], at: usize| taps.get(at).copied().unwrap_or((taps[0].0, 0.0));
        let all = results.iter().flat_map(|taps| (0..width).map(|at| tap(taps, at)));
        let (places, weights): (Vec<i32>, Vec<f64>) = all
            .map(|(place, weight)| (place.saturating_sub(first).clamp(0, last) as i32, weight))
            .unzip();
        let count = places.len();
        let picked =
            self.index_select(axis as isize, &Self::from_vec(places, count, &self.0.device)?)?;
        if width == 1 && weights.iter().all(|&it| it == 1.0) {
            return Ok(picked);
        }
        let weights = match self.dtype().is_computed_f64() {
            true => Self::from_vec(weights, count, self.device()),
            false => {
                Self::from_vec(weights.iter().map(|&it| it as f32).collect(), count, self.device())
            }
        }?
        .along(axis, self.ndim())?;
        let mut terms = picked.mul(&weights)?;
        if results.iter().any(|taps| taps.len() < width) {
            // A tap that only fills up a list must not turn an infinity into NaN.
            terms = weights.eq(0)?.where_cond(0, terms)?;
        }
        terms.unflatten(axis as isize, [results.len(), width])?.sum(axis + 1, false)
    }
}
