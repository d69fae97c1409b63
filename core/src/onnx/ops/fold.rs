//! The arithmetic that shapes and masks need, on the host. What is not here, or would overflow, is
//! left to the device.

use super::Call;
use crate::{
    Scalar::{self, Float, Int},
    Tensor,
    onnx::{
        ElementType,
        known::{Known, is_small},
        value::Value,
    },
};

type OnInts = fn(i64, i64) -> Option<i64>;
type OnFloats = fn(f64, f64) -> f64;

fn floor_mod(a: i64, b: i64) -> Option<i64> {
    a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
}

/// An op with one input gets it twice.
fn arithmetic(call: &Call<'_>) -> Option<(OnInts, OnFloats)> {
    Some(match call.op.name {
        "Add" => (i64::checked_add, |a, b| a + b),
        "Sub" => (i64::checked_sub, |a, b| a - b),
        "Mul" => (i64::checked_mul, |a, b| a * b),
        "Div" => (i64::checked_div, |a, b| a / b),
        "Mod" if call.flag("fmod") => (i64::checked_rem, |a, b| a % b),
        "Mod" => (floor_mod, |a, b| a - b * (a / b).floor()),
        "Pow" => (|a, b| a.checked_pow(b.try_into().ok()?), libm::pow),
        "Min" => (|a, b| Some(a.min(b)), |a, b| if a < b || a.is_nan() { a } else { b }),
        "Max" => (|a, b| Some(a.max(b)), |a, b| if a > b || a.is_nan() { a } else { b }),
        "Neg" => (|a, _| a.checked_neg(), |a, _| -a),
        "Abs" => (|a, _| a.checked_abs(), |a, _| a.abs()),
        "Floor" => (|a, _| Some(a), |a, _| a.floor()),
        "Ceil" => (|a, _| Some(a), |a, _| a.ceil()),
        "Sqrt" => (|_, _| None, |a, _| a.sqrt()),
        "Reciprocal" => (|_, _| None, |a, _| a.recip()),
        "And" => (|a, b| Some(a & b), f64::min),
        "Or" => (|a, b| Some(a | b), f64::max),
        "Not" => (|a, _| Some(i64::from(a == 0)), |a, _| f64::from(a == 0.0)),
        _ => return None,
    })
}

/// Whether it holds for less, for equal and for greater.
fn comparison(op: &str) -> Option<[bool; 3]> {
    Some(match op {
        "Less" => [true, false, false],
        "LessOrEqual" => [true, true, false],
        "Equal" => [false, true, false],
        "GreaterOrEqual" => [false, true, true],
        "Greater" => [false, false, true],
        _ => return None,
    })
}

/// Broadcasts the first `count` inputs. `each` gets their first, second and last elements.
fn map(
    call: &Call<'_>,
    count: usize,
    element: ElementType,
    each: &dyn Fn([Scalar; 3]) -> Option<Scalar>,
) -> Option<Value> {
    let inputs = call.values().take(count).map(Value::as_known).collect::<Option<Vec<_>>>()?;
    let shape = inputs
        .iter()
        .try_fold(Vec::new(), |shape, it| Tensor::broadcast_shapes(&shape, &it.shape).ok());
    let shape = shape.filter(|it| is_small(it))?;
    let inputs: Vec<_> = inputs.iter().map(|it| it.expand(&shape)).collect();
    let result =
        |at| element.number(each([0, 1, 2].map(|it| inputs[it.min(count - 1)].numbers[at]))?);
    let numbers = (0..inputs[0].numbers.len()).map(result).collect::<Option<Vec<_>>>()?;
    Some(Value::known(element, Known::new(&shape, numbers)))
}

pub(super) fn fold(call: &Call<'_>) -> Option<Value> {
    let (first, count) = (call.given(0)?, call.values().count());
    let known = first.as_known()?;
    match call.op.name {
        "Cast" => map(call, 1, call.element("to")?, &|[a, ..]| Some(a)),
        "CastLike" => map(call, 1, call.value(1).element, &|[a, ..]| Some(a)),
        "Where" => {
            map(call, 3, call.value(1).element, &|[a, b, c]| Some(if a == Int(0) { c } else { b }))
        }
        "ReduceProd"
            if first.element == ElementType::I64 && known.shape.len() == 1 && count == 1 =>
        {
            let reduces =
                !call.flag("noop_with_empty_axes") && call.ints("axes").is_none_or(|it| it == [0]);
            let product =
                known.ints().into_iter().try_fold(1, i64::checked_mul).filter(|_| reduces)?;
            let shape: &[usize] = if call.int("keepdims", 1) == 0 { &[] } else { &[1] };
            Some(Value::known(first.element, Known::new(shape, [Int(product)])))
        }
        _ if count > 2 => None,
        name => {
            if let Some(outcomes) = comparison(name) {
                return map(call, count, ElementType::Bool, &|[a, b, _]| {
                    let order = match (a, b) {
                        (Int(a), Int(b)) => Some(a.cmp(&b)),
                        _ => a.as_f64().partial_cmp(&b.as_f64()),
                    };
                    Some(order.is_some_and(|it| outcomes[(it as i8 + 1) as usize]).into())
                });
            }
            let (on_ints, on_floats) = arithmetic(call)?;
            map(call, count, first.element, &|[a, b, _]| match (a, b) {
                (Int(a), Int(b)) => on_ints(a, b).map(Int),
                _ => Some(Float(on_floats(a.as_f64(), b.as_f64()))),
            })
        }
    }
}
