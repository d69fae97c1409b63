//! Turns the rows of `table.rs` into functions, and calls them by number.

use coracle::{
    AttentionOptions, ClassOptions, ConvOptions, DType, Device, Index, Interpolation, Operand,
    PadMode, PoolOptions, Reduction, Resize, Result, RunningStats, Scalar, ScatterReduce, Tensor,
    autograd::{Backward, no_grad},
    eval,
};
use wasm_bindgen::prelude::*;

use super::{
    arguments::{Arguments, Padding, Parameter},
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

#[derive(Clone, Copy)]
enum Rounding {
    None,
    Trunc,
    Floor,
}

#[derive(Clone, Copy)]
enum Approximation {
    None,
    Tanh,
}

const LINEAR: Interpolation = Interpolation::Linear { align_corners: false };

fn aligning(mode: Interpolation, align_corners: bool) -> Interpolation {
    match mode {
        Interpolation::Linear { .. } => Interpolation::Linear { align_corners },
        Interpolation::Cubic { .. } => Interpolation::Cubic { align_corners },
        other => other,
    }
}

/// Without a dimension, the position among all elements.
fn position(
    find: fn(&Tensor, isize, bool) -> Result<Tensor>,
    x: &Tensor,
    dim: Option<isize>,
    keepdim: bool,
) -> Result<Tensor> {
    let Some(dim) = dim else {
        let shape = vec![1i64; if keepdim { x.ndim() } else { 0 }];
        return find(&x.flatten(0, -1)?, 0, false)?.reshape(&shape[..]);
    };
    find(x, dim, keepdim)
}

fn convolution(
    stride: &[i64],
    padding: Padding<'_>,
    dilation: &[i64],
    groups: usize,
) -> ConvOptions {
    let options = ConvOptions::default().stride(stride).dilation(dilation).groups(groups);
    match padding {
        Padding(Some(sizes)) => options.padding(sizes),
        Padding(None) => options.same_padding(),
    }
}

fn pooling(
    kernel: &[i64],
    stride: Option<&[i64]>,
    padding: &[i64],
    ceil_mode: bool,
) -> PoolOptions {
    let stride = stride.filter(|sizes| !sizes.is_empty()).unwrap_or(kernel);
    PoolOptions::new(kernel).stride(stride).padding(padding).ceil_mode(ceil_mode)
}

fn classes(weight: Option<&Tensor>, ignore_index: i32, reduction: Reduction) -> ClassOptions {
    let options = ClassOptions::default().ignore_index(ignore_index).reduction(reduction);
    weight.into_iter().fold(options, ClassOptions::weight)
}

fn backward_pass(
    outputs: &[Tensor],
    weights: Option<&[Tensor]>,
    retain_graph: bool,
    create_graph: bool,
) -> Result<Backward> {
    let pass = match (outputs, weights) {
        ([output], None) => Backward::of(output)?,
        (_, Some(weights)) if weights.len() == outputs.len() => {
            Backward::weighted(&outputs.iter().zip(weights).collect::<Vec<_>>())?
        }
        _ => {
            return Err(coracle::Error::invalid(
                "grad",
                "gradOutputs needs a tensor for each output",
            ));
        }
    };
    let pass = if retain_graph { pass.retain_graph() } else { pass };
    Ok(if create_graph { pass.create_graph() } else { pass })
}
