//! Fourier transforms, windows and mel filters. ONNX keeps the parts of a complex number in a last axis.

use std::f64::consts::TAU;

use super::{
    Call, Op,
    Rule::{One, Same},
    op,
};
use crate::{
    Result, Tensor,
    fft::{self, Norm},
    onnx::{
        ElementType,
        known::Known,
        value::{Value, position},
    },
};

/// The host computes windows and filters.
const MAX_TABLE: usize = 1 << 24;
const WINDOW: &str = "output_datatype:e periodic:i";

pub(super) const OPS: &[Op] = &[
    op("DFT", 17, "Thh", "axis:i inverse:i onesided:i", Same(transform)),
    op("STFT", 17, "THsh", "onesided:i", Same(short_time)),
    op("HannWindow", 17, "H", WINDOW, One(|call| window(call, [0.5, 0.5, 0.0]))),
    op("HammingWindow", 17, "H", WINDOW, One(|call| window(call, [25.0 / 46.0, 21.0 / 46.0, 0.0]))),
    op("BlackmanWindow", 17, "H", WINDOW, One(|call| window(call, [0.42, 0.5, 0.08]))),
    op("MelWeightMatrix", 17, "HHHHH", "output_datatype:e", One(mel_filters)),
];

/// A length, if it is given.
fn length(call: &Call<'_>, at: usize) -> Result<Option<usize>> {
    let given = call.number(at)?;
    ensure!(given.is_none_or(|it| it >= 1.0), "its input {at} must be positive");
    Ok(given.map(|it| it as usize))
}

fn signal(x: &Tensor) -> Result<Tensor> {
    match x.shape() {
        [_, .., 1] => x.select(-1, 0),
        [_, .., 2] => x.view_as_complex(),
        _ => Err(refusal!("the last axis of {x:?} must hold one part of each number, or both")),
    }
}

fn transform(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let default = if call.context.opset < 20 { call.int("axis", 1) } else { -2 };
    let axis = position("axis", call.number(2)?.map_or(default, |it| it as i64), x.ndim())?;
    ensure!(axis + 1 < x.ndim(), "its last axis holds the parts, and cannot be transformed");
    let (x, len, dim) = (signal(&x)?, length(call, 1)?, axis as isize);
    match (call.flag("inverse"), call.flag("onesided")) {
        (false, false) if !x.dtype().is_complex() => {
            // Half the work, and the mirrored half is exactly that.
            let (half, len) =
                (fft::rfft(&x, len, dim, Norm::Backward)?, len.unwrap_or(x.shape()[axis]));
            let mirrored = half.narrow(dim, 1, (len - 1) / 2)?.flip(dim)?.conj()?;
            Tensor::cat(&[half, mirrored], dim)?.view_as_real()
        }
        (false, false) => fft::fft(&x, len, dim, Norm::Backward)?.view_as_real(),
        (false, true) => fft::rfft(&x, len, dim, Norm::Backward)?.view_as_real(),
        (true, false) => fft::ifft(&x, len, dim, Norm::Backward)?.view_as_real(),
        (true, true) => fft::irfft(&x, len, dim, Norm::Backward)?.unsqueeze(-1),
    }
}

fn short_time(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    // PyTorch's files leave out the axis of the parts.
    let x = if x.ndim() == 2 { x } else { signal(&x)? };
    let (window, step) = (call.optional(2)?, length(call, 1)?.unwrap_or(1));
    let len = length(call, 3)?.or(window.as_ref().map(Tensor::numel));
    let len = len.ok_or_else(|| refusal!("it needs a window or a frame_length"))?;
    ensure!(window.iter().all(|it| it.shape() == [len]), "its window must be {len} long");
    let frames = window.iter().try_fold(x.unfold(1, len, step)?, |frames, it| frames.mul(it))?;
    let transform = if call.int("onesided", 1) == 0 { fft::fft } else { fft::rfft };
    transform(&frames, None, -1, Norm::Backward)?.view_as_real()
}

fn table(call: &Call<'_>, shape: &[usize], number: impl Fn(usize) -> f64) -> Result<Value> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    ensure!(count <= MAX_TABLE, "{shape:?} has over {MAX_TABLE} elements");
    let element = call.element("output_datatype").unwrap_or(ElementType::F32);
    let numbers = (0..count).filter_map(|at| element.number(number(at).into()));
    Value::exactly(element, &Known::new(shape, numbers).tensor(element, call.device)?)
}

fn window(call: &Call<'_>, [mean, first, second]: [f64; 3]) -> Result<Value> {
    let len = length(call, 0)?.unwrap_or(1);
    let period = (len - usize::from(call.int("periodic", 1) == 0)) as f64;
    table(call, &[len], |at| {
        let angle = TAU * at as f64 / period;
        mean - first * libm::cos(angle) + second * libm::cos(2.0 * angle)
    })
}

/// Triangles whose corners are evenly spaced in mels, and rounded down to bins of the spectrum.
fn mel_filters(call: &Call<'_>) -> Result<Value> {
    let [filters, len, rate] = [0, 1, 2].map(|at| length(call, at).map(|it| it.unwrap_or(1)));
    let (filters, len, rate) = (filters?, len?, rate? as f64);
    let mels = |at| call.number(at).map(|it| 2595.0 * libm::log10(1.0 + it.unwrap_or(0.0) / 700.0));
    let (low, high) = (mels(3)?, mels(4)?);
    let corner = |at: usize| {
        let mel = low + (high - low) * at as f64 / (filters as f64 + 2.0);
        ((len as f64 + 1.0) * 700.0 * (libm::pow(10.0, mel / 2595.0) - 1.0) / rate).floor()
    };
    table(call, &[len / 2 + 1, filters], |at| {
        let (bin, [start, peak, end]) =
            ((at / filters) as f64, [0, 1, 2].map(|it| corner(at % filters + it)));
        match bin {
            _ if bin == peak => 1.0,
            _ if bin < peak => ((bin - start) / (peak - start)).max(0.0),
            _ => ((end - bin) / (end - peak)).max(0.0),
        }
    })
}
