//! Runs futures as promises that always settle.
//!
//! A trap, as after a panic or when wasm memory runs out, ends a future without dropping it. Its promise
//! would stay pending, and so would all that wait for its locks. So one trap rejects them all.

use std::{cell::OnceCell, future::poll_fn, task::Poll};

use coracle::{BoxFuture, Result};
use futures::FutureExt;
use js_sys::{Function, Promise, Set};
use wasm_bindgen::{closure::ScopedClosure, prelude::*};

use super::results::{explained, thrown};
use crate::js::pending_promise;

thread_local! {
    /// The functions that reject the pending promises.
    static PENDING: Set = Set::default();
    static FAILURE: OnceCell<JsValue> = const { OnceCell::new() };
}

/// The first panic or trap, or `undefined`. Later ones only follow from it.
#[wasm_bindgen(unchecked_return_type = "unknown")]
pub fn failure() -> JsValue {
    FAILURE.with(|first| first.get().cloned()).unwrap_or_default()
}

/// JS is in between, since only that can catch a trap.
fn catching<T>(mut work: impl FnMut() -> T) -> Result<T, JsValue> {
    if let Some(first) = FAILURE.with(|first| first.get().cloned()) {
        return Err(first);
    }
    let mut result = None;
    let mut call = || result = Some(work());
    let closure = ScopedClosure::<dyn FnMut()>::borrow_mut(&mut call);
    closure.as_ref().unchecked_ref::<Function>().call0(&JsValue::NULL)?;
    drop(closure);
    Ok(result.unwrap_throw())
}

/// Rejects the promises that are pending, and all later ones.
pub(super) fn fail_all(cause: &JsValue) {
    let first = FAILURE.with(|first| first.get_or_init(|| cause.clone()).clone());
    for reject in PENDING.with(Set::values).into_iter().flatten() {
        let _ = reject.unchecked_ref::<Function>().call1(&JsValue::NULL, &first);
    }
}

#[derive(PartialEq)]
pub(super) enum Start {
    /// It runs up to its first wait within the call.
    Now,
    /// Once JS has gone on. By then `tidy` has freed the intermediate tensors, so they need not be stored.
    Soon,
}

pub(super) fn spawn(mut work: BoxFuture<'static, Result<JsValue>>, start: Start) -> Promise {
    let (promise, resolve, reject) = pending_promise();
    PENDING.with(|pending| pending.add(&reject));
    let mut task = poll_fn(move |task| {
        let _ = match catching(|| work.as_mut().poll(task)) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(Ok(value))) => resolve.call1(&JsValue::NULL, &value),
            Ok(Poll::Ready(Err(error))) => reject.call1(&JsValue::NULL, &thrown(error)),
            Err(trap) => {
                fail_all(&explained(&trap));
                // It stopped halfway through a poll, so it is in no state to be dropped.
                std::mem::forget(std::mem::replace(&mut work, Box::pin(std::future::pending())));
                Ok(trap)
            }
        };
        PENDING.with(|pending| pending.delete(&reject));
        Poll::Ready(())
    });
    let is_done = start == Start::Now && (&mut task).now_or_never().is_some();
    if !is_done {
        wasm_bindgen_futures::spawn_local(task);
    }
    promise
}
