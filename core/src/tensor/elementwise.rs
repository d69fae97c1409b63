//! Ops on each element. Operands broadcast, and their dtypes are promoted.
//!
//! Most are made from the table of scalar functions. One that JS offers with other parameters is written
//! out here.

use super::{
    Operand, Tensor,
    promote::{Yields, promote},
};
use crate::{
    DType, Result,
    base::{Lane, function::Function, require},
};

macro_rules! functions {
    ($($arity:ident {$(
        $($(#[$doc:meta])+ $method:ident $operands:tt -> $yields:ident;)*
        $name:ident $code:tt => $gradients:tt
    )+})+) => {
        impl Tensor {
            $($($(method! { $(#[$doc])+ $method $operands $name $yields })*)+)+
        }
    };
}

macro_rules! method {
    ($(#[$doc:meta])+ $method:ident(x) $function:ident $yields:ident) => {
        $(#[$doc])+
        #[coracle_derive::ops]
        pub fn $method(&self) -> Result<Self> {
            Self::map(stringify!($method), Function::$function, Yields::$yields, &[self.into()])
        }
    };
    ($(#[$doc:meta])+ $method:ident($a:ident, $b:ident) $function:ident $yields:ident) => {
        $(#[$doc])+
        #[coracle_derive::ops]
        pub fn $method<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
            let operands = in_order!($a, $b: self.into(), other.into());
            Self::map(stringify!($method), Function::$function, Yields::$yields, &operands)
        }
    };
}

macro_rules! in_order {
    (x, other: $x:expr, $other:expr) => {
        [$x, $other]
    };
    (other, x: $x:expr, $other:expr) => {
        [$other, $x]
    };
}

include!("../base/function/table.rs");

#[coracle_derive::ops]
impl Tensor {
    /// The absolute value, or the length of a complex number.
    pub fn abs(&self) -> Result<Self> {
        match self.dtype().is_computed_complex() {
            true => self.modulus(),
            false => Self::map("abs", Function::Abs, Yields::Same, &[self.into()]),
        }
    }

    /// `self / other`. Integers give floats.
    pub fn div<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::map("div", Function::Div, Yields::Float, &[self.into(), other.into()])
    }

    /// `other / self`. Integers give floats.
    pub fn rdiv<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::map("rdiv", Function::Div, Yields::Float, &[other.into(), self.into()])
    }

    /// `self` to the power `other`.
    pub fn pow<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::map("pow", Function::Pow, Yields::Same, &[self.into(), other.into()])
    }

    /// Rounds to the nearest whole number, and ties to the even one.
    pub fn round(&self) -> Result<Self> {
        Self::map("round", Function::Round, Yields::Same, &[self.into()])
    }

    /// `x * x`
    pub fn square(&self) -> Result<Self> {
        if self.dtype() == DType::Bool { self.to_dtype(DType::I32) } else { self.mul(self) }
    }

    /// Whether each element is NaN.
    pub fn isnan(&self) -> Result<Self> {
        self.ne(self)
    }

    /// Whether each element is neither infinite nor NaN.
    pub fn isfinite(&self) -> Result<Self> {
        self.classify("isfinite", Function::IsFinite)
    }

    /// Whether each element is infinite.
    pub fn isinf(&self) -> Result<Self> {
        self.classify("isinf", Function::IsInfinite)
    }

    fn classify(&self, op: &'static str, function: Function) -> Result<Self> {
        let lane = Some(self.dtype().lane()).filter(|it| it.is_optional()).unwrap_or(Lane::F32);
        Self::apply(op, function, &[&self.detach()], lane, DType::Bool)
    }

    /// Whether `|self - other| <= atol + rtol * |other|`. PyTorch's defaults are 1e-5 and 1e-8.
    pub fn isclose(&self, other: &Self, rtol: f64, atol: f64, equal_nan: bool) -> Result<Self> {
        let dtype = promote(DType::F32, promote(self.dtype(), other.dtype()));
        let (a, b) = (self.to_dtype(dtype)?, other.to_dtype(dtype)?);
        let gap = if self.dtype().is_inexact() || other.dtype().is_inexact() {
            a.sub(&b)?.abs()?
        } else {
            // A float would round neighbouring integers alike. The widest gaps wrap around to below zero.
            let (one, another) = (self.to_dtype(DType::I64)?, other.to_dtype(DType::I64)?);
            let gap = one.maximum(&another)?.sub(one.minimum(&another)?)?;
            gap.lt(0)?.where_cond(a.sub(&b)?.abs()?, &gap)?
        };
        let is_near = gap.le(b.abs()?.mul(rtol)?.add(atol)?)?.logical_and(&gap.isfinite()?)?;
        let is_close = is_near.logical_or(&self.eq(other)?)?;
        if equal_nan {
            is_close.logical_or(&a.isnan()?.logical_and(&b.isnan()?)?)
        } else {
            Ok(is_close)
        }
    }

    /// Whether each element is zero.
    pub fn logical_not(&self) -> Result<Self> {
        self.eq(0)
    }

    /// Whether just one of the two is non-zero.
    pub fn logical_xor(&self, other: &Self) -> Result<Self> {
        self.to_dtype(DType::Bool)?.ne(other.to_dtype(DType::Bool)?)
    }

    /// Flips every bit.
    pub fn bitwise_not(&self) -> Result<Self> {
        match self.dtype() {
            DType::Bool => self.logical_not(),
            DType::U32 => self.bitwise_xor(u32::MAX),
            _ => Self::map("bitwise_not", Function::Xor, Yields::Same, &[self.into(), (-1).into()]),
        }
    }

    /// `value` where the bool `mask` is true, and this tensor elsewhere.
    pub fn masked_fill<'a>(&self, mask: &Self, value: impl Into<Operand<'a>>) -> Result<Self> {
        let value = value.into().into_tensor(|number| self.full_like(number))?;
        mask.where_cond(value.cast_like(self)?, self)
    }

    /// Whether both are non-zero.
    pub fn logical_and(&self, other: &Self) -> Result<Self> {
        self.to_dtype(DType::Bool)?.minimum(other.to_dtype(DType::Bool)?)
    }

    /// Whether either is non-zero.
    pub fn logical_or(&self, other: &Self) -> Result<Self> {
        self.to_dtype(DType::Bool)?.maximum(other.to_dtype(DType::Bool)?)
    }

    /// `torch.where`: `if_true` where this bool tensor is true, and `if_false` elsewhere.
    pub fn where_cond<'a>(
        &self,
        if_true: impl Into<Operand<'a>>,
        if_false: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        require!(
            self.dtype() == DType::Bool,
            "where",
            "the condition is {}, not bool",
            self.dtype()
        );
        Self::map(
            "where",
            Function::Select,
            Yields::Same,
            &[self.into(), if_true.into(), if_false.into()],
        )
    }
}
