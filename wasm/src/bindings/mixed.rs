//! Mixed-precision training.

use coracle::{Error, Result, optim::GradScaler};
use futures::lock::Mutex;
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;

use super::{
    handles::{get, insert, tensor},
    ops::{self, recorded},
    training::{between_steps, stepping},
};
use crate::js::Thrown;

/// Locked during a step.
type SharedScaler = Mutex<GradScaler>;

/// `work` does not throw.
#[wasm_bindgen]
pub fn autocast(dtype: u32, work: &Function) {
    let _ = coracle::autocast(ops::dtype(dtype), || Ok(work.call0(&JsValue::NULL)));
}

#[wasm_bindgen(js_name = newScaler)]
pub fn new_scaler() -> u32 {
    insert(SharedScaler::default())
}

fn with_scaler<T>(scaler: u32, work: impl FnOnce(&mut GradScaler) -> Result<T>) -> Result<T> {
    let busy = || Error::invalid("GradScaler", "it is in the middle of a step; await that first");
    get::<SharedScaler>(scaler).try_lock().ok_or_else(busy).and_then(|mut it| work(&mut it))
}

/// JS shows the factor as a field, which the user may have set.
#[wasm_bindgen(js_name = scaleLoss)]
pub fn scale_loss(scaler: u32, factor: f64, loss: u32, is_recording: bool) -> Thrown<u32> {
    let scale = |scaler: &mut GradScaler| {
        let (own, good_steps) = scaler.state();
        if factor != own {
            *scaler = GradScaler::new(factor, good_steps)?;
        }
        scaler.scale(&tensor(loss)).map(insert)
    };
    recorded(is_recording, || with_scaler(scaler, scale))
}

#[wasm_bindgen]
pub fn unscale(scaler: u32, optimizer: u32) -> Thrown<()> {
    between_steps(optimizer, |optimizer| with_scaler(scaler, |it| it.unscale(optimizer)))
}

/// Whether the step was taken, and the next factor.
#[wasm_bindgen(js_name = takeScaledStep, unchecked_return_type = "Promise<[boolean, number]>")]
pub fn take_scaled_step(scaler: u32, optimizer: u32) -> Promise {
    let scaler = get::<SharedScaler>(scaler);
    stepping(optimizer, async move |optimizer| {
        let mut scaler = scaler.lock().await;
        let is_taken = scaler.step(optimizer).await?;
        Ok((is_taken, scaler.state().0))
    })
}
