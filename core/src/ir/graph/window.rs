//! The geometry of convolution and pooling.

use std::ops::Range;

/// How a window slides along one dimension. At position `p`, tap `t` lies on the input's place
/// `p * stride + t * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub input: usize,
    /// The number of positions.
    pub output: usize,
    /// The number of taps.
    pub kernel: usize,
    pub stride: usize,
    /// Before the start. That after the end follows from `output`.
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    pub const NONE: Self =
        Self { input: 1, output: 1, kernel: 1, stride: 1, padding: 0, dilation: 1 };

    /// From the first tap to the last.
    pub fn span(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// It may lie in the padding.
    pub fn place(self, position: usize, tap: usize) -> isize {
        (position * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The positions at which a tap lies on the input.
    pub fn positions_inside(self, tap: usize) -> Range<usize> {
        let [start, end] = [0, self.input].map(|place| {
            let distance = (place + self.padding).saturating_sub(tap * self.dilation);
            distance.div_ceil(self.stride).min(self.output)
        });
        start..end
    }

    /// The taps that lie on the input at a position.
    pub fn taps_inside(self, position: usize) -> Range<usize> {
        let swapped =
            Self { output: self.kernel, stride: self.dilation, dilation: self.stride, ..self };
        swapped.positions_inside(position)
    }
}

/// Outermost first. With fewer than three dimensions, the first axes are [`Axis::NONE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window(pub [Axis; 3]);

impl Window {
    /// The elements of one input plane.
    pub fn inputs(&self) -> usize {
        self.0.iter().map(|axis| axis.input).product()
    }

    pub fn outputs(&self) -> usize {
        self.0.iter().map(|axis| axis.output).product()
    }

    pub fn taps(&self) -> usize {
        self.0.iter().map(|axis| axis.kernel).product()
    }
}

/// The matrix of an image's patches, which is never stored. One side is the channels and taps, and
/// the other the images and positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Patches {
    pub window: Window,
    /// The image has the window's output size, and each place of the input size gets a patch.
    pub transposed: bool,
    /// The product sums over positions, as for the gradient of a weight, and not over taps.
    pub sums_positions: bool,
}
