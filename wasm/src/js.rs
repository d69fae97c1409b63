//! Small helpers for calling the browser.

use js_sys::{Array, Function, Promise, Reflect};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

/// What JavaScript threw.
pub(crate) type Thrown<T> = Result<T, JsValue>;

/// Waits for a promise of a known type.
pub(crate) async fn settled<T: JsCast>(promise: impl JsCast) -> Thrown<T> {
    Ok(JsFuture::from(promise.unchecked_into::<Promise>()).await?.unchecked_into())
}

/// A promise, and the functions that fulfil and reject it.
pub(crate) fn pending_promise() -> (Promise, Function, Function) {
    let mut settlers = None;
    let promise = Promise::new(&mut |resolve, reject| settlers = Some((resolve, reject)));
    let (resolve, reject) = settlers.expect("a promise runs its executor at once");
    (promise, resolve, reject)
}

/// Keeps the browser from reporting that a promise which nobody waits for was rejected.
pub(crate) fn ignore(promise: impl JsCast + 'static) {
    wasm_bindgen_futures::spawn_local(async { drop(settled::<JsValue>(promise).await) });
}

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(call: &Function, milliseconds: u32, argument: &JsValue) -> JsValue;
    #[wasm_bindgen(js_name = clearTimeout)]
    fn clear_timeout(timer: &JsValue);
}

pub(crate) async fn sleep(seconds: u32) {
    let timer =
        Promise::new(&mut |wake, _| drop(set_timeout(&wake, seconds * 1000, &JsValue::NULL)));
    let _ = settled::<JsValue>(timer).await;
}

/// Like [`settled`], but it gives up after so many seconds.
pub(crate) async fn settled_within<T: JsCast>(seconds: u32, promise: impl JsCast) -> Thrown<T> {
    let (mut timer, message) = (JsValue::NULL, format!("no answer for {seconds} seconds"));
    let late =
        Promise::new(&mut |_, fail| timer = set_timeout(&fail, seconds * 1000, &(&message).into()));
    let outcome = settled(Promise::race(&Array::of2(promise.as_ref(), &late))).await;
    clear_timeout(&timer);
    outcome
}

/// A property, or `undefined` if there is not even an object.
pub(crate) fn property(object: &JsValue, name: &str) -> JsValue {
    Reflect::get(object, &name.into()).unwrap_or_default()
}

/// A global's property by its dotted path, if this browser has it.
pub(crate) fn feature(path: &str) -> Option<JsValue> {
    let found = path.split('.').fold(js_sys::global().into(), |it, name| property(&it, name));
    found.is_truthy().then_some(found)
}

/// The message of an exception.
pub(crate) fn describe(thrown: &JsValue) -> String {
    let texts = [property(thrown, "message"), property(thrown, "name"), thrown.clone()];
    let text = texts.iter().filter_map(JsValue::as_string).find(|text| !text.is_empty());
    text.unwrap_or_else(|| "unknown error".into())
}
