//! Sampling an image at the points of a grid, whose coordinates go from -1 to 1.

use super::{Call, Op, Rule::Same, call, op};
use crate::{DType, Result, Tensor, onnx::value::shape_of};

pub(super) const OPS: &[Op] = &[
    op("AffineGrid", 20, "TH", "align_corners:i", Same(affine)),
    op(
        "GridSample",
        16,
        "TT",
        "align_corners:i mode:s=nearest|linear|bilinear|cubic|bicubic padding_mode:s=zeros|border|reflection",
        Same(sample),
    ),
];

/// The parameter of the cubic kernel.
const A: f64 = -0.75;

fn affine(call: &Call<'_>, matrices: Tensor) -> Result<Tensor> {
    let shape = shape_of(&call.list(1))?;
    ensure!((4..=5).contains(&shape.len()), "its size must have 4 or 5 numbers");
    let plane = &shape[2..];
    ensure!(
        matrices.shape() == [shape[0], plane.len(), plane.len() + 1],
        "{matrices:?} does not fit the size {shape:?}"
    );
    let mut coordinates = Vec::new();
    for (axis, &size) in plane.iter().enumerate().rev() {
        let end = if call.flag("align_corners") { 1.0 } else { 1.0 - 1.0 / size as f64 };
        let line = Tensor::linspace(-end, end, size, call.device)?;
        coordinates.push(call::along(&line, axis, plane.len())?.expand(plane)?);
    }
    coordinates.push(Tensor::ones(plane, DType::F32, call.device)?);
    Tensor::stack(&coordinates, -1)?
        .flatten(0, -2)?
        .matmul(&matrices.transpose(1, 2)?)?
        .unflatten(1, plane)
}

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
struct Axis<'a> {
    call: &'a Call<'a>,
    size: f64,
    /// Where -1 and 1 lie.
    ends: [f64; 2],
}

impl<'a> Axis<'a> {
    fn new(call: &'a Call<'a>, size: usize) -> Self {
        let (size, margin) = (size as f64, if call.flag("align_corners") { 0.0 } else { 0.5 });
        Self { call, size, ends: [-margin, size - 1.0 + margin] }
    }

    fn padding(&self) -> &str {
        self.call.text("padding_mode", "zeros")
    }

    fn reflected(&self, places: &Tensor) -> Result<Tensor> {
        let [low, high] = self.ends;
        if self.padding() != "reflection" || low == high {
            return Ok(places.clone());
        }
        let span = high - low;
        places.sub(low)?.remainder(2.0 * span)?.sub(span)?.abs()?.neg()?.add(high)
    }

    fn taps(&self, coordinates: &Tensor) -> Result<Vec<Tap>> {
        let [low, high] = self.ends;
        let mut places = coordinates.add(1)?.mul((high - low) / 2.0)?.add(low)?;
        if self.padding() != "reflection" {
            // Further out nothing changes, but that f32 no longer tells neighbours apart.
            places = places.clamp(-3, self.size + 2.0)?;
        }
        let (before, mode) = (places.floor()?, self.call.text("mode", "linear"));
        let tap = |offset: i32| {
            let pixel = if mode == "nearest" { places.round()? } else { before.add(offset)? };
            let distance = places.sub(&pixel)?.abs()?;
            let weight = match mode {
                "nearest" => distance.ones_like(),
                "linear" | "bilinear" => distance.rsub(1)?,
                _ if (0..=1).contains(&offset) => {
                    distance.mul(A + 2.0)?.sub(A + 3.0)?.mul(distance.square()?)?.add(1)?
                }
                _ => distance.sub(5)?.mul(&distance)?.add(8)?.mul(&distance)?.sub(4)?.mul(A)?,
            };
            let inside =
                self.reflected(&pixel)?.nan_to_num(0.0, None, None)?.clamp(0, self.size - 1.0)?;
            let counts = inside.eq(if self.padding() == "zeros" { &pixel } else { &inside })?;
            Ok(Tap { index: inside.to_dtype(DType::I32)?, weight, counts })
        };
        match mode {
            "nearest" => 0..=0,
            "linear" | "bilinear" => 0..=1,
            _ => -1..=2,
        }
        .map(tap)
        .collect()
    }
}

fn sample(call: &Call<'_>, image: Tensor) -> Result<Tensor> {
    let (grid, rank) = (call.tensor(1)?, image.ndim());
    let fits = (3..=5).contains(&rank)
        && grid.ndim() == rank
        && [grid.shape()[0], grid.shape()[rank - 1]] == [image.shape()[0], rank - 2];
    ensure!(fits, "the grid {grid:?} does not fit the image {image:?}");
    let points = grid.flatten(1, -2)?.unsqueeze(1)?;
    // A point's coordinates are in the reverse order of the axes.
    let along = |axis: usize| {
        Axis::new(call, image.shape()[axis]).taps(&points.select(3, (rank - 1 - axis) as isize)?)
    };
    let mut taps = along(2)?;
    for axis in 3..rank {
        let inner = along(axis)?;
        let pairs = taps.iter().flat_map(|outer| inner.iter().map(move |it| (outer, it)));
        taps = pairs
            .map(|(outer, it)| outer.across(it, image.shape()[axis]))
            .collect::<Result<_>>()?;
    }
    let (pixels, zero) = (image.flatten(2, -1)?, Tensor::zeros((), DType::F32, call.device)?);
    let sum = taps.iter().try_fold(zero, |sum, Tap { index, weight, counts }| {
        sum.add(counts.where_cond(pixels.take_along_dim(index, 2)?, 0)?.mul(weight)?)
    })?;
    sum.unflatten(2, &grid.shape()[1..rank - 1])
}
