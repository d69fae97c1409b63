//! Convolution and pooling. ONNX may pad the two sides differently, which is then done first.

use super::{
    Call, Op,
    Rule::{Same, Several},
    call::along,
    op,
};
use crate::{
    ConvOptions, DType, PadMode, PoolOptions, Result, Tensor,
    onnx::{
        ElementType,
        value::{Value, shape_of, signed},
    },
};

macro_rules! window {
    ($more:literal) => {
        concat!(
            $more,
            " auto_pad:s=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:I pads:I strides:I"
        )
    };
}

pub(super) use window;

pub(super) const OPS: &[Op] = &[
    op("Conv", 1, "TTt", window!("kernel_shape:I group:i"), Same(convolve)),
    op(
        "ConvTranspose",
        1,
        "TTt",
        window!("kernel_shape:I group:i output_padding:I output_shape:I"),
        Same(spread),
    ),
    op(
        "MaxPool",
        1,
        "T",
        window!("!kernel_shape:I ceil_mode:i storage_order:i=0|1"),
        Several(max_pool),
    ),
    op(
        "AveragePool",
        1,
        "T",
        window!("!kernel_shape:I ceil_mode:i count_include_pad:i"),
        Same(average_pool),
    ),
    op("LpPool", 2, "T", window!("!kernel_shape:I ceil_mode:i p:i"), Same(norm_pool)),
    op("GlobalAveragePool", 1, "T", "", Same(|_, x| x.mean(plane_axes(&x)?, true))),
    op("GlobalMaxPool", 1, "T", "", Same(|_, x| x.amax(plane_axes(&x)?, true))),
    op(
        "GlobalLpPool",
        2,
        "T",
        "p:i",
        Same(|call, x| x.vector_norm(call.int("p", 2) as f64, plane_axes(&x)?, true)),
    ),
    op("Col2Im", 18, "THH", "dilations:I pads:I strides:I", Same(from_columns)),
];

fn plane_axes(x: &Tensor) -> Result<Vec<usize>> {
    ensure!(x.ndim() > 2, "{x:?} must have a batch, channels and a plane");
    Ok((2..x.ndim()).collect())
}

/// The window along one axis.
#[derive(Clone, Copy)]
struct Axis {
    size: i64,
    kernel: i64,
    stride: i64,
    dilation: i64,
    pads: [i64; 2],
}

struct Window(Vec<Axis>);

/// One number for each axis, from `least` to what cannot overflow.
fn setting(call: &Call<'_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let given = call.ints(name).map_or_else(|| vec![least; count], Into::into);
    let is_valid = given.len() == count && given.iter().all(|it| (least..1 << 30).contains(it));
    ensure!(is_valid, "its {name} are {given:?}, and must be {count} numbers of at least {least}");
    Ok(given)
}

/// The odd one goes to the end if the padding is `SAME_UPPER`.
fn halves(call: &Call<'_>, total: i64) -> [i64; 2] {
    let before = (total + i64::from(call.text("auto_pad", "") != "SAME_UPPER")) / 2;
    [before, total - before]
}

fn is_same(call: &Call<'_>) -> bool {
    call.text("auto_pad", "").starts_with("SAME")
}

impl Axis {
    fn span(self) -> i64 {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How far the last window reaches past the input. It must start before that ends.
    fn overhang(self, rounds_up: bool) -> i64 {
        let room = self.size + self.pads[0] + self.pads[1] - self.span();
        let steps = (room + if rounds_up { self.stride - 1 } else { 0 }).div_euclid(self.stride);
        let is_outside = rounds_up && steps * self.stride >= self.size + self.pads[0];
        (steps - i64::from(is_outside)) * self.stride + self.span() - self.pads[0] - self.size
    }
}

impl Window {
    fn new(call: &Call<'_>, weight: Option<&Tensor>) -> Result<Self> {
        let plane = signed(call.value(0).shape().get(2..).unwrap_or_default());
        let dims = plane.len();
        ensure!((1..=3).contains(&dims), "it takes a batch, channels and 1 to 3 more dimensions");
        let stated = setting(call, "kernel_shape", dims, 1)?;
        let kernel =
            weight.map_or(stated.clone(), |it| signed(it.shape().get(2..).unwrap_or_default()));
        let agrees =
            kernel.len() == dims && (kernel == stated || call.ints("kernel_shape").is_none());
        ensure!(agrees, "a kernel of {kernel:?} does not fit its input, or its kernel_shape");
        let (strides, dilations) =
            (setting(call, "strides", dims, 1)?, setting(call, "dilations", dims, 1)?);
        let pads = setting(call, "pads", 2 * dims, 0)?;
        let axis = |at: usize| {
            let (size, stride, pads) = (plane[at], strides[at], [pads[at], pads[at + dims]]);
            let axis = Axis { size, kernel: kernel[at], stride, dilation: dilations[at], pads };
            let needed = (size - 1) / stride * stride + axis.span() - size;
            if is_same(call) { Axis { pads: halves(call, needed.max(0)), ..axis } } else { axis }
        };
        Ok(Self((0..dims).map(axis).collect()))
    }

    fn each(&self, number: fn(&Axis) -> i64) -> Vec<i64> {
        self.0.iter().map(number).collect()
    }

    fn is_even(&self) -> bool {
        self.0.iter().all(|it| it.pads[0] == it.pads[1])
    }

    fn pad(&self, x: &Tensor, amounts: impl Fn(&Axis) -> [i64; 2], fill: f64) -> Result<Tensor> {
        x.pad(self.0.iter().rev().flat_map(amounts).collect::<Vec<_>>(), PadMode::Constant(fill))
    }

    fn convolve(
        &self,
        call: &Call<'_>,
        [x, weight]: [&Tensor; 2],
        padding: &[i64],
        transposed: bool,
    ) -> Result<Tensor> {
        let groups = usize::try_from(call.int("group", 1)).unwrap_or(0);
        let options = ConvOptions::default().groups(groups).padding(padding);
        let options =
            options.stride(self.each(|it| it.stride)).dilation(self.each(|it| it.dilation));
        let by_dims = match transposed {
            false => [Tensor::conv1d, Tensor::conv2d, Tensor::conv3d],
            true => [Tensor::conv_transpose1d, Tensor::conv_transpose2d, Tensor::conv_transpose3d],
        };
        by_dims[self.0.len() - 1](x, weight, None, &options)
    }

    /// The input as a pooling takes it, with the options for that.
    fn for_pooling(&self, call: &Call<'_>, x: &Tensor, fill: f64) -> Result<(Tensor, PoolOptions)> {
        let options = PoolOptions::new(self.each(|it| it.kernel)).stride(self.each(|it| it.stride));
        let (options, rounds_up) =
            (options.dilation(self.each(|it| it.dilation)), call.flag("ceil_mode"));
        if self.is_even() && self.0.iter().all(|it| it.pads[0] <= it.span() / 2) {
            return Ok((
                x.clone(),
                options.padding(self.each(|it| it.pads[0])).ceil_mode(rounds_up),
            ));
        }
        Ok((self.pad(x, |it| [it.pads[0], it.overhang(rounds_up)], fill)?, options))
    }

    fn sums(&self, call: &Call<'_>, x: &Tensor) -> Result<Tensor> {
        let (x, options) = self.for_pooling(call, x, 0.0)?;
        let pool = [Tensor::avg_pool1d, Tensor::avg_pool2d, Tensor::avg_pool3d][self.0.len() - 1];
        pool(&x, &options.divisor_override(1))
    }
}

fn with_bias(call: &Call<'_>, result: Tensor) -> Result<Tensor> {
    let Some(bias) = call.optional(2)? else { return Ok(result) };
    ensure!(bias.shape() == &result.shape()[1..2], "its bias {bias:?} does not fit {result:?}");
    result.add(along(&bias, 1, result.ndim())?)
}

pub(super) fn correlate(call: &Call<'_>, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let window = Window::new(call, Some(weight))?;
    match window.is_even() {
        true => window.convolve(call, [x, weight], &window.each(|it| it.pads[0]), false),
        false => window.convolve(call, [&window.pad(x, |it| it.pads, 0.0)?, weight], &[0], false),
    }
}

fn convolve(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    with_bias(call, correlate(call, &x, &call.stored(1)?)?)
}

/// The whole result is computed, and then cut or lengthened.
fn spread(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let weight = call.stored(1)?;
    let mut window = Window::new(call, Some(&weight))?;
    let (dims, whole) = (window.0.len(), window.convolve(call, [&x, &weight], &[0], true)?);
    let extras = setting(call, "output_padding", dims, 0)?;
    let asked =
        call.ints("output_shape").map(|_| setting(call, "output_shape", dims, 1)).transpose()?;
    for (at, axis) in window.0.iter_mut().enumerate() {
        let wanted =
            asked.as_ref().map(|it| it[at]).or(is_same(call).then_some(axis.size * axis.stride));
        if let Some(total) = wanted.map(|it| whole.shape()[2 + at] as i64 + extras[at] - it) {
            let [before, _] = halves(call, total.max(0));
            axis.pads = [before, total - before];
        }
        axis.pads = [-axis.pads[0], extras[at] - axis.pads[1]];
    }
    with_bias(call, window.pad(&whole, |it| it.pads, 0.0)?)
}

fn max_pool(call: &Call<'_>) -> Result<Vec<Value>> {
    let (window, x) = (Window::new(call, None)?, call.floats(0)?);
    let (padded, options) = window.for_pooling(call, &x, f64::NEG_INFINITY)?;
    let pools = [
        Tensor::max_pool1d_with_indices,
        Tensor::max_pool2d_with_indices,
        Tensor::max_pool3d_with_indices,
    ];
    let (largest, places) = pools[window.0.len() - 1](&padded, &options)?;
    if !call.wants(1) {
        return Ok(vec![call.like_first(&largest)?]);
    }
    // ONNX numbers the elements of the whole input, and may go through a plane by columns.
    let mut order: Vec<_> = (0..x.ndim()).collect();
    if call.flag("storage_order") {
        order[2..].reverse();
    }
    let numbers = Tensor::arange(x.numel(), call.device)?.reshape(x.permute(&order)?.shape())?;
    let (numbers, _) = window.for_pooling(call, &numbers.permute(&order)?, -1.0)?;
    let found =
        numbers.flatten(2, -1)?.gather(2, &places.flatten(2, -1)?)?.reshape(places.shape())?;
    Ok(vec![call.like_first(&largest)?, Value::of(ElementType::I64, &found)?])
}

fn average_pool(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let window = Window::new(call, None)?;
    let (sums, mut divisor) = (window.sums(call, &x)?, Tensor::ones((), x.dtype(), call.device)?);
    for (at, axis) in (2..).zip(&window.0) {
        let [before, after] = if call.flag("count_include_pad") { axis.pads } else { [0, 0] };
        let starts =
            Tensor::arange(sums.shape()[at], call.device)?.mul(axis.stride)?.sub(axis.pads[0])?;
        let taps = starts
            .unsqueeze(1)?
            .add(Tensor::arange(axis.kernel as usize, call.device)?.mul(axis.dilation)?)?;
        let is_inside = taps.ge(-before)?.logical_and(&taps.lt(axis.size + after)?)?;
        let counts = is_inside.to_dtype(DType::F32)?.sum(1, false)?;
        divisor = divisor.mul(along(&counts, at, x.ndim())?)?;
    }
    sums.div(divisor)
}

fn norm_pool(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let power = call.int("p", 2) as f64;
    Window::new(call, None)?.sums(call, &x.abs()?.pow(power)?)?.pow(power.recip())
}

/// Adds each tap of each window to the pixel that it lies on.
fn from_columns(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let (image, kernel) = (signed(&shape_of(&call.list(1))?), shape_of(&call.list(2))?);
    let dims = image.len();
    ensure!(
        kernel.len() == dims && !kernel.contains(&0),
        "a block of {kernel:?} does not fit an image of {image:?}"
    );
    let (strides, dilations) =
        (setting(call, "strides", dims, 1)?, setting(call, "dilations", dims, 1)?);
    let pads = setting(call, "pads", 2 * dims, 0)?;
    let padded =
        shape_of(&(0..dims).map(|at| image[at] + pads[at] + pads[at + dims]).collect::<Vec<_>>())?;
    let (pixels, taps) = (padded.iter().product::<usize>(), kernel.iter().product::<usize>());
    let mut places = Tensor::arange(pixels, call.device)?.reshape(&padded)?;
    for at in 0..dims {
        let span = (kernel[at] as i64 - 1) * dilations[at] + 1;
        let windows = places.unfold(at as isize, span as usize, strides[at] as usize)?;
        places = windows.slice(-1, 0, span, dilations[at] as usize)?;
    }
    let places = places.reshape((-1, taps))?.transpose(0, 1)?.flatten(0, 1)?;
    let fits =
        x.ndim() == 3 && x.shape()[1].is_multiple_of(taps) && x.shape()[2] * taps == places.numel();
    ensure!(fits, "{x:?} must be [N, C * {taps}, {}]", places.numel() / taps);
    let [batch, channels] = [x.shape()[0], x.shape()[1] / taps];
    let sums = Tensor::zeros([batch, channels, pixels], x.dtype(), call.device)?.index_add(
        2,
        &places,
        &x.reshape([batch, channels, places.numel()])?,
    )?;
    let cuts: Vec<_> = (0..dims).rev().flat_map(|at| [-pads[at], -pads[at + dims]]).collect();
    sums.reshape([&[batch, channels], &padded[..]].concat())?.pad(cuts, PadMode::Constant(0.0))
}
