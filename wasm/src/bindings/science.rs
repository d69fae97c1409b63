//! The transforms, anomaly mode and the optimizers of `coracle/science`. Their functions are JS.

use coracle::{
    Error, Result, Tensor,
    autograd::{self, AnomalyWatch, GradcheckOptions},
    optim::{Adagrad, Lbfgs, LbfgsOptions, Muon, RmsProp, Rule},
};
use futures::lock::Mutex;
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;

use super::{
    control::trace,
    handles::{self, get, insert},
    ops::recorded,
    results::{Output, promise_now, thrown},
    training::parameters,
};
use crate::js::Thrown;

/// The TypeScript has checked that it gives one tensor.
fn call(function: &Function, inputs: &[Tensor]) -> Result<Tensor> {
    Ok(trace(function, inputs)?.remove(0))
}

/// `given` are the tangents of `jvp`, or the weight of `vjp`. Those two give the function's result first.
#[wasm_bindgen(unchecked_return_type = "number[]")]
pub fn transform(
    name: &str,
    function: &Function,
    inputs: &[u32],
    given: &[u32],
    is_recording: bool,
) -> Thrown<JsValue> {
    let (inputs, given) = (handles::tensors(inputs), handles::tensors(given));
    let (all, each): (Vec<_>, Vec<_>) = (inputs.iter().collect(), given.iter().collect());
    let of_one = |x: &Tensor| call(function, std::slice::from_ref(x));
    let results = recorded(is_recording, || match name {
        "jacobian" => Ok(vec![autograd::jacobian(of_one, all[0])?]),
        "hessian" => Ok(vec![autograd::hessian(of_one, all[0])?]),
        "jvp" => {
            autograd::jvp(|it| call(function, it), &all, &each).map(|it| <[_; 2]>::from(it).into())
        }
        "vjp" => {
            let (result, grads) = autograd::vjp(|it| call(function, it), &all, each[0])?;
            Ok([vec![result], grads].concat())
        }
        _ => coracle::vmap(|it: Vec<Tensor>| trace(function, &it), inputs.clone()),
    });
    results.map(Output::into_js)
}

/// `tolerances` is empty, or has `atol` and `rtol`.
#[wasm_bindgen(unchecked_return_type = "Promise<void>")]
pub fn gradcheck(
    function: Function,
    inputs: &[u32],
    eps: Option<f64>,
    tolerances: &[f64],
) -> Promise {
    let mut options = eps.into_iter().fold(GradcheckOptions::default(), GradcheckOptions::eps);
    if let &[atol, rtol] = tolerances {
        options = options.tolerances(atol, rtol);
    }
    let inputs = handles::tensors(inputs);
    promise_now(async move {
        autograd::gradcheck(|it| call(&function, it), &inputs.iter().collect::<Vec<_>>(), options)
            .await
    })
}

/// `work` gets a function that says where the next op is called, and does not throw.
#[wasm_bindgen(js_name = detectAnomaly, unchecked_return_type = "Promise<void>")]
pub fn detect_anomaly(work: &Function) -> Thrown<Promise> {
    let watch = AnomalyWatch::start().map_err(thrown)?;
    let mut set_place = |place: String| watch.set_place(place);
    let _ = work.call1(
        &JsValue::NULL,
        ScopedClosure::<dyn FnMut(String)>::borrow_mut(&mut set_place).as_ref(),
    );
    Ok(promise_now(watch.finish()))
}

#[wasm_bindgen(js_name = rmsPropRule)]
pub fn rms_prop_rule(
    lr: f64,
    alpha: f64,
    eps: f64,
    weight_decay: f64,
    momentum: f64,
    centered: bool,
) -> u32 {
    let rule = RmsProp::new(lr).alpha(alpha).eps(eps).weight_decay(weight_decay);
    insert(Rule::from(rule.momentum(momentum).centered(centered)))
}

#[wasm_bindgen(js_name = adagradRule)]
pub fn adagrad_rule(lr: f64, lr_decay: f64, weight_decay: f64, initial: f64, eps: f64) -> u32 {
    let rule = Adagrad::new(lr).lr_decay(lr_decay).weight_decay(weight_decay);
    insert(Rule::from(rule.initial_accumulator_value(initial).eps(eps)))
}

#[wasm_bindgen(js_name = muonRule)]
pub fn muon_rule(
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    steps: u8,
    matches_adamw: bool,
) -> u32 {
    let rule = Muon::new(lr).weight_decay(weight_decay).momentum(momentum).nesterov(nesterov);
    insert(Rule::from(rule.ns_steps(steps).match_rms_adamw(matches_adamw)))
}

/// `amounts` are the learning rate and the two tolerances, and `counts` the iterations, the history and any limit on calls.
#[wasm_bindgen(js_name = newLbfgs)]
pub fn new_lbfgs(
    trained: &[u32],
    amounts: &[f64],
    counts: &[usize],
    strong_wolfe: bool,
) -> Thrown<u32> {
    let options = LbfgsOptions::default()
        .lr(amounts[0])
        .tolerance_grad(amounts[1])
        .tolerance_change(amounts[2]);
    let options = options.max_iter(counts[0]).history_size(counts[1]).strong_wolfe(strong_wolfe);
    let options = counts[2..].iter().copied().fold(options, LbfgsOptions::max_eval);
    Lbfgs::new(parameters(trained), options).map(|it| insert(Mutex::new(it))).map_err(thrown)
}

#[wasm_bindgen(js_name = takeLbfgsStep, unchecked_return_type = "Promise<number>")]
pub fn take_lbfgs_step(optimizer: u32, closure: Function) -> Promise {
    let optimizer = get::<Mutex<Lbfgs>>(optimizer);
    let busy = || Error::invalid("LBFGS", "it is in the middle of a step; await that first");
    promise_now(
        async move { optimizer.try_lock().ok_or_else(busy)?.step(|| call(&closure, &[])).await },
    )
}
