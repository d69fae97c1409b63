//! Devices on WebGPU, and the objects of WebGPU behind them.

use coracle::{Device, TensorBuffer, wgpu};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    device::{options, size},
    handles::{self, get, tensor},
    results::promise,
};

/// It takes `navigator.gpu` as that is during the call.
#[wasm_bindgen(js_name = openGpu, unchecked_return_type = "Promise<number>")]
pub fn open_gpu(budget: Option<f64>, host_budget: Option<f64>, autotune: bool) -> Promise {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    // The quick build has one core for all modules, and that has the autotuner.
    let autotune = autotune && cfg!(feature = "model-bindings");
    let options = options(host_budget).instance(instance).gpu_memory(size(budget));
    let options = options.autotune(autotune);
    #[cfg(feature = "model-bindings")]
    let options = options.kernel_cache(std::sync::Arc::new(crate::LocalKernelCache));
    promise(async move { Device::open_gpu(0, &options).await.map(handles::insert) })
}

#[wasm_bindgen(js_name = gpuDevice, unchecked_return_type = "unknown")]
pub fn gpu_device(device: u32) -> JsValue {
    let handles = get::<Device>(device).wgpu();
    handles.and_then(|(gpu, _)| gpu.as_webgpu().map(JsValue::from)).unwrap_or_default()
}

/// The handle of the loan, and the `GPUBuffer`.
#[wasm_bindgen(js_name = toGpuBuffer, unchecked_return_type = "Promise<[number, unknown]>")]
pub fn to_gpu_buffer(handle: u32) -> Promise {
    let tensor = tensor(handle);
    promise(async move {
        let loan: TensorBuffer = tensor.to_wgpu_buffer().await?;
        let buffer = loan.as_webgpu().map(JsValue::from);
        Ok((handles::insert(loan), buffer))
    })
}
