//! Sampling an image at the points of a grid.

use super::{Call, Op, Rule::Same, op};
use crate::{Result, SampleMode, SampleOptions, SamplePadding, Tensor, onnx::value::shape_of};

pub(super) const OPS: &[Op] = &[
    op(
        "AffineGrid",
        20,
        "TH",
        "align_corners:i",
        Same(|call, maps| maps.affine_grid(shape_of(&call.list(1))?, call.flag("align_corners"))),
    ),
    op(
        "GridSample",
        16,
        "TT",
        "align_corners:i mode:s=nearest|linear|bilinear|cubic|bicubic padding_mode:s=zeros|border|reflection",
        Same(sample),
    ),
];

fn sample(call: &Call<'_>, image: Tensor) -> Result<Tensor> {
    let mode = match call.text("mode", "linear") {
        "nearest" => SampleMode::Nearest,
        "cubic" | "bicubic" => SampleMode::Cubic,
        _ => SampleMode::Linear,
    };
    let padding = match call.text("padding_mode", "zeros") {
        "border" => SamplePadding::Border,
        "reflection" => SamplePadding::Reflection,
        _ => SamplePadding::Zeros,
    };
    let options = SampleOptions::default().mode(mode).padding(padding);
    image.grid_sample(&call.tensor(1)?, options.align_corners(call.flag("align_corners")))
}
