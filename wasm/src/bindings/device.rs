//! Devices.

use std::{sync::Arc, time::Duration};

use coracle::{
    ByteSize, Device, DeviceChoice, DeviceKind, DeviceOptions, MatmulPrecision, RngState,
};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    handles::get,
    results::{Output, promise},
};
use crate::OpfsSpill;

pub(super) fn size(bytes: Option<f64>) -> Option<ByteSize> {
    bytes.map(|bytes| ByteSize(bytes as u64))
}

#[wasm_bindgen(js_name = parseSize)]
pub fn parse_size(text: &str) -> Option<f64> {
    text.parse().ok().map(|ByteSize(bytes)| bytes as f64)
}

pub(super) fn options(host_budget: Option<f64>) -> DeviceOptions {
    DeviceOptions::new(DeviceChoice::Auto)
        .host_memory(size(host_budget))
        .spill(Arc::new(OpfsSpill::new()))
}

#[cfg(feature = "cpu-bindings")]
#[wasm_bindgen(js_name = openCpu)]
pub fn open_cpu(budget: Option<f64>) -> u32 {
    super::handles::insert(Device::open_cpu(&options(budget)))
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

/// In the order of `STATS` in `ts/device.ts`, and then twice in that of `TIER_STATS`.
#[wasm_bindgen(js_name = deviceStats)]
pub fn device_stats(device: u32) -> Vec<f64> {
    let it = get::<Device>(device).stats();
    let mut counts = vec![
        it.budget.unwrap_or(u64::MAX),
        it.in_use,
        it.allocated,
        it.peak,
        it.uploaded,
        it.downloaded,
        it.paged_in,
        it.paged_out,
        it.recoveries,
        it.dispatches,
        it.submits,
        it.programs_built,
        it.pipelines_built,
        it.buffers_created,
    ];
    for it in [it.host, it.spill] {
        counts.extend_from_slice(&[
            it.budget.unwrap_or(u64::MAX),
            it.in_use,
            it.peak,
            it.written,
            it.read,
        ]);
    }
    counts.iter().map(|&it| if it == u64::MAX { f64::INFINITY } else { it as f64 }).collect()
}

#[wasm_bindgen(js_name = setBudget, unchecked_return_type = "Promise<void>")]
pub fn set_budget(device: u32, bytes: f64) -> Promise {
    let device = get::<Device>(device);
    promise(async move { device.set_budget(ByteSize(bytes as u64)).await })
}

#[wasm_bindgen(js_name = evictIdle, unchecked_return_type = "Promise<void>")]
pub fn evict_idle(device: u32) -> Promise {
    let device = get::<Device>(device);
    promise(async move { device.evict_idle().await })
}

#[wasm_bindgen(js_name = resetPeaks, unchecked_return_type = "Promise<void>")]
pub fn reset_peaks(device: u32) -> Promise {
    let device = get::<Device>(device);
    promise(async move {
        device.reset_peaks().await;
        Ok(())
    })
}

/// In the order of `PRECISIONS` in `ts/device.ts`.
#[wasm_bindgen(js_name = setMatmulPrecision)]
pub fn set_matmul_precision(device: u32, level: usize) {
    use MatmulPrecision::{Auto, High, Highest, Medium};
    get::<Device>(device).set_matmul_precision([Auto, Highest, High, Medium][level]);
}

#[wasm_bindgen(js_name = setTimeSlice)]
pub fn set_time_slice(device: u32, microseconds: Option<u32>) {
    get::<Device>(device).set_time_slice(microseconds.map(|it| Duration::from_micros(it.into())));
}

#[wasm_bindgen(js_name = setCancelled)]
pub fn set_cancelled(device: u32, is_cancelled: bool) {
    let device = get::<Device>(device);
    if is_cancelled { device.cancel() } else { device.resume() }
}

#[wasm_bindgen(js_name = bytesInUse)]
pub fn bytes_in_use(device: u32) -> f64 {
    get::<Device>(device).stats().in_use as f64
}

#[wasm_bindgen(js_name = releaseMemory)]
pub fn release_memory(device: u32, bytes: f64) {
    get::<Device>(device).release_memory(ByteSize(bytes as u64));
}

#[wasm_bindgen(js_name = manualSeed)]
pub fn manual_seed(device: u32, seed: u64) {
    get::<Device>(device).set_rng_state(RngState { seed, draws: 0 });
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
