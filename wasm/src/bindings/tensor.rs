//! Tensors from and to JS data.

use std::sync::Arc;

use coracle::{Device, Tensor, reserved};
use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get, tensor},
    ops,
    results::{Bytes, promise, thrown},
};
use crate::js::Thrown;

#[wasm_bindgen(js_name = tensorFromBytes)]
pub fn tensor_from_bytes(data: &Uint8Array, shape: &[f64], dtype: u32, device: u32) -> Thrown<u32> {
    // wasm-bindgen's own copy would end the module if memory ran out.
    let mut bytes = reserved(data.length().into()).map_err(thrown)?;
    bytes.resize(data.length() as usize, 0);
    data.copy_to(&mut bytes);
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    let device = get::<Device>(device);
    let made = Tensor::from_source(Arc::new(bytes), 0, &shape[..], ops::dtype(dtype), &device);
    made.map(handles::insert).map_err(thrown)
}

#[wasm_bindgen(js_name = tensorShape)]
pub fn tensor_shape(handle: u32) -> Vec<usize> {
    tensor(handle).shape().into()
}

#[wasm_bindgen(js_name = tensorDType)]
pub fn tensor_dtype(handle: u32) -> String {
    tensor(handle).dtype().name().into()
}

#[wasm_bindgen(js_name = requiresGrad)]
pub fn requires_grad(handle: u32) -> bool {
    tensor(handle).requires_grad()
}

#[wasm_bindgen(js_name = readTensor, unchecked_return_type = "Promise<Uint8Array<ArrayBuffer>>")]
pub fn read_tensor(handle: u32) -> Promise {
    let tensor = tensor(handle);
    promise(async move { tensor.to_bytes().await.map(Bytes) })
}
