//! Results and errors, as JS gets them.

use std::cell::OnceCell;

use coracle::{BoxFuture, Error, ErrorKind, Result, Tensor};
use futures::TryFutureExt;
use js_sys::{Array, Function, Promise, Uint8Array};
use wasm_bindgen::prelude::*;

use super::{
    console, handles,
    tasks::{self, Start},
};

thread_local! {
    static MAKE_ERROR: OnceCell<Function> = const { OnceCell::new() };
    static EXPLAIN: OnceCell<Function> = const { OnceCell::new() };
}

/// Takes the function that makes an exception from a kind, a message and its details, and the one
/// that gives a trap a message.
#[wasm_bindgen]
pub fn start(make_error: Function, explain: Function) {
    EXPLAIN.with(|cell| drop(cell.set(explain)));
    MAKE_ERROR.with(|cell| drop(cell.set(make_error)));
    let _ = tracing::subscriber::set_global_default(console::Warnings);
    // A trap follows, which has no message.
    std::panic::set_hook(Box::new(|panic| {
        tasks::fail_all(&exception("panic", &format!("coracle {panic}"), JsValue::UNDEFINED));
    }));
}

fn exception(kind: &str, message: &str, details: JsValue) -> JsValue {
    let make = MAKE_ERROR.with(|cell| cell.get().cloned()).unwrap_throw();
    make.call3(&JsValue::NULL, &kind.into(), &message.into(), &details).unwrap_or_else(|it| it)
}

pub(super) fn explained(trap: &JsValue) -> JsValue {
    let explain = EXPLAIN.with(|cell| cell.get().cloned()).unwrap_throw();
    explain.call1(&JsValue::NULL, trap).unwrap_or_else(|it| it)
}

pub(super) fn thrown(error: Error) -> JsValue {
    let kind = match *error.kind() {
        ErrorKind::Budget { sufficient, .. } => {
            return exception("budget", &error.to_string(), (sufficient.0 as f64).into());
        }
        ErrorKind::Shader { line, column, .. } => {
            return exception("shader", &error.to_string(), array(&[line.into(), column.into()]));
        }
        #[cfg(feature = "science-bindings")]
        ErrorKind::Anomaly { .. } => "anomaly",
        #[cfg(feature = "science-bindings")]
        ErrorKind::Matrix { .. } => "matrix",
        ErrorKind::Cancelled => "cancelled",
        ErrorKind::Index { .. } => "index",
        ErrorKind::OutOfMemory(_) => "out-of-memory",
        ErrorKind::NoAdapter(_) => "no-adapter",
        ErrorKind::Device(_) => "device",
        ErrorKind::Lost(_) => "lost",
        ErrorKind::File { .. } => "file",
        ErrorKind::Model(_) => "model",
        ErrorKind::Context { .. } => "context",
        _ => "invalid",
    };
    exception(kind, &error.to_string(), JsValue::UNDEFINED)
}

/// A tensor becomes a new handle, and a tuple an array.
pub(super) trait Output {
    fn into_js(self) -> JsValue;
}

/// It becomes a promise.
pub(super) struct Later<T>(pub BoxFuture<'static, Result<T>>);

pub(super) fn promise<T: Output + 'static>(
    work: impl Future<Output = Result<T>> + 'static,
) -> Promise {
    // A read can be refused only while the trace lasts.
    #[cfg(feature = "extra-bindings")]
    let start = if super::control::is_tracing() { Start::Now } else { Start::Soon };
    #[cfg(not(feature = "extra-bindings"))]
    let start = Start::Soon;
    tasks::spawn(Box::pin(work.map_ok(T::into_js)), start)
}

/// For work that must see things as they are at the call.
pub(super) fn promise_now<T: Output + 'static>(
    work: impl Future<Output = Result<T>> + 'static,
) -> Promise {
    tasks::spawn(Box::pin(work.map_ok(T::into_js)), Start::Now)
}

pub(super) fn array(items: &[JsValue]) -> JsValue {
    items.iter().collect::<Array>().into()
}

/// Data that is copied out of wasm memory.
pub(super) struct Bytes(pub Vec<u8>);

macro_rules! outputs {
    ($(<$($generic:ident),*> |$value:pat_param, $type:ty| $js:expr;)*) => {$(
        impl<$($generic: Output + 'static),*> Output for $type {
            fn into_js(self) -> JsValue {
                let $value = self;
                $js
            }
        }
    )*};
}

outputs! {
    <> |(), ()| JsValue::UNDEFINED;
    <> |value, JsValue| value;
    <> |number, u32| number.into();
    <> |number, f64| number.into();
    <> |flag, bool| flag.into();
    <> |text, String| text.into();
    <> |Bytes(bytes), Bytes| Uint8Array::from(&bytes[..]).into();
    <> |tensor, Tensor| handles::insert(tensor).into();
    <T> |value, Option<T>| value.map_or(JsValue::UNDEFINED, T::into_js);
    <T> |items, Vec<T>| items.into_iter().map(T::into_js).collect::<Array>().into();
    <T> |Later(work), Later<T>| promise(work).into();
    <A, B> |(a, b), (A, B)| array(&[a.into_js(), b.into_js()]);
    <A, B, C> |(a, b, c), (A, B, C)| array(&[a.into_js(), b.into_js(), c.into_js()]);
}
