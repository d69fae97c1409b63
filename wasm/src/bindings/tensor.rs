//! Tensors from and to JS data.

use std::sync::Arc;

use coracle::{ByteSize, ByteSource, Device, ErrorKind, Tensor};
use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::Blob;

use super::{
    handles::{self, get, tensor},
    ops,
    results::{Bytes, promise, thrown},
};
use crate::{BlobSource, js::Thrown};

#[wasm_bindgen(js_name = tensorFromBytes)]
pub fn tensor_from_bytes(data: &Uint8Array, shape: &[f64], dtype: u32, device: u32) -> Thrown<u32> {
    let (mut bytes, len) = (Vec::new(), data.length() as usize);
    // wasm-bindgen's own copy would end the module if memory ran out.
    bytes.try_reserve_exact(len).map_err(|_| {
        thrown(
            ErrorKind::OutOfMemory(format!("cannot allocate {} of memory", ByteSize(len as u64)))
                .into(),
        )
    })?;
    bytes.resize(len, 0);
    data.copy_to(&mut bytes);
    tensor_in(Arc::new(bytes), 0.0, shape, dtype, device)
}

#[wasm_bindgen(js_name = tensorInBlob)]
pub fn tensor_in_blob(
    name: String,
    blob: Blob,
    offset: f64,
    shape: &[f64],
    dtype: u32,
    device: u32,
) -> Thrown<u32> {
    tensor_in(Arc::new(BlobSource::new(name, blob)), offset, shape, dtype, device)
}

fn tensor_in(
    source: Arc<dyn ByteSource>,
    offset: f64,
    shape: &[f64],
    dtype: u32,
    device: u32,
) -> Thrown<u32> {
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    let made = Tensor::from_source(
        source,
        offset as u64,
        &shape[..],
        ops::dtype(dtype),
        &get::<Device>(device),
    );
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
