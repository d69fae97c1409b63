//! Ops on each element. Operands broadcast, and their dtypes are promoted.

use super::{Operand, Tensor, promote::Yields};
use crate::{DType, Result, error::require, function::Function};

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident: $function:ident -> $yields:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Result<Self> {
            Self::map(stringify!($name), Function::$function, Yields::$yields, &[self.into()])
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident): $function:ident($x:ident, $y:ident) -> $yields:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(&self, $b: impl Into<Operand<'a>>) -> Result<Self> {
            let $a = self;
            Self::map(stringify!($name), Function::$function, Yields::$yields, &[$x.into(), $y.into()])
        }
    )*};
}

impl Tensor {
    unary! {
        /// `-x`
        neg: Neg -> Same;
        /// The absolute value.
        abs: Abs -> Same;
        /// `e^x`
        exp: Exp -> Float;
        /// The natural logarithm.
        log: Log -> Float;
        /// The square root.
        sqrt: Sqrt -> Float;
        /// `1 / sqrt(x)`
        rsqrt: Rsqrt -> Float;
        /// The hyperbolic tangent.
        tanh: Tanh -> Float;
        /// `1 / (1 + e^-x)`
        sigmoid: Sigmoid -> Float;
        /// The error function.
        erf: Erf -> Float;
    }

    binary! {
        /// `self + other`
        add(x, other): Add(x, other) -> Same;
        /// `self - other`
        sub(x, other): Sub(x, other) -> Same;
        /// `other - self`
        rsub(x, other): Sub(other, x) -> Same;
        /// `self * other`
        mul(x, other): Mul(x, other) -> Same;
        /// `self / other`. Integers give floats.
        div(x, other): Div(x, other) -> Float;
        /// `other / self`. Integers give floats.
        rdiv(x, other): Div(other, x) -> Float;
        /// The larger of the two, or NaN if either is.
        maximum(x, other): Maximum(x, other) -> Same;
        /// The smaller of the two, or NaN if either is.
        minimum(x, other): Minimum(x, other) -> Same;
        /// `self == other`
        eq(x, other): Eq(x, other) -> Bool;
        /// `self != other`
        ne(x, other): Ne(x, other) -> Bool;
        /// `self < other`
        lt(x, other): Lt(x, other) -> Bool;
        /// `self <= other`
        le(x, other): Le(x, other) -> Bool;
        /// `self > other`
        gt(x, other): Lt(other, x) -> Bool;
        /// `self >= other`
        ge(x, other): Le(other, x) -> Bool;
    }

    /// `x * x`
    pub fn square(&self) -> Result<Self> {
        self.mul(self)
    }

    /// Whether each element is NaN.
    pub fn isnan(&self) -> Result<Self> {
        self.ne(self)
    }

    /// Whether each element is neither infinite nor NaN.
    pub fn isfinite(&self) -> Result<Self> {
        self.to_dtype(DType::F32)?.abs()?.le(f32::MAX)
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
