//! `Resize`. The host works out which places each result reads, one axis at a time.

use super::{
    Call, Op,
    Rule::Same,
    call::{along, axes},
    op,
};
use crate::{
    Result, Tensor,
    onnx::{ElementType, known::Known, value::shape_of},
};

/// The host lists the places of every result along an axis.
const MAX_SIZE: usize = 1 << 22;

pub(super) const OPS: &[Op] = &[op(
    "Resize",
    11,
    "Thhh",
    "antialias:i axes:I cubic_coeff_a:f exclude_outside:i extrapolation_value:f mode:s=nearest|linear|cubic \
     keep_aspect_ratio_policy:s=stretch|not_larger|not_smaller \
     nearest_mode:s=round_prefer_floor|round_prefer_ceil|floor|ceil \
     coordinate_transformation_mode:s=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|\
     asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize",
    Same(resize),
)];

struct Axis {
    input: usize,
    output: usize,
    /// The result's length before it is rounded. The scale is this over the input's.
    exact: f64,
    /// The part that is cropped, as shares of the input.
    region: [f64; 2],
}

impl Axis {
    /// Where in the input a result lies.
    fn place(&self, call: &Call<'_>, at: f64) -> f64 {
        let (input, exact, [start, end]) = (self.input as f64, self.exact, self.region);
        // A scale is an f32, and only in f32 is 1 over 0.2 a whole 5.
        let keeps_bits =
            call.value(0).element == ElementType::F64 && call.text("mode", "nearest") != "nearest";
        let unscaled = |it: f64| {
            if keeps_bits { it * input / exact } else { f64::from((it * input / exact) as f32) }
        };
        let centre = unscaled(at + 0.5);
        // ONNX's tests shrink to the length before rounding, which PyTorch does not mean.
        let shrinks_exactly = exact < input && !call.context.is_from_pytorch;
        let corner = if shrinks_exactly { exact } else { self.output as f64 } - 1.0;
        match call.text("coordinate_transformation_mode", "") {
            "asymmetric" => unscaled(at),
            "align_corners" | "pytorch_half_pixel" if self.output == 1 => 0.0,
            "align_corners" => at * (input - 1.0) / corner,
            "half_pixel_symmetric" => {
                input / 2.0 * (1.0 - self.output as f64 / exact) + centre - 0.5
            }
            "tf_half_pixel_for_nn" => centre,
            "tf_crop_and_resize" if self.output == 1 => (start + end) / 2.0 * (input - 1.0),
            "tf_crop_and_resize" => (start + at * (end - start) / (exact - 1.0)) * (input - 1.0),
            _ => centre - 0.5,
        }
    }

    fn taps(&self, call: &Call<'_>, place: f64) -> Vec<(i64, f64)> {
        let (mode, a) = (call.text("mode", "nearest"), call.float("cubic_coeff_a", -0.75));
        let place = place.clamp(-1.0, self.input as f64);
        if mode == "nearest" {
            let nearest = match call.text("nearest_mode", "") {
                "floor" => place.floor(),
                "ceil" => place.ceil(),
                "round_prefer_ceil" => (place + 0.5).floor(),
                _ => (place - 0.5).ceil(),
            };
            return vec![(nearest as i64, 1.0)];
        }
        let weight = |x: f64| match mode {
            "linear" => (1.0 - x).max(0.0),
            _ if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            _ => a * (x - 1.0) * (x - 2.0).min(0.0).powi(2),
        };
        let widening =
            if call.flag("antialias") { (self.input as f64 / self.exact).max(1.0) } else { 1.0 };
        let reach = widening * if mode == "linear" { 1.0 } else { 2.0 };
        let counts = |&(tap, weight): &(i64, f64)| {
            weight != 0.0
                && (!call.flag("exclude_outside") || (0..self.input as i64).contains(&tap))
        };
        let all = (place - reach).floor() as i64..=(place + reach).ceil() as i64;
        let taps: Vec<_> = all
            .map(|it| (it, weight((it as f64 - place).abs() / widening)))
            .filter(counts)
            .collect();
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        match taps.is_empty() {
            true => vec![(place as i64, 1.0)],
            false => taps.into_iter().map(|(tap, weight)| (tap, weight / total)).collect(),
        }
    }
}

/// The exact length along each axis, and the rounded one.
fn lengths(call: &Call<'_>, inputs: &[usize]) -> Result<Vec<(f64, i64)>> {
    let (scales, sizes) = (call.known(2).map(Known::floats).unwrap_or_default(), call.list(3));
    let count = inputs.len();
    ensure!(
        [[count, 0], [0, count]].contains(&[scales.len(), sizes.len()]),
        "it takes {count} scales or {count} sizes"
    );
    let inputs = inputs.iter().map(|&it| it as f64);
    if sizes.is_empty() {
        // In f32, 0.7 of 10 is 7.
        return Ok(inputs
            .zip(scales)
            .map(|(size, by)| (size * by, (size as f32 * by as f32) as i64))
            .collect());
    }
    let ratios = inputs.clone().zip(&sizes).map(|(from, &to)| to as f64 / from);
    let scale = match call.text("keep_aspect_ratio_policy", "") {
        "not_larger" => ratios.fold(f64::INFINITY, f64::min),
        "not_smaller" => ratios.fold(0.0, f64::max),
        _ => return Ok(sizes.iter().map(|&it| (it as f64, it)).collect()),
    };
    Ok(inputs.map(|size| (size * scale, (size * scale + 0.5) as i64)).collect())
}

fn resize(call: &Call<'_>, mut x: Tensor) -> Result<Tensor> {
    let (rank, mode) = (x.ndim(), call.text("coordinate_transformation_mode", ""));
    let named = call.ints("axes").map_or_else(|| Ok((0..rank).collect()), |it| axes(it, rank))?;
    let inputs: Vec<_> = named.iter().map(|&it| x.shape()[it]).collect();
    let (exact, outputs): (Vec<_>, Vec<_>) = lengths(call, &inputs)?.into_iter().unzip();
    let (outputs, crops) = (shape_of(&outputs)?, mode == "tf_crop_and_resize");
    let regions = call.known(1).map(Known::floats).unwrap_or_default();
    ensure!(!crops || regions.len() == 2 * named.len(), "its roi needs two numbers for each axis");

    let mut outside = Vec::new();
    for (at, &dim) in named.iter().enumerate().rev() {
        let region = if crops { [regions[at], regions[at + named.len()]] } else { [0.0, 1.0] };
        let axis = Axis { input: inputs[at], output: outputs[at], exact: exact[at], region };
        ensure!(region[0] <= region[1], "a roi that runs backwards is not supported");
        if axis.exact == axis.input as f64 && region == [0.0, 1.0] && mode != "tf_half_pixel_for_nn"
        {
            continue;
        }
        ensure!(
            (1..=MAX_SIZE).contains(&axis.input) && axis.output <= MAX_SIZE,
            "it resizes from 1 to {MAX_SIZE} elements along an axis, not {inputs:?} to {outputs:?}"
        );
        let places: Vec<_> = (0..axis.output).map(|it| axis.place(call, it as f64)).collect();
        x = x.resample(dim as isize, places.iter().map(|&it| axis.taps(call, it)).collect())?;
        if crops {
            let flags = places.iter().map(|it| !(0.0..=(axis.input - 1) as f64).contains(it));
            outside.push(along(
                &Tensor::from_vec(flags.collect(), axis.output, call.device)?,
                dim,
                rank,
            )?);
        }
    }
    outside
        .iter()
        .try_fold(x, |x, mask| x.masked_fill(mask, call.float("extrapolation_value", 0.0)))
}
