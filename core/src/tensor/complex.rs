//! Complex numbers, and their parts.
//!
//! As in PyTorch, the gradient of a complex tensor is that of its real part, plus `i` times that of
//! its imaginary part.

use std::f64::consts::PI;

use super::{Tensor, promote::Yields};
use crate::{
    DType, Result,
    base::{Lane, function::Function, require},
};

#[coracle_derive::ops]
impl Tensor {
    /// The `c64` numbers with these parts, which broadcast.
    pub fn complex(real: &Self, imag: &Self) -> Result<Self> {
        let part = |it: &Self| it.require_float("complex").and_then(|()| it.as_single("complex"));
        let real = part(real)?.to_dtype(DType::C64)?;
        Self::map("complex", Function::Pair, Yields::Same, &[real.into(), part(imag)?.into()])
    }

    /// The `c64` numbers with these lengths and angles.
    pub fn polar(abs: &Self, angle: &Self) -> Result<Self> {
        let (abs, angle) = (abs.as_single("polar")?, angle.as_single("polar")?);
        Self::complex(&abs.mul(angle.cos()?)?, &abs.mul(angle.sin()?)?)
    }

    /// The real part. A tensor that is not complex stays as it is.
    pub fn real(&self) -> Result<Self> {
        match self.dtype().is_computed_complex() {
            true => Self::apply("real", Function::Identity, &[self], Lane::C64, DType::F32),
            false => self.unless_complex("real"),
        }
    }

    /// The imaginary part of a complex tensor.
    pub fn imag(&self) -> Result<Self> {
        self.require_complex("imag")?;
        Self::apply("imag", Function::Imag, &[self], Lane::C64, DType::F32)
    }

    /// The complex conjugate. A tensor that is not complex stays as it is.
    pub fn conj(&self) -> Result<Self> {
        match self.dtype().is_computed_complex() {
            true => Self::apply("conj", Function::Conj, &[self], Lane::C64, DType::C64),
            false => self.unless_complex("conj"),
        }
    }

    /// The angle in the complex plane, from -π to π.
    pub fn angle(&self) -> Result<Self> {
        if self.dtype().is_complex() {
            return self.imag()?.atan2(self.real()?);
        }
        Self::in_common_dtype("angle", Yields::Float, [self.into()], |[x]| {
            x.isnan()?.where_cond(&x, x.lt(0)?.cast_like(&x)?.mul(PI)?)
        })
    }

    /// The two parts of each number, as a new last dimension.
    pub fn view_as_real(&self) -> Result<Self> {
        self.require_complex("view_as_real")?;
        Self::stack(&[self.real()?, self.imag()?], -1)
    }

    /// The numbers whose two parts lie along the last dimension.
    pub fn view_as_complex(&self) -> Result<Self> {
        let shape = self.shape();
        require!(shape.last() == Some(&2), "view_as_complex", "shape {shape:?} must end in 2");
        Self::complex(&self.select(-1, 0)?, &self.select(-1, 1)?)
    }

    /// The length. At zero it has no gradient.
    pub(super) fn modulus(&self) -> Result<Self> {
        self.unless_zero(0.0, |it| it.real()?.hypot(it.imag()?))
    }

    fn require_complex(&self, op: &'static str) -> Result<()> {
        require!(self.dtype().is_complex(), op, "it takes c64, not {}", self.dtype());
        Ok(())
    }

    /// Itself, in a build that has no code for complex numbers too.
    fn unless_complex(&self, op: &'static str) -> Result<Self> {
        if self.dtype().is_complex() {
            super::wide::require_built(op, Lane::C64)?;
        }
        Ok(self.clone())
    }
}
