//! Small helpers for calling the browser.

use js_sys::{Promise, Reflect};
use wasm_bindgen::{JsCast, JsValue};
use wasm_bindgen_futures::JsFuture;

/// What JavaScript threw.
pub(crate) type Thrown<T> = Result<T, JsValue>;

/// Waits for a promise of a known type.
pub(crate) async fn settled<T: JsCast>(promise: impl JsCast) -> Thrown<T> {
    Ok(JsFuture::from(promise.unchecked_into::<Promise>()).await?.unchecked_into())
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
