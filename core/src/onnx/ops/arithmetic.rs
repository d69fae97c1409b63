//! Ops on each element, and products.

use super::{
    Call, Op,
    Rule::{One, Same, Test},
    call::plus,
    op,
};
use crate::{
    DType, Result, Tensor,
    onnx::{ElementType, value::Value},
};

/// Rows for ops with no attribute that are one method of a tensor.
macro_rules! rows {
    (unary { $($name:literal $unary:ident)* } binary { $($other:literal $since:literal $rule:ident $binary:ident)* } $($rest:expr,)*) => {
        &[
            $(op($name, 1, "T", "", Same(|_, x| x.$unary())),)*
            $(op($other, $since, "TT", "", $rule(|call, x| x.$binary(&call.tensor(1)?))),)*
            $($rest,)*
        ]
    };
}

const CASTING: &str = "!to:e saturate:i round_mode:s";

pub(super) const OPS: &[Op] = rows! {
    unary {
        "Acos" acos "Acosh" acosh "Asin" asin "Asinh" asinh "Atan" atan "Atanh" atanh "Ceil" ceil
        "Cos" cos "Cosh" cosh "Erf" erf "Exp" exp "Floor" floor "HardSwish" hardswish "Log" log
        "Mish" mish "Not" logical_not "Reciprocal" reciprocal "Relu" relu "Round" round
        "Sigmoid" sigmoid "Sign" sign "Sin" sin "Sinh" sinh "Sqrt" sqrt "Tan" tan "Tanh" tanh
    }
    binary {
        "Add" 7 Same add  "Sub" 7 Same sub  "Mul" 7 Same mul
        "And" 7 Test logical_and  "Or" 7 Test logical_or  "Xor" 7 Test logical_xor
        "BitwiseAnd" 18 Same bitwise_and  "BitwiseOr" 18 Same bitwise_or  "BitwiseXor" 18 Same bitwise_xor
        "Equal" 7 Test eq  "Less" 7 Test lt  "LessOrEqual" 12 Test le
        "Greater" 7 Test gt  "GreaterOrEqual" 12 Test ge
    }
    op("Abs", 1, "T", "", Same(|_, x| x.abs())),
    op("Neg", 1, "T", "", Same(|_, x| x.neg())),
    op("Div", 7, "TT", "", Same(|call, x| {
        if x.dtype().is_float() { x.div(call.tensor(1)?) } else { x.div_trunc(divisor(call)?) }
    })),
    op("Mod", 10, "TT", "fmod:i", Same(|call, x| {
        if call.flag("fmod") { x.fmod(divisor(call)?) } else { x.remainder(divisor(call)?) }
    })),
    op("Pow", 7, "TT", "", Same(power)),
    op("Sum", 6, "T*", "", Same(|call, x| combine(call, x, Tensor::add))),
    op("Max", 6, "T*", "", Same(|call, x| combine(call, x, Tensor::maximum))),
    op("Min", 6, "T*", "", Same(|call, x| combine(call, x, Tensor::minimum))),
    op("Mean", 6, "T*", "", Same(|call, x| combine(call, x, Tensor::add)?.div(call.values().count() as f64))),
    op("BitwiseNot", 18, "T", "", Same(|_, x| x.bitwise_not())),
    op("BitShift", 11, "TT", "!direction:s=LEFT|RIGHT", Same(shift)),
    op("Clip", 6, "Tss", "min:f max:f", Same(clip)),
    op("Where", 9, "TTT", "", One(|call| {
        Value::exactly(call.value(1).element, &call.stored(0)?.where_cond(call.stored(1)?, call.stored(2)?)?)
    })),
    // Both attributes are about 8-bit floats, which are refused.
    op("Cast", 6, "T", CASTING, One(|call| cast(call, call.element("to").expect("it is required")))),
    op("CastLike", 15, "TT", "saturate:i round_mode:s", One(|call| cast(call, call.value(1).element))),
    op("IsNaN", 9, "T", "", Test(|_, x| x.isnan())),
    op("IsInf", 10, "T", "detect_negative:i detect_positive:i", Test(|call, x| {
        let [negative, positive] = ["detect_negative", "detect_positive"].map(|it| call.int(it, 1) != 0);
        x.isinf()?.logical_and(&x.lt(0)?.where_cond(negative, positive)?)
    })),

    op("Celu", 12, "T", "alpha:f", Same(|call, x| {
        let alpha = call.float("alpha", 1.0);
        x.gt(0)?.where_cond(&x, x.clamp_max(0)?.div(alpha)?.expm1()?.mul(alpha)?)
    })),
    op("Elu", 1, "T", "alpha:f", Same(|call, x| x.elu(call.float("alpha", 1.0)))),
    op("Selu", 6, "T", "alpha:f gamma:f", Same(|call, x| {
        x.elu(call.float("alpha", 1.673_263_192_176_818_8))?.mul(call.float("gamma", 1.050_701_022_148_132_3))
    })),
    op("Gelu", 20, "T", "approximate:s=none|tanh", Same(|call, x| {
        if call.text("approximate", "none") == "tanh" { x.gelu_tanh() } else { x.gelu() }
    })),
    op("com.microsoft.Gelu", 1, "T", "", Same(|_, x| x.gelu())),
    op("com.microsoft.BiasGelu", 1, "TT", "", Same(|call, x| x.add(call.tensor(1)?)?.gelu())),
    op("com.microsoft.FastGelu", 1, "Tt", "", Same(|call, x| plus(x, call.optional(1)?)?.gelu_tanh())),
    op("HardSigmoid", 1, "T", "alpha:f beta:f", Same(|call, x| {
        x.mul(call.float("alpha", 0.2))?.add(call.float("beta", 0.5))?.clamp(0, 1)
    })),
    op("LeakyRelu", 1, "T", "alpha:f", Same(|call, x| x.leaky_relu(call.float("alpha", 0.01)))),
    op("PRelu", 7, "TT", "", Same(|call, x| x.gt(0)?.where_cond(&x, x.mul(call.tensor(1)?)?))),
    op("Shrink", 9, "T", "bias:f lambd:f", Same(|call, x| {
        let shrunk = x.sub(x.sign()?.mul(call.float("bias", 0.0))?)?;
        x.abs()?.gt(call.float("lambd", 0.5))?.where_cond(shrunk, 0)
    })),
    op("Softplus", 1, "T", "", Same(|_, x| x.softplus(1.0, 20.0))),
    op("Softsign", 1, "T", "", Same(|_, x| x.div(x.abs()?.add(1)?))),
    op("Swish", 24, "T", "alpha:f", Same(|call, x| x.mul(x.mul(call.float("alpha", 1.0))?.sigmoid()?))),
    op("ThresholdedRelu", 10, "T", "alpha:f", Same(|call, x| x.gt(call.float("alpha", 1.0))?.where_cond(&x, 0))),

    op("MatMul", 1, "TT", "", Same(|call, x| x.matmul(&call.stored(1)?))),
    op("Gemm", 7, "TTt", "alpha:f beta:f transA:i transB:i", Same(gemm)),
    op("Einsum", 12, "T*", "!equation:s", Same(|call, _| {
        let operands = (0..call.values().count()).map(|at| call.tensor(at)).collect::<Result<Vec<_>>>()?;
        Tensor::einsum(call.text("equation", ""), &operands.iter().collect::<Vec<_>>())
    })),
};

fn combine(
    call: &Call<'_>,
    first: Tensor,
    with: fn(&Tensor, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    (1..call.values().count()).try_fold(first, |all, at| with(&all, call.tensor(at)?))
}

/// A kernel gives zero for an integer over zero.
fn divisor(call: &Call<'_>) -> Result<Tensor> {
    let (divisor, problem) = (call.tensor(1)?, "it divides an integer by zero");
    match call.known(1) {
        _ if divisor.dtype().is_float() => {}
        Some(known) => ensure!(!known.ints().contains(&0), "{problem}"),
        None => call
            .context
            .doubt(&divisor.eq(0)?, format!("{} {:?}: {problem}", call.op.name, call.name))?,
    }
    Ok(divisor)
}

fn power(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let exponent = call.value(1);
    match exponent.number().filter(|_| exponent.shape().len() <= x.ndim()) {
        Some(2.0) => x.square(),
        Some(3.0) => x.square()?.mul(&x),
        _ if x.dtype().is_float() => x.pow(call.tensor(1)?.to_dtype(x.dtype())?),
        _ => {
            // In floats, a whole power could come out a little low, and be rounded down.
            let exponent = call.tensor(1)?;
            let whole = x.pow(exponent.to_dtype(x.dtype())?)?;
            if !exponent.dtype().is_float() {
                return Ok(whole);
            }
            exponent.frac()?.eq(0)?.where_cond(whole, x.pow(exponent)?.to_dtype(x.dtype())?)
        }
    }
}

fn shift(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    match call.text("direction", "") {
        "LEFT" => x.bitwise_left_shift(call.tensor(1)?),
        _ => x.bitwise_right_shift(call.tensor(1)?),
    }
}

fn clip(call: &Call<'_>, mut x: Tensor) -> Result<Tensor> {
    for (at, name) in [(1, "min"), (2, "max")] {
        let listed = call.given_float(name).map(|it| Tensor::full((), it, x.dtype(), call.device));
        if let Some(bound) = call.optional(at)?.or(listed.transpose()?) {
            x = if at == 1 { x.clamp_min(bound) } else { x.clamp_max(bound) }?;
        }
    }
    Ok(x)
}

fn cast(call: &Call<'_>, to: ElementType) -> Result<Value> {
    let mut x = call.stored(0)?;
    if x.dtype().is_float() && to.dtype() == DType::I64 {
        // ONNX leaves these open. T5 makes them and drops them.
        x = x.nan_to_num(0.0, Some(0.0), Some(0.0))?;
    }
    Value::of(to, &x)
}

fn gemm(call: &Call<'_>, a: Tensor) -> Result<Tensor> {
    let b = call.stored(1)?;
    ensure!(a.ndim() == 2 && b.ndim() == 2, "{a:?} and {b:?} must be matrices");
    let turned = |it: Tensor, name| if call.flag(name) { it.transpose(0, 1) } else { Ok(it) };
    let scaled = |it: Tensor, name| match call.float(name, 1.0) {
        1.0 => Ok(it),
        factor => it.mul(factor),
    };
    let product = scaled(turned(a, "transA")?.matmul(&turned(b, "transB")?)?, "alpha")?;
    match call.optional(2)?.filter(|_| call.float("beta", 1.0) != 0.0) {
        Some(c) => product.add(scaled(c, "beta")?),
        None => Ok(product),
    }
}
