//! Fourier transforms, windows and mel filters. ONNX keeps the parts of a complex number in a last axis.

use std::f64::consts::TAU;

use super::{
    Call, Op,
    Rule::{One, Same},
    op,
};
use crate::{
    DType, Device, Result, Tensor,
    fft::{self, Norm},
    onnx::{
        ElementType,
        known::Known,
        value::{Value, position},
    },
};

/// The host computes windows, filters and the matrices of transforms.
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

fn transform(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let default = if call.context.opset < 20 { call.int("axis", 1) } else { -2 };
    let axis = position("axis", call.number(2)?.map_or(default, |it| it as i64), x.ndim())?;
    ensure!(axis + 1 < x.ndim(), "its last axis holds the parts, and cannot be transformed");
    let (is_inverse, is_onesided, size) =
        (call.flag("inverse"), call.flag("onesided"), x.shape()[axis]);
    let usual = if is_inverse && is_onesided { 2 * size.saturating_sub(1) } else { size };
    let transform = Transform { len: length(call, 1)?.unwrap_or(usual), is_inverse, is_onesided };
    transform.of(&x.transpose(axis as isize, -2)?)?.transpose(axis as isize, -2)
}

fn short_time(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    // PyTorch's files leave out the axis of the parts.
    let x = if x.ndim() == 2 { x.unsqueeze(2)? } else { x };
    let (window, step) = (call.optional(2)?, length(call, 1)?.unwrap_or(1));
    let len = length(call, 3)?.or(window.as_ref().map(Tensor::numel));
    let len = len.ok_or_else(|| refusal!("it needs a window or a frame_length"))?;
    ensure!(window.iter().all(|it| it.shape() == [len]), "its window must be {len} long");
    let frames = window.iter().try_fold(x.unfold(1, len, step)?, |frames, it| frames.mul(it))?;
    Transform { len, is_inverse: false, is_onesided: call.int("onesided", 1) != 0 }
        .of(&frames.transpose(-2, -1)?)
}

#[derive(Clone, Copy)]
struct Transform {
    len: usize,
    is_inverse: bool,
    is_onesided: bool,
}

impl Transform {
    /// The last two axes are the signal and the parts of its numbers.
    fn of(self, x: &Tensor) -> Result<Tensor> {
        let (Self { len, is_inverse, is_onesided }, parts) = (self, x.size(-1)?);
        ensure!(
            len > 0 && (1..=2).contains(&parts),
            "{x:?} must be signals, with one part of each number or both"
        );
        ensure!(
            parts == 1 || is_inverse || !is_onesided,
            "a complex signal has no one-sided spectrum"
        );
        if x.dtype() == DType::F64 {
            return self.by_definition(x);
        }
        let signals = if parts == 1 { x.select(-1, 0) } else { x.view_as_complex() }?;
        if parts == 1 && !is_inverse && !is_onesided {
            // Half the work, and the other half mirrors that exactly.
            let half = fft::rfft(&signals, Some(len), -1, Norm::Backward)?;
            let mirrored = half.narrow(-1, 1, (len - 1) / 2)?.flip(-1)?.conj()?;
            return Tensor::cat(&[half, mirrored], -1)?.view_as_real();
        }
        let by_kind = [[fft::fft, fft::rfft], [fft::ifft, fft::irfft]];
        let results = by_kind[usize::from(is_inverse)][usize::from(is_onesided)](
            &signals,
            Some(len),
            -1,
            Norm::Backward,
        )?;
        if is_inverse && is_onesided { results.unsqueeze(-1) } else { results.view_as_real() }
    }

    /// A product in f64, for which there is no FFT.
    fn by_definition(self, x: &Tensor) -> Result<Tensor> {
        let Self { len, is_inverse, is_onesided } = self;
        let (half, gives_reals) = (len / 2 + 1, is_inverse && is_onesided);
        let taken = [x.size(-2)?.min(if gives_reals { half } else { len }), x.size(-1)?];
        let given = if gives_reals { [len, 1] } else { [if is_onesided { half } else { len }, 2] };
        let shape = [taken[0] * taken[1], given[0].saturating_mul(given[1])];
        let matrix = table(ElementType::F64, &shape, x.device(), |at| {
            let [(from, part), (to, own_part)] =
                [(at / shape[1], taken[1]), (at % shape[1], given[1])]
                    .map(|(it, parts)| (it / parts, it % parts));
            let turns =
                (from * to % len) as f64 / if is_inverse { len as f64 } else { -(len as f64) };
            // The other half of a real signal's spectrum mirrors this one.
            let count = if gives_reals && !(2 * from).is_multiple_of(len) { 2.0 } else { 1.0 };
            let scale = if is_inverse { count / len as f64 } else { 1.0 };
            scale * libm::cos(TAU * (turns + (part as f64 - own_part as f64) / 4.0))
        })?;
        x.narrow(-2, 0, taken[0])?.flatten(-2, -1)?.matmul(&matrix)?.unflatten(-1, given)
    }
}

fn table(
    element: ElementType,
    shape: &[usize],
    device: &Device,
    number: impl Fn(usize) -> f64,
) -> Result<Tensor> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    ensure!(
        count <= MAX_TABLE,
        "it needs a table of {shape:?}, which has over {MAX_TABLE} elements"
    );
    Known::new(shape, (0..count).filter_map(|at| element.number(number(at).into())))
        .tensor(element, device)
}

fn made(call: &Call<'_>, shape: &[usize], number: impl Fn(usize) -> f64) -> Result<Value> {
    let element = call.element("output_datatype").unwrap_or(ElementType::F32);
    Value::exactly(element, &table(element, shape, call.device, number)?)
}

fn window(call: &Call<'_>, [mean, first, second]: [f64; 3]) -> Result<Value> {
    let len = length(call, 0)?.unwrap_or(1);
    let period = (len - usize::from(call.int("periodic", 1) == 0)) as f64;
    made(call, &[len], |at| {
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
    made(call, &[len / 2 + 1, filters], |at| {
        let (bin, [start, peak, end]) =
            ((at / filters) as f64, [0, 1, 2].map(|it| corner(at % filters + it)));
        match bin {
            _ if bin == peak => 1.0,
            _ if bin < peak => ((bin - start) / (peak - start)).max(0.0),
            _ => ((end - bin) / (end - peak)).max(0.0),
        }
    })
}
