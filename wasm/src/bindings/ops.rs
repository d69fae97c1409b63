//! Turns the rows of `table.rs` into functions, and calls them by number.

use coracle::{
    AttentionOptions, ClassOptions, ConvOptions, DType, Device, Index, Interpolation, Operand,
    PadMode, PoolOptions, Reduction, Resize, Result, RunningStats, Scalar, ScatterReduce, Tensor,
    autograd::{Backward, no_grad},
    eval,
};
use wasm_bindgen::prelude::*;

use super::{
    arguments::{Arguments, Parameter},
    handles,
    results::{Later, Output, thrown},
};
use crate::js::Thrown;

type Op = fn(&mut Arguments<'_>) -> Result<JsValue>;

macro_rules! words {
    ($($type:ident { $($word:literal => $value:expr,)* })*) => {$(
        impl Parameter<'_> for $type {
            fn read(arguments: &mut Arguments<'_>) -> Self {
                [$($value),*][usize::read(arguments)]
            }
        }
    )*};
}

macro_rules! ops {
    (const $rows:ident; $(
        $(#[doc = $doc:literal])*
        $($name:ident),+ ($($parameters:tt)*) -> $result:ty
        $(= $body:expr)? $(=> |$method:ident| $wrapper:expr)?;
    )*) => {
        const $rows: &[&[Op]] = &[$(
            row!([$($name)+] ($($parameters)*) $result, ($($body)?) ($($method $wrapper)?))
        ),*];
    };
}

macro_rules! row {
    ([$($name:ident)+] $parameters:tt $result:ty, $body:tt $wrapper:tt) => {
        &[$(|arguments| op!(arguments $name $parameters $result, $body $wrapper)),+]
    };
}

macro_rules! op {
    (
        $arguments:ident $name:ident
        ($($($parameter:ident: $type:ty $(= $default:expr)?),*);*) $result:ty, $($how:tt)*
    ) => {{
        $($(let $parameter = <$type>::read($arguments);)*)*
        let result: Result<$result> = body!($name($($($parameter),*),*) $($how)*);
        result.map(Output::into_js)
    }};
}

macro_rules! body {
    ($name:ident $parameters:tt () ()) => { Tensor::$name $parameters };
    ($name:ident $parameters:tt ($body:expr) ()) => { $body };
    ($name:ident $parameters:tt () ($method:ident $wrapper:expr)) => {{
        let $method = Tensor::$name;
        $wrapper
    }};
}

/// A future with its own clones of some tensors, so that JS may dispose of them meanwhile.
macro_rules! later {
    ($($tensor:ident),* => $work:expr) => {{
        $(let $tensor = $tensor.clone();)*
        Ok(Later(Box::pin(async move { $work })))
    }};
}

include!("table.rs");
include!("table_helpers.rs");

#[cfg(feature = "science-bindings")]
mod science;

/// Calls the op at a place in a row. `numbers` holds all arguments but the tensors and the device.
#[wasm_bindgen(js_name = callOp)]
pub fn call_op(
    row: usize,
    place: usize,
    numbers: &[f64],
    tensors: &[u32],
    device: Option<u32>,
    is_recording: bool,
) -> Thrown<JsValue> {
    let ops = SCALAR_ROWS.get(row).unwrap_or_else(|| &ROWS[row - SCALAR_ROWS.len()]);
    call(ops[place], numbers, tensors, device, is_recording)
}

fn call(
    op: Op,
    numbers: &[f64],
    tensors: &[u32],
    device: Option<u32>,
    is_recording: bool,
) -> Thrown<JsValue> {
    let integers: Vec<i64> = numbers.iter().map(|&number| number as i64).collect();
    let (tensors, device) = (handles::tensors(tensors), device.map(handles::get::<Device>));
    let mut arguments = Arguments::new(numbers, &integers, &tensors, device.as_deref());
    recorded(is_recording, || op(&mut arguments))
}

/// JS keeps track of `noGrad`, and says at each call whether it is in one.
pub(super) fn recorded<T>(is_recording: bool, work: impl FnOnce() -> Result<T>) -> Thrown<T> {
    if is_recording { work() } else { no_grad(work) }.map_err(thrown)
}

/// The dtype at a place in the table's list.
pub(super) fn dtype(number: u32) -> DType {
    DType::read(&mut Arguments::new(&[number.into()], &[number.into()], &[], None))
}
