//! Web Locks, which keep the tabs and workers of one site from writing the same files.

use js_sys::{Function, Object, Promise, Reflect};
use wasm_bindgen::prelude::*;
use web_sys::AbortSignal;

use crate::js::{Thrown, feature, pending_promise, settled};

#[wasm_bindgen]
extern "C" {
    // web-sys has this behind a compiler flag.
    type LockManager;

    #[wasm_bindgen(method, catch)]
    fn request(
        this: &LockManager,
        name: &str,
        options: &Object,
        holder: &JsValue,
    ) -> Thrown<Promise>;
}

/// Held until it is dropped, or its tab is closed.
pub(crate) struct Lock {
    release: Function,
}

impl Lock {
    /// Waits for whoever holds the lock.
    pub async fn acquire(name: &str, signal: Option<&AbortSignal>) -> Thrown<Self> {
        let signal = signal.map_or(JsValue::UNDEFINED, JsValue::from);
        Ok(Self::request(name, "signal", &signal).await?.0)
    }

    /// `None` if another holds it.
    pub async fn try_acquire(name: &str) -> Thrown<Option<Self>> {
        let (lock, is_granted) = Self::request(name, "ifAvailable", &JsValue::TRUE).await?;
        Ok(is_granted.then_some(lock))
    }

    async fn request(name: &str, option: &str, value: &JsValue) -> Thrown<(Self, bool)> {
        let locks: LockManager =
            feature("navigator.locks").ok_or("the browser has no Web Locks")?.unchecked_into();
        let (granted, grant, _) = pending_promise();
        let (released, release, _) = pending_promise();
        let lock = Self { release };
        let holder = Closure::once_into_js(move |held: JsValue| {
            grant.call1(&JsValue::NULL, &held).map(|_| released)
        });
        let options = Object::new();
        Reflect::set(&options, &option.into(), value)?;
        // The request settles first only if it fails.
        let request = locks.request(name, &options, &holder)?;
        let held =
            settled::<JsValue>(Promise::race(&js_sys::Array::of2(&granted, &request))).await?;
        Ok((lock, held.is_truthy()))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.release.call0(&JsValue::NULL);
    }
}
