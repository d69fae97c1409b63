//! The transforms along one dimension, or several.

use super::{
    kernels::Direction,
    lengths::{self, resized},
};
use crate::{DType, Ints, Result, Tensor, base::require, tensor::collect};

/// Which direction is divided by the length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Norm {
    /// The inverse transform.
    #[default]
    Backward,
    /// The forward one.
    Forward,
    /// Each, by the root of the length.
    Ortho,
}

impl Norm {
    fn scale(self, direction: Direction, len: usize) -> f64 {
        match (self, direction) {
            (Self::Ortho, _) => (len as f64).sqrt().recip(),
            (Self::Backward, Direction::Inverse) | (Self::Forward, Direction::Forward) => {
                (len as f64).recip()
            }
            _ => 1.0,
        }
    }
}

/// What is transformed along the last of the dimensions. All others have complex transforms in the same direction.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Complex(Direction),
    FromReal,
    ToReal,
}

/// Each dimension, and the length of the signal along it. A size of -1 is the usual one.
fn plan(
    op: &'static str,
    kind: Kind,
    x: &Tensor,
    sizes: &[i64],
    dims: &[i64],
) -> Result<Vec<(isize, usize)>> {
    let count = if sizes.is_empty() { x.ndim() } else { sizes.len() } as i64;
    let axes = x.axes(op, &if dims.is_empty() { (-count..0).collect() } else { dims.to_vec() })?;
    require!(
        !axes.is_empty() && (sizes.is_empty() || sizes.len() == axes.len()),
        op,
        "the sizes {sizes:?} and the dimensions {dims:?} do not fit shape {:?}",
        x.shape()
    );
    let step = |(at, &axis): (usize, &usize)| {
        let own = x.shape()[axis] as i64;
        let usual = if kind == Kind::ToReal && at + 1 == axes.len() { 2 * (own - 1) } else { own };
        let len = sizes.get(at).copied().filter(|&it| it != -1).unwrap_or(usual);
        require!((1..=i32::MAX.into()).contains(&len), op, "a signal cannot have {len} elements");
        Ok((axis as isize, len as usize))
    };
    axes.iter().enumerate().map(step).collect()
}

/// Real signals of length `len`, from the first half of their spectra.
fn to_real(halves: &Tensor, len: usize, scale: f64) -> Result<Tensor> {
    let half = resized(halves, -1, len / 2 + 1)?;
    let mirrored = half.narrow(-1, 1, (len - 1) / 2)?.flip(-1)?.conj()?;
    lengths::complex(&Tensor::cat(&[half, mirrored], -1)?, Direction::Inverse, scale)?.real()
}

fn transform(
    op: &'static str,
    kind: Kind,
    x: &Tensor,
    sizes: &[i64],
    dims: &[i64],
    norm: Norm,
) -> Result<Tensor> {
    require!(x.dtype() != DType::F64, op, "there is no complex type of f64; cast to f32");
    require!(
        kind != Kind::FromReal || !x.dtype().is_complex(),
        op,
        "it takes real numbers, not c64"
    );
    let direction = match kind {
        Kind::Complex(direction) => direction,
        Kind::FromReal => Direction::Forward,
        Kind::ToReal => Direction::Inverse,
    };
    let mut steps = plan(op, kind, x, sizes, dims)?;
    // The real side comes first in a forward transform, and last in an inverse one.
    let real_dim = steps.last().map(|it| it.0);
    if kind != Kind::ToReal {
        steps.reverse();
    }
    steps.into_iter().try_fold(x.clone(), |x, (dim, len)| {
        let (signals, scale) = (x.transpose(dim, -1)?, norm.scale(direction, len));
        match kind {
            Kind::FromReal if Some(dim) == real_dim => {
                lengths::real(&resized(&signals.to_dtype(DType::F32)?, -1, len)?, scale)
            }
            Kind::ToReal if Some(dim) == real_dim => {
                to_real(&signals.to_dtype(DType::C64)?, len, scale)
            }
            _ => lengths::complex(
                &resized(&signals.to_dtype(DType::C64)?, -1, len)?,
                direction,
                scale,
            ),
        }?
        .transpose(dim, -1)
    })
}

macro_rules! transforms {
    ($($(#[$doc:meta])+ $one:ident, $two:ident, $many:ident: $kind:expr;)+) => {$(
        $(#[$doc])+
        #[coracle_derive::ops]
        pub fn $one(x: &Tensor, n: Option<usize>, dim: isize, norm: Norm) -> Result<Tensor> {
            let size = n.map_or(-1, |it| it.try_into().unwrap_or(i64::MAX));
            transform(stringify!($one), $kind, x, &[size], &[dim as i64], norm)
        }

        #[doc = concat!("[`", stringify!($many), "`], for which `dims` of `()` means the last two.")]
        #[coracle_derive::ops]
        pub fn $two(x: &Tensor, sizes: impl Ints, dims: impl Ints, norm: Norm) -> Result<Tensor> {
            let dims = Some(collect(&dims)).filter(|it| !it.is_empty()).unwrap_or(collect(&[-2, -1]));
            transform(stringify!($two), $kind, x, &collect(&sizes), &dims, norm)
        }

        #[doc = concat!("[`", stringify!($one), "`] along several dimensions, with one of `sizes` as the `n` of each.")]
        ///
        /// With `()` for `sizes` all are the usual ones. With `()` for `dims` it takes the last dimensions, or all.
        #[coracle_derive::ops]
        pub fn $many(x: &Tensor, sizes: impl Ints, dims: impl Ints, norm: Norm) -> Result<Tensor> {
            transform(stringify!($many), $kind, x, &collect(&sizes), &collect(&dims), norm)
        }
    )+};
}

transforms! {
    /// The spectrum along a dimension. With an `n`, the signal is first cut or padded with zeros to that length.
    fft, fft2, fftn: Kind::Complex(Direction::Forward);
    /// The inverse of [`fft`].
    ifft, ifft2, ifftn: Kind::Complex(Direction::Inverse);
    /// The first `n / 2 + 1` frequencies that [`fft`] gives for a real signal. The others are their conjugates.
    rfft, rfft2, rfftn: Kind::FromReal;
    /// The inverse of [`rfft`]. `n` is the length of the signal, which is otherwise taken to be even.
    irfft, irfft2, irfftn: Kind::ToReal;
}
