//! The patches of an image, as a convolution sees them.

use super::{
    ConvOptions, Ints, Tensor,
    dims::{collect, sizes_for},
};
use crate::{Result, base::require, ir::graph::Window};

fn window_of(
    op: &'static str,
    plane: &[usize],
    kernel: &dyn Ints,
    options: &ConvOptions,
) -> Result<Window> {
    options.window(op, plane, &sizes_for(op, "kernel size", &collect(kernel), 2, 1)?, false)
}

#[coracle_derive::ops]
impl Tensor {
    /// PyTorch's `nn.functional.unfold`: from [N, C, H, W] to [N, C * KH * KW, patches]. N may be left out.
    pub fn im2col(&self, kernel_size: impl Ints, options: &ConvOptions) -> Result<Self> {
        const OP: &str = "im2col";
        let window = window_of(OP, self.plane(OP, 2)?, &kernel_size, options)?;
        let leading = &self.shape()[..self.ndim() - 2];
        let patches = self
            .reshaped(&[leading.iter().product(), window.inputs()])?
            .windows(&window, 0.into())?;
        patches.transpose(1, 2)?.unflatten(0, leading)?.flatten(-3, -2)
    }

    /// Adds up patches as [`im2col`](Self::im2col) gives them, into images of `output_size`.
    pub fn fold(
        &self,
        output_size: impl Ints,
        kernel_size: impl Ints,
        options: &ConvOptions,
    ) -> Result<Self> {
        const OP: &str = "fold";
        let plane = sizes_for(OP, "output size", &collect(&output_size), 2, 1)?;
        let window = window_of(OP, &plane, &kernel_size, options)?;
        let (taps, count) = (window.taps(), window.outputs());
        require!(
            matches!(self.ndim(), 2 | 3)
                && self.size(-2)?.is_multiple_of(taps)
                && self.size(-1)? == count,
            OP,
            "shape {:?} must be [N, C * {taps}, {count}], where N may be left out",
            self.shape()
        );
        let patches = self.unflatten(-2, [self.size(-2)? / taps, taps])?;
        let planes = patches.flatten(0, -3)?.transpose(1, 2)?.overlaid(&window)?;
        planes.reshaped(&[&patches.shape()[..self.ndim() - 1], &plane].concat())?.cast_like(self)
    }

    /// The largest element of each of some windows that cover the last two dimensions evenly. A size of -1 is kept.
    pub fn adaptive_max_pool2d(&self, output_size: impl Ints) -> Result<Self> {
        Ok(self.adaptive_max_pool2d_with_indices(output_size)?.0)
    }

    /// Also gives the place of each largest element in its flattened plane.
    pub fn adaptive_max_pool2d_with_indices(&self, output_size: impl Ints) -> Result<(Self, Self)> {
        let (plane, sizes) = self.adaptive_sizes("adaptive_max_pool2d", &output_size)?;
        // As [windows, taps]. A window that is shorter than the longest repeats its last position.
        let [rows, columns] = [0, 1].map(|side| {
            let (input, output) = (plane[side] as u64, sizes[side] as u64);
            let spans =
                (0..output).map(|at| at * input / output..((at + 1) * input).div_ceil(output));
            let longest = spans.clone().map(|it| it.end - it.start).max().unwrap_or(1);
            let places = spans.flat_map(|it| {
                (0..longest).map(move |tap| (it.start + tap).min(it.end - 1) as i32)
            });
            Self::from_vec(places.collect(), [sizes[side], longest as usize], self.device())
        });
        let rows = rows?.mul(plane[1] as i64)?.unsqueeze(1)?.unsqueeze(3)?;
        let places = rows.add(columns?.unsqueeze(1)?)?.flatten(2, 3)?;
        let (planes, last) = (self.flatten(-2, -1)?, self.ndim() - 2);
        let windows =
            planes.pick(last, &places.along(last, last + 1)?)?.unflatten(-1, places.shape())?;
        let (values, taps) = windows.max_dim(-1, true)?;
        Ok((
            values.squeeze(-1)?,
            places.broadcast(windows.shape()).pick(last + 2, &taps)?.squeeze(-1)?,
        ))
    }
}
