//! The CPU's factorisations and Fourier transforms, on plain slices.
//!
//! faer and RustFFT are generic, and slow to compile. Here they are compiled once, and not with each
//! change to `coracle`. This crate serves that one alone, and its interface may change with any release.

#[cfg(feature = "fft")]
pub mod fft;
#[cfg(feature = "linalg")]
mod householder;
#[cfg(feature = "linalg")]
pub mod linalg;
