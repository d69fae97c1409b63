//! The primitives: RustFFT on the CPU, and a workgroup for each short signal on a GPU. A signal is the last dimension.

use std::f64::consts::TAU;

use num_complex::{Complex32, Complex64};

use crate::{
    CustomOp, DType, Result, Tensor,
    tensor::built_in::{self, dense_wgsl},
};

/// Two signals of this length fill the workgroup memory that any GPU has.
pub(super) const MAX_IN_WORKGROUP: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Direction {
    Forward,
    Inverse,
}

impl Direction {
    pub fn reversed(self) -> Self {
        if self == Self::Forward { Self::Inverse } else { Self::Forward }
    }

    /// The angle of the first root of unity for this length.
    pub fn angle(self, len: usize) -> f64 {
        (if self == Self::Forward { -TAU } else { TAU }) / len as f64
    }
}

fn scalar(scale: f64, like: &Tensor) -> Result<Tensor> {
    Tensor::full((), scale, DType::F32, like.device())
}

/// The transforms of complex signals, times `scale`.
pub(super) fn complex(signals: &Tensor, direction: Direction, scale: f64) -> Result<Tensor> {
    let (len, scale) = (signals.size(-1)?, scalar(scale, signals)?);
    let op = |wgsl: &str| {
        CustomOp::new("fft", wgsl).dtype(DType::C64).input("signal", DType::C64, 1).input(
            "scale",
            DType::F32,
            0,
        )
    };
    if signals.is_on_cpu() {
        return built_in::apply(&direction, &[signals, &scale], &|| {
            op("").cpu(move |item, spectrum| {
                coracle_dense::fft::complex(
                    item.input(0)?,
                    direction == Direction::Inverse,
                    item.input(1)?[0],
                    spectrum,
                );
                Ok(())
            })
        });
    }
    // The host's sines are exact, and those at right angles are made so.
    let exact = |part: f64| if part.abs() < 1e-12 { 0.0 } else { part as f32 };
    let roots = (0..len).map(|power| Complex64::cis(direction.angle(len) * power as f64));
    let roots = Tensor::from_vec(
        roots.map(|it| Complex32::new(exact(it.re), exact(it.im))).collect(),
        len,
        signals.device(),
    )?;
    let span = len.next_power_of_two().max(32);
    built_in::apply(&("fft", span), &[signals, &scale, &roots], &|| {
        let threads = span.min(256);
        let wgsl =
            format!("{}const SPAN = {span}u;\nconst THREADS = {threads}u;\n", dense_wgsl!(FFT));
        op(&wgsl).input("roots", DType::C64, 1).workgroup(threads)
    })
}

/// The first `n / 2 + 1` frequencies of real signals, on the CPU.
pub(super) fn real(signals: &Tensor, scale: f64) -> Result<Tensor> {
    built_in::apply(&"rfft", &[signals, &scalar(scale, signals)?], &|| {
        let op = CustomOp::new("rfft", "").dtype(DType::C64).input("signal", DType::F32, 1).input(
            "scale",
            DType::F32,
            0,
        );
        op.shape(|items| Ok(vec![items[0][0] / 2 + 1])).cpu(|item, spectrum| {
            coracle_dense::fft::real(item.input(0)?, item.input(1)?[0], spectrum);
            Ok(())
        })
    })
}
