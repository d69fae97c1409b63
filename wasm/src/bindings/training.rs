//! Parameters, buffers and optimizers. The layers themselves are a few lines of TypeScript each.

use coracle::{
    Error, Result, autograd,
    nn::{Buffer, Parameter},
    optim::{self, Adam, AdamW, Optimizer, Rule, Schedule, Sgd},
};
use js_sys::{Function, Promise, Uint32Array};
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get, insert, tensor},
    results::{Output, promise_now, thrown},
};
use crate::js::{Thrown, settled};

/// Locked during a step.
pub(super) type SharedOptimizer = futures::lock::Mutex<Optimizer>;

#[wasm_bindgen(js_name = newParameter)]
pub fn new_parameter(value: u32) -> Thrown<u32> {
    Parameter::new(tensor(value)).map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = newBuffer)]
pub fn new_buffer(value: u32) -> u32 {
    insert(Buffer::new(tensor(value)))
}

#[wasm_bindgen(js_name = setCell)]
pub fn set_cell(cell: u32, value: u32) -> Thrown<()> {
    match handles::any(cell).downcast_ref::<Parameter>() {
        Some(parameter) => parameter.set(&tensor(value)),
        None => get::<Buffer>(cell).set(&tensor(value)),
    }
    .map_err(thrown)
}

#[wasm_bindgen(js_name = setRequiresGrad)]
pub fn set_requires_grad(parameter: u32, requires_grad: bool) {
    get::<Parameter>(parameter).set_requires_grad(requires_grad);
}

#[wasm_bindgen(js_name = zeroParameterGrad)]
pub fn zero_parameter_grad(parameter: u32) {
    get::<Parameter>(parameter).zero_grad();
}

pub(super) fn parameters(handles: &[u32]) -> Vec<Parameter> {
    handles.iter().map(|&handle| Parameter::clone(&get(handle))).collect()
}

#[wasm_bindgen(js_name = sgdRule)]
pub fn sgd_rule(lr: f64, momentum: f64, dampening: f64, nesterov: bool, weight_decay: f64) -> u32 {
    let rule = Sgd::new(lr).momentum(momentum).dampening(dampening).nesterov(nesterov);
    insert(Rule::from(rule.weight_decay(weight_decay)))
}

#[wasm_bindgen(js_name = adamRule)]
pub fn adam_rule(lr: f64, beta1: f64, beta2: f64, eps: f64, decay: f64, is_decoupled: bool) -> u32 {
    let rule: Rule = match is_decoupled {
        true => AdamW::new(lr).betas(beta1, beta2).eps(eps).weight_decay(decay).into(),
        false => Adam::new(lr).betas(beta1, beta2).eps(eps).weight_decay(decay).into(),
    };
    insert(rule)
}

#[wasm_bindgen(js_name = newOptimizer)]
pub fn new_optimizer(
    group: &[u32],
    rule: u32,
    warmup: f64,
    steps: f64,
    final_factor: f64,
) -> Thrown<u32> {
    let schedule = Schedule::cosine(steps as u64, final_factor).warmup(warmup as u64);
    let optimizer = Optimizer::new(parameters(group), *get::<Rule>(rule)).map_err(thrown)?;
    Ok(insert(SharedOptimizer::new(optimizer.with_schedule(schedule))))
}

fn busy() -> Error {
    Error::invalid("optimizer", "it is in the middle of a step; await that first")
}

/// Starts a step with the gradients as they are at the call, and refuses other calls until it ends.
pub(super) fn stepping<T: Output + 'static>(
    optimizer: u32,
    step: impl AsyncFnOnce(&mut Optimizer) -> Result<T> + 'static,
) -> Promise {
    let optimizer = get::<SharedOptimizer>(optimizer);
    promise_now(async move {
        let mut optimizer = optimizer.try_lock().ok_or_else(busy)?;
        let outcome = step(&mut optimizer).await;
        // The CPU ends a step within the call. A missing `await` must show there as it does on a GPU.
        let _ = settled::<JsValue>(Promise::resolve(&JsValue::UNDEFINED)).await;
        outcome
    })
}

pub(super) fn between_steps<T>(
    optimizer: u32,
    work: impl FnOnce(&mut Optimizer) -> Result<T>,
) -> Thrown<T> {
    let optimizer = get::<SharedOptimizer>(optimizer);
    optimizer.try_lock().ok_or_else(busy).and_then(|mut it| work(&mut it)).map_err(thrown)
}

#[wasm_bindgen(js_name = addGroup)]
pub fn add_group(optimizer: u32, group: &[u32], rule: u32) -> Thrown<usize> {
    between_steps(optimizer, |it| it.add_group(parameters(group), *get::<Rule>(rule)))
}

#[wasm_bindgen(js_name = learningRate)]
pub fn learning_rate(optimizer: u32, group: usize) -> Thrown<Option<f64>> {
    between_steps(optimizer, |it| Ok(it.lr(group)))
}

#[wasm_bindgen(js_name = setLearningRate)]
pub fn set_learning_rate(optimizer: u32, group: usize, lr: f64) -> Thrown<()> {
    between_steps(optimizer, |it| it.set_lr(group, lr))
}

#[wasm_bindgen(js_name = stepsTaken)]
pub fn steps_taken(optimizer: u32) -> Thrown<f64> {
    between_steps(optimizer, |it| Ok(it.steps() as f64))
}

#[wasm_bindgen(js_name = zeroGrad)]
pub fn zero_grad(optimizer: u32) -> Thrown<()> {
    between_steps(optimizer, |it| {
        it.zero_grad();
        Ok(())
    })
}

#[wasm_bindgen(js_name = takeStep, unchecked_return_type = "Promise<void>")]
pub fn take_step(optimizer: u32, clears: bool) -> Promise {
    stepping(
        optimizer,
        async move |it| {
            if clears { it.step_and_zero_grad().await } else { it.step().await }
        },
    )
}

/// `work` returns the handles of its results, and does not throw.
#[wasm_bindgen]
pub fn checkpoint(work: &Function) {
    let results = || work.call0(&JsValue::NULL).unwrap_throw().unchecked_into::<Uint32Array>();
    let _ = autograd::checkpoint(|| Ok(handles::tensors(&results().to_vec())));
}

#[wasm_bindgen(js_name = clipGradNorm)]
pub fn clip_grad_norm(group: &[u32], max_norm: f64) -> Thrown<u32> {
    optim::clip_grad_norm(&parameters(group), max_norm).map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = clipGradValue)]
pub fn clip_grad_value(group: &[u32], limit: f64) -> Thrown<()> {
    optim::clip_grad_value(&parameters(group), limit).map_err(thrown)
}
