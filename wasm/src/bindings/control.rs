//! `compile`, `cond` and `forLoop`, whose functions are JS.

use std::cell::Cell;

use coracle::{
    Compiled, Error, Result, Scalar, Tensor, compile,
    nn::{Buffer, Mode, Module},
};
use futures::lock::Mutex;
use js_sys::{Function, Promise, Uint32Array};
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get, insert},
    ops::recorded,
    results::{Output, promise_now},
    training::{SharedOptimizer, parameters},
};
use crate::js::Thrown;

type Traceable = Box<dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>>;

struct CompiledFunction {
    /// Locked during a call.
    compiled: Mutex<Compiled<Traceable>>,
    /// They follow the flags of JS that the trace depends on.
    modes: Vec<Mode>,
}

thread_local! {
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_tracing() -> bool {
    IS_TRACING.get()
}

/// The function owns the handles that it takes, and gives up those that it returns. In place of
/// throwing it returns nothing, and the TypeScript has the exception.
pub(super) fn trace(function: &Function, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let before = IS_TRACING.replace(true);
    let answer = function.call1(&JsValue::NULL, &inputs.to_vec().into_js());
    IS_TRACING.set(before);
    let results = answer.ok().and_then(|it| it.dyn_into::<Uint32Array>().ok());
    let results = results.ok_or_else(|| Error::invalid("tracing", "the function failed"))?;
    Ok(results.to_vec().into_iter().map(handles::take_tensor).collect())
}

#[wasm_bindgen(unchecked_return_type = "number[]")]
pub fn cond(
    predicate: u32,
    then: &Function,
    otherwise: &Function,
    is_recording: bool,
) -> Thrown<JsValue> {
    let predicate = handles::tensor(predicate);
    recorded(is_recording, || {
        coracle::cond(&predicate, || trace(then, &[]), || trace(otherwise, &[]))
            .map(Output::into_js)
    })
}

#[wasm_bindgen(js_name = forLoop, unchecked_return_type = "number[]")]
pub fn for_loop(
    count: usize,
    body: &Function,
    inputs: &[u32],
    is_recording: bool,
) -> Thrown<JsValue> {
    let body = |inputs: Vec<Tensor>| trace(body, &inputs);
    recorded(is_recording, || {
        coracle::for_loop(count, body, handles::tensors(inputs)).map(Output::into_js)
    })
}

#[wasm_bindgen(js_name = newCompiled)]
pub fn new_compiled(function: Function, trained: &[u32], buffers: &[u32], flags: usize) -> u32 {
    let buffers: Vec<_> = buffers.iter().map(|&it| Buffer::clone(&get(it))).collect();
    let modes: Vec<_> = (0..flags).map(|_| Mode::default()).collect();
    let function: Traceable = Box::new(move |inputs| trace(&function, inputs));
    let compiled =
        compile(function).with_state(&parameters(trained)).with_state(&buffers).with_state(&modes);
    insert(CompiledFunction { compiled: compiled.into(), modes })
}

/// A whole number is an integer, as it is for an op.
fn scalar(number: f64) -> Scalar {
    const MAX_SAFE_INTEGER: f64 = ((1u64 << 53) - 1) as f64;
    let is_whole = (number as i64 as f64).to_bits() == number.to_bits();
    if is_whole && number.abs() <= MAX_SAFE_INTEGER {
        (number as i64).into()
    } else {
        number.into()
    }
}

/// It gives the results, the number of compilations, and their milliseconds.
#[wasm_bindgen(js_name = callCompiled, unchecked_return_type = "Promise<[number[], number, number]>")]
pub fn call_compiled(
    function: u32,
    optimizer: Option<u32>,
    inputs: &[u32],
    scalars: &[f64],
    flags: &[u8],
    is_recording: bool,
) -> Promise {
    let (function, optimizer) =
        (get::<CompiledFunction>(function), optimizer.map(get::<SharedOptimizer>));
    for (mode, &flag) in function.modes.iter().zip(flags) {
        if flag == 0 { mode.eval() } else { mode.train() }
    }
    let inputs = handles::tensors(inputs);
    let inputs: Vec<_> =
        inputs.into_iter().map(|it| if is_recording { it } else { it.detach() }).collect();
    let scalars: Vec<_> = scalars.iter().copied().map(scalar).collect();
    // It is traced now, while the flags of JS are as they were at the call.
    promise_now(async move {
        let mut compiled = function.compiled.lock().await;
        let results = match optimizer {
            Some(optimizer) => {
                compiled.step_with(&mut *optimizer.lock().await, inputs, &scalars).await?
            }
            None => compiled.call_with(inputs, &scalars).await?,
        };
        Ok((results, compiled.compilations() as u32, compiled.compile_time().as_secs_f64() * 1e3))
    })
}
