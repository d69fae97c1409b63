//! Devices.

use coracle::{ByteSize, Device, DeviceChoice, DeviceKind, DeviceOptions, RngState};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get},
    results::{Output, promise},
};

fn size(bytes: Option<f64>) -> Option<ByteSize> {
    bytes.map(|bytes| ByteSize(bytes as u64))
}

#[cfg(feature = "cpu-bindings")]
#[wasm_bindgen(js_name = openCpu)]
pub fn open_cpu(budget: Option<f64>) -> u32 {
    handles::insert(Device::open_cpu(
        &DeviceOptions::new(DeviceChoice::Cpu).host_memory(size(budget)),
    ))
}

#[cfg(feature = "gpu-bindings")]
#[wasm_bindgen(js_name = openGpu, unchecked_return_type = "Promise<number>")]
pub fn open_gpu(budget: Option<f64>) -> Promise {
    let options = DeviceOptions::new(DeviceChoice::Gpu(0)).gpu_memory(size(budget));
    promise(async move { Device::open_gpu(0, &options).await.map(handles::insert) })
}

#[wasm_bindgen(js_name = deviceInfo, unchecked_return_type = "[string, string, string]")]
pub fn device_info(device: u32) -> JsValue {
    let info = get::<Device>(device).info().clone();
    let kind = match info.kind {
        DeviceKind::Cpu => "cpu",
        DeviceKind::SoftwareGpu => "software",
        _ => "gpu",
    };
    (info.name, info.backend.to_owned(), kind.to_owned()).into_js()
}

/// In the order of `STATS` in `ts/device.ts`.
#[wasm_bindgen(js_name = deviceStats)]
pub fn device_stats(device: u32) -> Vec<f64> {
    let it = get::<Device>(device).stats();
    let counts = [
        it.in_use,
        it.allocated,
        it.peak,
        it.uploaded,
        it.downloaded,
        it.dispatches,
        it.submits,
        it.programs_built,
        it.pipelines_built,
        it.buffers_created,
    ];
    let budget = it.budget.map_or(f64::INFINITY, |bytes| bytes as f64);
    [budget].into_iter().chain(counts.map(|count| count as f64)).collect()
}

#[wasm_bindgen(js_name = bytesInUse)]
pub fn bytes_in_use(device: u32) -> f64 {
    get::<Device>(device).stats().in_use as f64
}

#[wasm_bindgen(js_name = releaseMemory)]
pub fn release_memory(device: u32, bytes: f64) {
    get::<Device>(device).release_memory(ByteSize(bytes as u64));
}

/// The seed and the draws.
#[wasm_bindgen(js_name = rngState)]
pub fn rng_state(device: u32) -> Vec<u64> {
    let RngState { seed, draws } = get::<Device>(device).rng_state();
    vec![seed, draws]
}

#[wasm_bindgen(js_name = setRngState)]
pub fn set_rng_state(device: u32, seed: u64, draws: u64) {
    get::<Device>(device).set_rng_state(RngState { seed, draws });
}

#[wasm_bindgen(unchecked_return_type = "Promise<void>")]
pub fn synchronize(device: u32) -> Promise {
    let device = get::<Device>(device);
    promise(async move { device.synchronize().await })
}

#[wasm_bindgen(js_name = destroyDevice)]
pub fn destroy_device(device: u32) {
    get::<Device>(device).destroy();
}
