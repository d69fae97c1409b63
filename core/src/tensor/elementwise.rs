//! Ops on each element. Operands broadcast, and their dtypes are promoted.

use super::{Operand, Tensor, promote::Yields};
use crate::{
    DType, Result,
    base::{Lane, function::Function, require},
};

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
        /// `1 - erf(x)`
        erfc: Erfc -> Float;
        /// `2^x`
        exp2: Exp2 -> Float;
        /// `e^x - 1`, accurate near zero.
        expm1: Expm1 -> Float;
        /// `log(1 + x)`, accurate near zero.
        log1p: Log1p -> Float;
        /// The logarithm to base 2.
        log2: Log2 -> Float;
        /// The sine.
        sin: Sin -> Float;
        /// The cosine.
        cos: Cos -> Float;
        /// The tangent.
        tan: Tan -> Float;
        /// The inverse sine.
        asin: Asin -> Float;
        /// The inverse cosine.
        acos: Acos -> Float;
        /// The hyperbolic sine.
        sinh: Sinh -> Float;
        /// The hyperbolic cosine.
        cosh: Cosh -> Float;
        /// The inverse hyperbolic sine.
        asinh: Asinh -> Float;
        /// The inverse hyperbolic cosine.
        acosh: Acosh -> Float;
        /// The inverse hyperbolic tangent.
        atanh: Atanh -> Float;
        /// Rounds down.
        floor: Floor -> Same;
        /// Rounds up.
        ceil: Ceil -> Same;
        /// Rounds towards zero.
        trunc: Trunc -> Same;
        /// Rounds to the nearest whole number, and ties to the even one.
        round: Round -> Same;
        /// -1, 0 or 1.
        sign: Sign -> Same;
        /// `max(x, 0)`
        relu: Relu -> Same;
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
        /// `self` to the power `other`.
        pow(x, other): Pow(x, other) -> Same;
        /// The angle of the point `(other, self)`.
        atan2(x, other): Atan2(x, other) -> Float;
        /// `sqrt(self² + other²)`
        hypot(x, other): Hypot(x, other) -> Float;
        /// `self & other`
        bitwise_and(x, other): And(x, other) -> Same;
        /// `self | other`
        bitwise_or(x, other): Or(x, other) -> Same;
        /// `self ^ other`
        bitwise_xor(x, other): Xor(x, other) -> Same;
        /// `self << other`. A count that is negative, or at least the width, shifts every bit out.
        bitwise_left_shift(x, other): Shl(x, other) -> Same;
        /// `self >> other`, which keeps the sign. A count that is negative, or at least the width, shifts every bit out.
        bitwise_right_shift(x, other): Shr(x, other) -> Same;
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
        Self::apply(op, function, &[&self.detach()], Lane::F32, DType::Bool)
    }

    /// Whether `|self - other| <= atol + rtol * |other|`. PyTorch's defaults are 1e-5 and 1e-8.
    pub fn isclose(&self, other: &Self, rtol: f64, atol: f64, equal_nan: bool) -> Result<Self> {
        let (a, b) = (self.to_dtype(DType::F32)?, other.to_dtype(DType::F32)?);
        let gap = if self.dtype().is_float() || other.dtype().is_float() {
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
        mask.where_cond(value.to_dtype(self.dtype().computed())?, self)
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
