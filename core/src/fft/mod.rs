//! Discrete Fourier transforms of any length, as in `torch.fft`. They take `f32` or `c64`, are lazy, and have gradients.
//!
//! ```
//! use coracle::{Device, Tensor, fft::{self, Norm}};
//!
//! # pollster::block_on(async {
//! let signal = Tensor::from_slice(&[1f32, 0., -1., 0.], 4, &Device::auto().await?)?;
//! let spectrum = fft::rfft(&signal, None, -1, Norm::Backward)?;
//! assert_eq!(spectrum.abs()?.to_vec::<f32>().await?, [0., 2., 0.]);
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```

mod frequencies;
mod kernels;
mod lengths;
mod short_time;
mod transforms;

pub use frequencies::{fftfreq, fftshift, hamming_window, hann_window, ifftshift, rfftfreq};
pub use short_time::{StftOptions, istft, stft};
pub use transforms::{
    Norm, fft, fft2, fftn, ifft, ifft2, ifftn, irfft, irfft2, irfftn, rfft, rfft2, rfftn,
};
