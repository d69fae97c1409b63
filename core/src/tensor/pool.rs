//! Pooling.

use super::{
    Ints, Tensor,
    dims::{collect, sizes_for},
    scatter::Bins,
};
use crate::{
    DType, Result, Scalar,
    base::require,
    ir::graph::{Axis, Dims, Fold, Routine, Window},
};

/// The settings of a pooling. Each takes one size for all dimensions, or one for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    kernel_size: Dims<i64>,
    stride: Dims<i64>,
    padding: Dims<i64>,
    dilation: Dims<i64>,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Option<i32>,
}

impl PoolOptions {
    /// Windows of this size that follow one another.
    pub fn new(kernel_size: impl Ints) -> Self {
        Self {
            kernel_size: collect(&kernel_size),
            stride: collect(&kernel_size),
            padding: collect(&0),
            dilation: collect(&1),
            ceil_mode: false,
            count_include_pad: true,
            divisor_override: None,
        }
    }

    /// How far the window moves for each result.
    pub fn stride(self, stride: impl Ints) -> Self {
        Self { stride: collect(&stride), ..self }
    }

    /// On both sides of the input; at most half the window.
    pub fn padding(self, padding: impl Ints) -> Self {
        Self { padding: collect(&padding), ..self }
    }

    /// The distance between the window's taps.
    pub fn dilation(self, dilation: impl Ints) -> Self {
        Self { dilation: collect(&dilation), ..self }
    }

    /// Keeps a last window that reaches past the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// What an average divides by, in place of the count.
    pub fn divisor_override(self, divisor: i32) -> Self {
        Self { divisor_override: Some(divisor), ..self }
    }

    fn window(&self, op: &'static str, plane: &[usize]) -> Result<Window> {
        let sizes = |name, given: &[i64], least| sizes_for(op, name, given, plane.len(), least);
        let (kernels, strides) =
            (sizes("kernel size", &self.kernel_size, 1)?, sizes("stride", &self.stride, 1)?);
        let (paddings, dilations) =
            (sizes("padding", &self.padding, 0)?, sizes("dilation", &self.dilation, 1)?);
        let axis = |at: usize| {
            let (input, stride, padding) = (plane[at], strides[at], paddings[at]);
            let axis = Axis {
                input,
                output: 0,
                kernel: kernels[at],
                stride,
                padding,
                dilation: dilations[at],
            };
            require!(
                padding <= axis.span() / 2,
                op,
                "a padding of {padding} is more than half the window"
            );
            let room = input + 2 * padding + if self.ceil_mode { stride - 1 } else { 0 };
            require!(room >= axis.span(), op, "a window of {kernels:?} does not fit in {plane:?}");
            let output = (room - axis.span()) / stride + 1;
            // The last window must start before the padding at the end.
            let is_outside = self.ceil_mode && (output - 1) * stride >= input + padding;
            Ok(Axis { output: output - usize::from(is_outside), ..axis })
        };
        Window::of(op, &(0..plane.len()).map(axis).collect::<Result<Vec<_>>>()?)
    }
}

macro_rules! poolings {
    ($($dims:literal: $max:ident, $with_indices:ident, $average:ident;)*) => {$(
        #[doc = concat!("The largest element of each window over the last ", $dims, " dimensions.")]
        #[coracle_derive::ops]
        pub fn $max(&self, options: &PoolOptions) -> Result<Self> {
            Ok(self.max_pool(stringify!($max), $dims, options)?.0)
        }

        /// Also gives the place of each largest element in its flattened plane.
        #[coracle_derive::ops]
        pub fn $with_indices(&self, options: &PoolOptions) -> Result<(Self, Self)> {
            self.max_pool(stringify!($max), $dims, options)
        }

        #[doc = concat!("The mean of each window over the last ", $dims, " dimensions.")]
        #[coracle_derive::ops]
        pub fn $average(&self, options: &PoolOptions) -> Result<Self> {
            self.avg_pool(stringify!($average), $dims, options)
        }
    )*};
}

impl Tensor {
    poolings! {
        1: max_pool1d, max_pool1d_with_indices, avg_pool1d;
        2: max_pool2d, max_pool2d_with_indices, avg_pool2d;
        3: max_pool3d, max_pool3d_with_indices, avg_pool3d;
    }

    /// As [planes, elements], with the window and the result's shape.
    fn for_pooling(
        &self,
        op: &'static str,
        dims: usize,
        options: &PoolOptions,
    ) -> Result<(Self, Window, Dims)> {
        let window = options.window(op, self.plane(op, dims)?)?;
        let leading = &self.shape()[..self.ndim() - dims];
        let planes = self.widened()?.reshaped(&[leading.iter().product(), window.inputs()])?;
        Ok((planes, window, leading.iter().copied().chain(window.output_shape(dims)).collect()))
    }

    fn has_pool_kernel(&self, window: &Window) -> bool {
        let is_never_empty = |axis: &Axis| {
            axis.dilation == 1 || (0..axis.output).all(|at| !axis.taps_inside(at).is_empty())
        };
        let target = self.0.device.target();
        (target.fusion && self.dtype() != DType::F64)
            && window.taps() <= target.max_serial_steps
            && window.0.iter().all(is_never_empty)
    }

    /// From [planes, elements] to [planes, positions, taps]. Poolings are defined by it.
    pub(super) fn windows(&self, window: &Window, fill: Scalar) -> Result<Self> {
        let margins = window.0.map(|it| {
            [
                it.padding as i64,
                (it.place(it.output - 1, it.kernel - 1) + 1 - it.input as isize) as i64,
            ]
        });
        let planes = self.unflatten(1, window.0.map(|it| it.input))?;
        let mut windows = planes.padded(&[&[[0, 0]], &margins[..]].concat(), fill)?;
        for (dim, axis) in (1..).zip(window.0) {
            windows = windows.unfold(dim, axis.span(), axis.stride)?.slice(
                -1,
                0,
                i64::MAX,
                axis.dilation,
            )?;
        }
        windows.reshaped(&[self.shape()[0], window.outputs(), window.taps()])
    }

    /// The adjoint of [`Self::windows`]: each element gets the sum of the taps that show it.
    pub(super) fn overlaid(&self, window: &Window) -> Result<Self> {
        // The padding goes to one more place, which is then dropped.
        let spare = window.inputs();
        let places = Self::arange(spare, self.device())?
            .unsqueeze(0)?
            .windows(window, (spare as i64).into())?;
        let bins = Bins::new(&places.flatten(1, 2)?, 1, spare + 1)?;
        Ok(bins.fold(Fold::Sum, &self.flatten(1, 2)?)?.sliced(1, 0, spare, 1))
    }

    fn max_pool(
        &self,
        op: &'static str,
        dims: usize,
        options: &PoolOptions,
    ) -> Result<(Self, Self)> {
        let (planes, window, shape) = self.for_pooling(op, dims, options)?;
        let (values, places) = if self.has_pool_kernel(&window) {
            let routine = Routine::Pool { window, finds_largest: true };
            let planes = planes.contiguous()?;
            let places = Self::routine(
                op,
                routine,
                &[&planes],
                &planes.shape_with(1, window.outputs()),
                DType::I32,
            )?;
            (planes.pool(window, Some(&places))?, places)
        } else {
            let (values, taps) =
                planes.windows(&window, f32::NEG_INFINITY.into())?.max_dim(2, true)?;
            let places = Self::positions(planes.shape(), 1, &self.0.device)?
                .windows(&window, (-1).into())?;
            (values, places.pick(2, &taps)?)
        };
        Ok((values.cast_like(self)?.reshaped(&shape)?, places.reshaped(&shape)?))
    }

    fn avg_pool(&self, op: &'static str, dims: usize, options: &PoolOptions) -> Result<Self> {
        let (planes, window, shape) = self.for_pooling(op, dims, options)?;
        require!(options.divisor_override != Some(0), op, "the divisor must not be zero");
        let sums = match self.has_pool_kernel(&window) {
            true => planes.pool(window, None)?,
            false => planes.windows(&window, 0.into())?.sum(2, false)?,
        };
        let mut divisor =
            Self::full((), options.divisor_override.unwrap_or(1), sums.dtype(), &self.0.device)?;
        for (at, &axis) in
            window.0[3 - dims..].iter().enumerate().filter(|_| options.divisor_override.is_none())
        {
            let with_padding = Axis { input: axis.input + 2 * axis.padding, padding: 0, ..axis };
            let axis = if options.count_include_pad { with_padding } else { axis };
            let counts = (0..axis.output).map(|position| axis.taps_inside(position).len() as f32);
            divisor = divisor.mul(
                Self::from_vec(counts.collect(), axis.output, &self.0.device)?.along(at, dims)?,
            )?;
        }
        sums.reshaped(&shape)?.div(divisor)?.cast_like(self)
    }

    /// For each window of [planes, elements], the element at its place, or with no places the sum.
    fn pool(&self, window: Window, places: Option<&Self>) -> Result<Self> {
        let pooled = match places {
            Some(places) => self.pick(1, places)?,
            None => {
                let routine = Routine::Pool { window, finds_largest: false };
                Self::routine(
                    "pool",
                    routine,
                    &[self],
                    &self.shape_with(1, window.outputs()),
                    DType::F32,
                )?
            }
        };
        let places = places.cloned();
        Ok(pooled.record(&[self], move |grad, _| grad.unpool(window, places.as_ref())))
    }

    /// The adjoint of [`Self::pool`].
    fn unpool(&self, window: Window, places: Option<&Self>) -> Result<Self> {
        let operands: Vec<_> = [self].into_iter().chain(places).collect();
        let shape = self.shape_with(1, window.inputs());
        let spread =
            Self::routine("unpool", Routine::Unpool(window), &operands, &shape, DType::F32)?;
        let places = places.cloned();
        Ok(spread.record(&[self], move |grad, _| grad.pool(window, places.as_ref())))
    }
}
