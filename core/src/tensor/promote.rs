//! PyTorch's type promotion and broadcasting, for ops on several operands.

use std::borrow::Cow;

use super::{Tensor, derivatives, dims::broadcast_shapes, wide};
use crate::{
    DType, Result, Scalar,
    base::{Lane, function::Function, require},
    ir::graph::{Dims, Op},
};

/// A tensor or a plain number. Ops take `impl Into<Operand>`, so either can be passed as it is.
#[derive(Clone, Debug)]
pub struct Operand<'a>(Kind<'a>);

#[derive(Clone, Debug)]
enum Kind<'a> {
    Tensor(Cow<'a, Tensor>),
    Scalar(Scalar),
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Kind::Tensor(Cow::Borrowed(tensor)))
    }
}

impl From<Tensor> for Operand<'_> {
    fn from(tensor: Tensor) -> Self {
        Self(Kind::Tensor(Cow::Owned(tensor)))
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    fn from(value: T) -> Self {
        Self(Kind::Scalar(value.into()))
    }
}

impl Operand<'_> {
    fn tensor(&self) -> Option<&Tensor> {
        match &self.0 {
            Kind::Tensor(tensor) => Some(tensor),
            Kind::Scalar(_) => None,
        }
    }

    pub(super) fn into_tensor(self, fill: impl FnOnce(Scalar) -> Result<Tensor>) -> Result<Tensor> {
        match self.0 {
            Kind::Tensor(tensor) => Ok(tensor.into_owned()),
            Kind::Scalar(scalar) => fill(scalar),
        }
    }

    pub(super) fn number(&self) -> Option<Scalar> {
        match self.0 {
            Kind::Tensor(_) => None,
            Kind::Scalar(scalar) => Some(scalar),
        }
    }

    /// Its dtype, and how much say it has: numbers least, then 0-d tensors, then the rest.
    fn vote(&self) -> (DType, usize) {
        match &self.0 {
            Kind::Tensor(tensor) => (tensor.dtype().computed(), 1 + tensor.ndim().min(1)),
            Kind::Scalar(scalar) => (scalar.dtype(), 0),
        }
    }
}

/// Bool, integer, float, complex.
fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_inexact()) + u8::from(dtype.is_complex())
}

/// The smallest dtype that holds the values of both.
pub(crate) fn promote(a: DType, b: DType) -> DType {
    let (a, b) = (a.computed(), b.computed());
    match (a, b) {
        _ if a == b || category(a) > category(b) => a,
        _ if category(a) < category(b) => b,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ if a.is_float() => DType::F32,
        (DType::U8, wider) | (wider, DType::U8) => wider,
        _ => DType::I64,
    }
}

/// The highest category decides, and within it those with the most say.
fn common_dtype(operands: &[Operand<'_>]) -> DType {
    let rank = |(dtype, say): (DType, usize)| (category(dtype), say);
    let highest = operands.iter().map(|operand| rank(operand.vote())).max();
    let deciding = operands.iter().map(Operand::vote).filter(|&vote| Some(rank(vote)) == highest);
    deciding.map(|(dtype, _)| dtype).reduce(promote).expect("an op has operands")
}

/// How a result's dtype follows from the operands' common one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Yields {
    Same,
    /// Integers become f32.
    Float,
    Bool,
}

/// Tensors of one shape. Numbers get `dtype`, and with `casts_tensors` all operands do.
fn expanded(
    op: &'static str,
    operands: &[Operand<'_>],
    dtype: DType,
    casts_tensors: bool,
) -> Result<Vec<Tensor>> {
    let mut tensors = operands.iter().filter_map(Operand::tensor);
    tensors.clone().try_for_each(|it| wide::refuse_mixing(op, dtype, it))?;
    let first = tensors.next().expect("an op has a tensor operand");
    let shape = tensors.try_fold(Dims::from_slice(first.shape()), |shape, it| {
        broadcast_shapes(op, &shape, it.shape())
    })?;
    let expanded = operands.iter().map(|operand| match &operand.0 {
        Kind::Tensor(tensor) if casts_tensors => Ok(tensor.to_dtype(dtype)?.broadcast(&shape)),
        Kind::Tensor(tensor) => Ok(tensor.broadcast(&shape)),
        Kind::Scalar(scalar) => Tensor::filled(op, &shape, *scalar, dtype, first.device()),
    });
    expanded.collect()
}

#[coracle_derive::ops]
impl Tensor {
    /// Applies a row of the function table, with promotion and broadcasting.
    pub(super) fn map(
        op: &'static str,
        function: Function,
        yields: Yields,
        operands: &[Operand<'_>],
    ) -> Result<Self> {
        // The condition of a select has no say in the dtype.
        let common = common_dtype(&operands[usize::from(function == Function::Select)..]);
        let common =
            if yields == Yields::Float && !common.is_inexact() { DType::F32 } else { common };
        wide::require_built(op, common.lane())?;
        require!(function.wgsl(common.lane()).is_some(), op, "it does not take {common}");

        // A number keeps its precision in arithmetic, but is compared as the tensor would hold it.
        let number_dtype = if yields == Yields::Bool && common.is_float() {
            common
        } else {
            common.lane().dtype()
        };
        let expanded = expanded(op, operands, number_dtype, false)?;
        let dtype = if yields == Yields::Bool { DType::Bool } else { common };
        Self::apply(op, function, &expanded.iter().collect::<Dims<_>>(), common.lane(), dtype)
    }

    /// Applies a function in `lane` to operands of one shape.
    pub(super) fn apply(
        op: &'static str,
        function: Function,
        operands: &[&Self],
        lane: Lane,
        dtype: DType,
    ) -> Result<Self> {
        let result = Self::compute(
            op,
            Op::Map { function, lane },
            operands,
            &[],
            operands[0].shape(),
            dtype,
        )?;
        if !operands.iter().any(|operand| operand.requires_grad()) {
            return Ok(result);
        }
        Ok(result
            .clone()
            .record_with(operands, || derivatives::rule(function, lane, operands, &result)))
    }

    /// Converts the elements. Floats round to nearest, or towards zero into an integer.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        require!(
            !matches!(dtype, DType::Quantised(_)),
            "to_dtype",
            "no op gives {dtype}; cast such a tensor to f32 first, or make one with quantize"
        );
        require!(
            !self.dtype().is_complex() || dtype == DType::Bool,
            "to_dtype",
            "{dtype} would drop the imaginary part of c64; take real or abs"
        );
        // A GPU without f64 can still round it to f32.
        if self.dtype() == DType::F64 && matches!(dtype, DType::F16 | DType::BF16) {
            return self.to_dtype(DType::F32)?.to_dtype(dtype);
        }
        Self::apply("to_dtype", Function::Identity, &[self], self.dtype().lane(), dtype)
    }

    /// In the dtype that an op gives for this input: its own, or f32 if it is quantised.
    pub(crate) fn cast_like(&self, input: &Self) -> Result<Self> {
        self.to_dtype(input.dtype().computed())
    }

    /// In the dtype that kernels compute it in.
    pub(crate) fn widened(&self) -> Result<Self> {
        self.to_dtype(self.dtype().lane().dtype())
    }

    /// Runs a composite op on tensors or numbers, which become tensors of one lane's dtype. The
    /// result gets their common dtype.
    pub(super) fn in_common_dtype<const N: usize>(
        op: &'static str,
        yields: Yields,
        operands: [Operand<'_>; N],
        compute: impl FnOnce([Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let (wide, dtype) = Self::widen_together(op, yields, &operands)?;
        compute(wide.try_into().expect("there is one for each"))?.to_dtype(dtype)
    }

    /// The operands, and the result's dtype. It is not generic, so that it is compiled once.
    fn widen_together(
        op: &'static str,
        yields: Yields,
        operands: &[Operand<'_>],
    ) -> Result<(Vec<Self>, DType)> {
        let dtype = common_dtype(operands);
        let dtype = if yields == Yields::Float && !dtype.is_inexact() { DType::F32 } else { dtype };
        let wide = expanded(op, operands, dtype.lane().dtype(), true)?;
        Ok((wide, if yields == Yields::Bool { DType::Bool } else { dtype }))
    }

    /// Runs a composite op on floats in f32 or f64, so that a 16-bit result is rounded only once.
    pub(super) fn in_full_width(
        &self,
        op: &'static str,
        compute: impl FnOnce(Self) -> Result<Self>,
    ) -> Result<Self> {
        self.require_float(op)?;
        compute(self.widened()?)?.cast_like(self)
    }

    pub(crate) fn require_float(&self, op: &'static str) -> Result<()> {
        require!(
            self.dtype().is_float(),
            op,
            "it takes floats, not {}; cast with to_dtype",
            self.dtype()
        );
        Ok(())
    }
}
