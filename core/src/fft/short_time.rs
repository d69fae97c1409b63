//! The spectra of a signal's overlapping frames, and the signal from those.

use super::{Norm, fft, ifft, irfft, lengths::resized, rfft};
use crate::{
    DType, PadMode, Result, Tensor,
    base::{Site, Violation, require},
};

const ZEROS: PadMode = PadMode::Constant(0.0);

/// The settings of [`stft`] and [`istft`]. The defaults are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct StftOptions {
    n_fft: usize,
    hop_length: usize,
    window: Option<Tensor>,
    center: bool,
    pad_mode: PadMode,
    norm: Norm,
    onesided: Option<bool>,
}

impl StftOptions {
    /// Frames of `n_fft` samples, a quarter of that apart, with a window of ones.
    pub fn new(n_fft: usize) -> Self {
        let (hop_length, pad_mode) = (n_fft / 4, PadMode::Reflect);
        Self {
            n_fft,
            hop_length,
            window: None,
            center: true,
            pad_mode,
            norm: Norm::Backward,
            onesided: None,
        }
    }

    /// How far each frame is from the one before.
    pub fn hop_length(self, hop_length: usize) -> Self {
        Self { hop_length, ..self }
    }

    /// What each frame is multiplied by. A shorter one lies in the middle of the frame.
    pub fn window(self, window: &Tensor) -> Self {
        Self { window: Some(window.clone()), ..self }
    }

    /// Whether the signal is padded, as it is by default, so that a frame's middle lies at its time.
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }

    /// That padding, in place of a mirror image.
    pub fn pad_mode(self, pad_mode: PadMode) -> Self {
        Self { pad_mode, ..self }
    }

    /// Divides the spectra by the root of `n_fft`.
    pub fn normalized(self, normalized: bool) -> Self {
        Self { norm: if normalized { Norm::Ortho } else { Norm::Backward }, ..self }
    }

    /// Whether the spectra have only the first `n_fft / 2 + 1` frequencies, as those of real signals do by default.
    pub fn onesided(self, onesided: bool) -> Self {
        Self { onesided: Some(onesided), ..self }
    }

    /// As long as a frame.
    fn whole_window(&self, op: &'static str, like: &Tensor) -> Result<Tensor> {
        let Self { n_fft, hop_length, .. } = *self;
        require!(
            n_fft > 0 && hop_length > 0,
            op,
            "n_fft ({n_fft}) and hop_length ({hop_length}) must be positive"
        );
        let Some(window) = &self.window else {
            return Tensor::ones(n_fft, DType::F32, like.device());
        };
        require!(
            window.ndim() == 1 && window.numel() <= n_fft,
            op,
            "the window {window:?} must be a vector of at most {n_fft}"
        );
        let spare = n_fft - window.numel();
        window.pad([spare / 2, spare.div_ceil(2)], ZEROS)
    }

    fn margin(&self) -> usize {
        if self.center { self.n_fft / 2 } else { 0 }
    }
}

/// From signals [.., time] to their spectra [.., frequencies, frames].
#[coracle_derive::ops]
pub fn stft(signal: &Tensor, options: &StftOptions) -> Result<Tensor> {
    const OP: &str = "stft";
    let (window, n_fft) = (options.whole_window(OP, signal)?, options.n_fft);
    let (len, margin) = (signal.shape()[signal.axis(OP, -1)?], options.margin());
    require!(len + 2 * margin >= n_fft, OP, "{signal:?} is shorter than a frame of {n_fft}");
    let frames = signal
        .pad([margin; 2], options.pad_mode)?
        .unfold(-1, n_fft, options.hop_length)?
        .mul(window)?;
    let transform =
        if options.onesided.unwrap_or(!frames.dtype().is_complex()) { rfft } else { fft };
    transform(&frames, None, -1, options.norm)?.transpose(-2, -1)
}

/// Adds up frames [.., count, width] that start `hop` apart.
fn overlap_added(frames: &Tensor, hop: usize) -> Result<Tensor> {
    let (count, width) = (frames.size(-2)?, frames.size(-1)?);
    // The same part of all frames makes a signal in which nothing overlaps.
    let parts = resized(frames, -1, width.next_multiple_of(hop))?.split(hop, -1)?;
    let placed = parts
        .iter()
        .enumerate()
        .map(|(at, part)| part.pad([0, 0, at, parts.len() - 1 - at], ZEROS));
    let sum = placed.reduce(|sum, part| sum?.add(part?)).expect("a frame has a part")?;
    sum.flatten(-2, -1)?.narrow(-1, 0, width + hop * (count - 1))
}

/// The signals whose [`stft`] with the same options is nearest to these spectra, cut or padded to a `length`.
/// They are complex if the options say that the spectra are not one-sided.
#[coracle_derive::ops]
#[track_caller]
pub fn istft(spectra: &Tensor, options: &StftOptions, length: Option<usize>) -> Result<Tensor> {
    const OP: &str = "istft";
    let _site = Site::enter(OP);
    let (window, StftOptions { n_fft, hop_length, norm, .. }) =
        (options.whole_window(OP, spectra)?, options.clone());
    let frequencies = spectra.shape()[spectra.axis(OP, -2)?];
    let is_half = options.onesided.unwrap_or(frequencies != n_fft);
    require!(
        spectra.dtype().is_complex()
            && spectra.size(-1)? > 0
            && frequencies == if is_half { n_fft / 2 + 1 } else { n_fft },
        OP,
        "{spectra:?} must be complex [.., frequencies, frames], with the frequencies of an n_fft of {n_fft}"
    );
    let frames = match options.onesided {
        Some(false) => ifft(spectra, None, -2, norm)?,
        _ => irfft(spectra, Some(n_fft), -2, norm)?,
    };
    let sums = overlap_added(&frames.transpose(-2, -1)?.mul(window.conj()?)?, hop_length)?;
    let weights =
        overlap_added(&window.abs()?.square()?.expand([spectra.size(-1)?, n_fft])?, hop_length)?;
    let start = options.margin();
    let len = length.unwrap_or(weights.numel().saturating_sub(2 * start));
    let [sums, weights] = [sums, weights].map(|it| {
        it.slice(-1, start as i64, start.saturating_add(len).min(i32::MAX as usize) as i64, 1)
    });
    let weights = weights?;
    resized(&sums?.div(&weights)?.unless(&weights.lt(1e-11)?, Violation::Window)?, -1, len)
}
