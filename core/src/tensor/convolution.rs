//! Convolution, as a matrix product with the patches of an image. The patches are never stored.

use super::{
    Ints, Tensor,
    autocast::of_product,
    dims::{collect, sizes_for},
    promote::promote,
};
use crate::{
    MatmulPrecision, Result,
    base::require,
    ir::graph::{Axis, Dims, Op, Patches, Window},
};

/// The settings of a convolution. Each takes one size for all dimensions, or one for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvOptions {
    stride: Dims<i64>,
    /// `None` keeps the input's size.
    padding: Option<Dims<i64>>,
    output_padding: Dims<i64>,
    dilation: Dims<i64>,
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let (zero, one) = (collect(&0), collect(&1));
        Self {
            stride: one.clone(),
            padding: Some(zero.clone()),
            output_padding: zero,
            dilation: one,
            groups: 1,
        }
    }
}

impl ConvOptions {
    /// How far the kernel moves for each result.
    pub fn stride(self, stride: impl Ints) -> Self {
        Self { stride: collect(&stride), ..self }
    }

    /// The zeros on both sides of the input.
    pub fn padding(self, padding: impl Ints) -> Self {
        Self { padding: Some(collect(&padding)), ..self }
    }

    /// PyTorch's `padding="same"`: the result has the input's size. The stride must be 1.
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// Lengthens the result of a transposed convolution at its end.
    pub fn output_padding(self, output_padding: impl Ints) -> Self {
        Self { output_padding: collect(&output_padding), ..self }
    }

    /// The distance between the kernel's taps.
    pub fn dilation(self, dilation: impl Ints) -> Self {
        Self { dilation: collect(&dilation), ..self }
    }

    /// Splits the channels into groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// A transposed convolution goes from the window's output to its input.
    pub(super) fn window(
        &self,
        op: &'static str,
        plane: &[usize],
        kernel: &[usize],
        transposed: bool,
    ) -> Result<Window> {
        let sizes = |name, given: &[i64], least| sizes_for(op, name, given, plane.len(), least);
        let (strides, dilations) =
            (sizes("stride", &self.stride, 1)?, sizes("dilation", &self.dilation, 1)?);
        let paddings = self.padding.as_ref().map(|it| sizes("padding", it, 0)).transpose()?;
        let extras = sizes("output padding", &self.output_padding, 0)?;
        let axis = |at: usize| {
            let (size, stride, dilation, extra) =
                (plane[at], strides[at], dilations[at], extras[at]);
            let axis = Axis {
                input: size,
                output: size,
                kernel: kernel[at],
                stride,
                padding: 0,
                dilation,
            };
            require!(
                extra < if transposed { stride.max(dilation) } else { 1 },
                op,
                "output padding is for transposed convolutions, and must be below the stride or the dilation"
            );
            let Some(padding) = paddings.as_ref().map(|it| it[at]) else {
                require!(
                    stride == 1 && !transposed,
                    op,
                    "same padding needs a stride of 1, and no transposing"
                );
                return Ok(Axis { padding: (axis.span() - 1) / 2, ..axis });
            };
            let other_size = match transposed {
                true => ((size - 1) * stride + axis.span() + extra).saturating_sub(2 * padding),
                false => (size + 2 * padding)
                    .checked_sub(axis.span())
                    .map_or(0, |room| room / stride + 1),
            };
            require!(
                other_size > 0,
                op,
                "a kernel of {kernel:?} on {plane:?} leaves no result at this padding and dilation"
            );
            let (input, output) = if transposed { (other_size, size) } else { (size, other_size) };
            Ok(Axis { input, output, padding, ..axis })
        };
        Window::of(op, &(0..plane.len()).map(axis).collect::<Result<Vec<_>>>()?)
    }
}

/// Three products of an input `x` [N, groups, C, inputs], a weight `w` [groups, F, C, taps] and an
/// output `y` [N, groups, F, outputs]. Each makes one of them from the other two, and its gradients
/// are the other two products.
#[derive(Clone, Copy)]
struct Products(Window, MatmulPrecision);

impl Products {
    /// `left` is [batch, groups, rows, depth], and `images` [batch, groups, images, channels * plane].
    fn convolve(
        self,
        left: &Tensor,
        images: &Tensor,
        columns: usize,
        [transposed, sums_positions]: [bool; 2],
    ) -> Result<Tensor> {
        let left = left.broadcast(&left.shape_with(0, images.shape()[0]));
        let shape = left.shape_with(3, columns);
        if left.numel() == 0 || images.numel() == 0 {
            return Tensor::zeros(&shape[..], images.dtype(), images.device());
        }
        let patches = Box::new(Patches { window: self.0, transposed, sums_positions });
        let op = Op::Convolve(patches, self.1);
        Tensor::compute("convolution", op, &[&left, images], &[], &shape, images.dtype())
    }

    fn one_image_each(tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().contiguous()?.flatten(2, 3)?.unsqueeze(2)
    }

    fn output(self, x: &Tensor, w: &Tensor) -> Result<Tensor> {
        // No kernel reads patches of f64 in place, so they are stored.
        if x.dtype().is_computed_f64() {
            let patches =
                x.flatten(0, 2)?.windows(&self.0, 0.into())?.unflatten(0, &x.shape()[..3])?;
            return w.flatten(2, 3)?.matmul(&patches.transpose(3, 4)?.flatten(2, 3)?);
        }
        let filters = w.detach().flatten(2, 3)?.unsqueeze(0)?;
        let y =
            self.convolve(&filters, &Self::one_image_each(x)?, self.0.outputs(), [false, false])?;
        let saved = [x.clone(), w.clone()];
        Ok(y.record(&[x, w], move |grad, of| {
            if of == 0 { self.input(grad, &saved[1]) } else { self.weight(&saved[0], grad) }
        }))
    }

    fn input(self, y: &Tensor, w: &Tensor) -> Result<Tensor> {
        if y.dtype().is_computed_f64() {
            let patches =
                w.flatten(2, 3)?.transpose(1, 2)?.matmul(y)?.unflatten(2, &w.shape()[2..])?;
            let planes = patches.transpose(3, 4)?.flatten(0, 2)?.overlaid(&self.0)?;
            return planes.unflatten(0, &patches.shape()[..3]);
        }
        let filters = w.detach().transpose(1, 2)?.flatten(2, 3)?.unsqueeze(0)?;
        let x =
            self.convolve(&filters, &Self::one_image_each(y)?, self.0.inputs(), [true, false])?;
        let saved = [y.clone(), w.clone()];
        Ok(x.record(&[y, w], move |grad, of| {
            if of == 0 { self.output(grad, &saved[1]) } else { self.weight(grad, &saved[0]) }
        }))
    }

    fn weight(self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let (&[count, groups, channels, _], filters) = (x.shape(), y.shape()[2]) else {
            unreachable!("it has four dimensions")
        };
        let shape = [groups, filters, channels, self.0.taps()];
        // Parts of the batch are summed apart, for parallelism, as far as their sums stay small.
        let most = (2 * y.numel() / shape.iter().product::<usize>().max(1)).clamp(1, count.max(1));
        let parts = (1..=most).rev().find(|&parts| count.is_multiple_of(parts)).unwrap_or(1);
        let in_parts = |it: Tensor| it.unflatten(0, [parts, count / parts]);
        let left = in_parts(y.detach())?.permuted(&[0, 2, 3, 1, 4]).flatten(3, 4)?;
        let images = in_parts(x.detach().contiguous()?)?.flatten(3, 4)?.transpose(1, 2)?;
        let w = self.convolve(&left, &images, channels * self.0.taps(), [false, true])?;
        let saved = [x.clone(), y.clone()];
        let w = w.sum(0, false)?.reshaped(&shape)?;
        Ok(w.record(&[x, y], move |grad, of| {
            if of == 0 { self.input(&saved[1], grad) } else { self.output(&saved[0], grad) }
        }))
    }
}

macro_rules! convolutions {
    ($($(#[$doc:meta])* $name:ident: $dims:literal, $transposed:literal;)*) => {$(
        $(#[$doc])*
        #[coracle_derive::ops]
        pub fn $name(&self, weight: &Self, bias: Option<&Self>, options: &ConvOptions) -> Result<Self> {
            self.convolution(stringify!($name), ($dims, $transposed), weight, bias, options)
        }
    )*};
}

impl Tensor {
    convolutions! {
        /// Convolves [N, C, L] with a weight [F, C / groups, K]. N may be left out.
        conv1d: 1, false;
        /// Convolves [N, C, H, W] with a weight [F, C / groups, KH, KW]. N may be left out.
        conv2d: 2, false;
        /// Convolves [N, C, D, H, W] with a weight [F, C / groups, KD, KH, KW]. N may be left out.
        conv3d: 3, false;
        /// The adjoint of [`conv1d`](Self::conv1d), with a weight [C, F / groups, K].
        conv_transpose1d: 1, true;
        /// The adjoint of [`conv2d`](Self::conv2d), with a weight [C, F / groups, KH, KW].
        conv_transpose2d: 2, true;
        /// The adjoint of [`conv3d`](Self::conv3d), with a weight [C, F / groups, KD, KH, KW].
        conv_transpose3d: 3, true;
    }

    pub(crate) fn convolution(
        &self,
        op: &'static str,
        (dims, transposed): (usize, bool),
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Result<Self> {
        let (plane, groups, given) = (self.plane(op, dims)?, options.groups, weight.shape());
        if self.ndim() == dims + 1 {
            return self
                .unsqueeze(0)?
                .convolution(op, (dims, transposed), weight, bias, options)?
                .squeeze(0);
        }
        let (count, channels) = (self.shape()[0], self.shape()[1]);
        require!(
            (given.len() == dims + 2 && !given[2..].contains(&0))
                && (groups > 0 && given[0].is_multiple_of(groups))
                && channels == if transposed { given[0] } else { given[1].saturating_mul(groups) },
            op,
            "the weight {given:?} does not fit the {channels} channels of input {:?} in {groups} groups",
            self.shape()
        );
        let window = options.window(op, plane, &given[2..], transposed)?;
        require!(!weight.dtype().is_complex(), op, "it does not take c64");
        let (x, w) = (self.as_factor()?, weight.as_factor()?);
        let products =
            Products(window, self.device().matmul_precision().of([x.dtype(), w.dtype()]));
        let x = x.to_dtype(promote(x.dtype(), w.dtype()).widened())?.reshaped(&[
            count,
            groups,
            channels / groups,
            plane.iter().product(),
        ])?;
        let w = w.to_dtype(x.dtype())?.reshaped(&[
            groups,
            given[0] / groups,
            given[1],
            window.taps(),
        ])?;
        let (result, plane) = match transposed {
            true => {
                (products.input(&x, &w)?, window.0[3 - dims..].iter().map(|it| it.input).collect())
            }
            false => (products.output(&x, &w)?, window.output_shape(dims)),
        };
        let result = result.flatten(1, 2)?.unflatten(2, &plane[..])?;
        let result =
            if bias.is_some() { result.add(result.per_channel(op, bias, 0)?)? } else { result };
        result.to_dtype(of_product(promote(self.dtype(), weight.dtype())))
    }
}
