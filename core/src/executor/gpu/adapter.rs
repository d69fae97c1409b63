//! Finds the GPUs.

use wgpu::{Adapter, Backend, DeviceType, Instance, InstanceDescriptor};

use crate::{
    DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, Result, base::sort_by_number,
};

#[cfg(not(target_arch = "wasm32"))]
async fn find(_: &DeviceOptions) -> Vec<Adapter> {
    // Some Vulkan loaders are not safe against instances that come and go on several threads.
    static INSTANCE: std::sync::LazyLock<Instance> = std::sync::LazyLock::new(|| {
        let mut descriptor = InstanceDescriptor::new_without_display_handle();
        // The defaults would validate in debug builds, and allocate for indirect calls that we
        // never make. WGPU_VALIDATION=1 still turns validation on.
        descriptor.flags = wgpu::InstanceFlags::empty();
        // DXC where it is linked in or its DLL is found, and otherwise FXC.
        descriptor.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::Auto;
        Instance::new(descriptor.with_env())
    });
    super::cards::usable(INSTANCE.enumerate_adapters(wgpu::Backends::PRIMARY).await)
}

/// The instance that the options name, or else the page's.
#[cfg(target_arch = "wasm32")]
fn instance(options: &DeviceOptions) -> Option<Instance> {
    // Outside a page or a worker, as in Node, making an instance panics.
    let is_here = |scope: &str| js_sys::Reflect::has(&js_sys::global(), &scope.into()) == Ok(true);
    options.instance.clone().or_else(|| {
        (is_here("Window") || is_here("WorkerGlobalScope"))
            .then(|| Instance::new(InstanceDescriptor::new_without_display_handle()))
    })
}

/// A browser offers one adapter.
#[cfg(target_arch = "wasm32")]
async fn find(options: &DeviceOptions) -> Vec<Adapter> {
    let Some(instance) = instance(options) else { return Vec::new() };
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let wanted = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    instance.request_adapter(&wanted).await.into_iter().collect()
}

/// naga emulates it where a GPU lacks it.
#[cfg(not(target_arch = "wasm32"))]
pub(super) fn has_packed_dot(_: &DeviceOptions) -> bool {
    true
}

/// An older browser does not know it.
#[cfg(target_arch = "wasm32")]
pub(super) fn has_packed_dot(options: &DeviceOptions) -> bool {
    let wanted = wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct;
    instance(options).is_some_and(|it| it.wgsl_language_features().contains(wanted))
}

/// Every GPU, best first.
pub(crate) async fn adapters(options: &DeviceOptions) -> Vec<(DeviceInfo, Adapter)> {
    let found = find(options).await;
    let mut adapters: Vec<_> =
        found.into_iter().map(|adapter| (describe(adapter.get_info()), adapter)).collect();
    sort_by_number(&mut adapters, |(info, _)| info.kind as u128);
    for (index, (info, _)) in adapters.iter_mut().enumerate() {
        info.id = DeviceChoice::Gpu(index);
    }
    adapters
}

pub(crate) async fn adapter(
    index: usize,
    options: &DeviceOptions,
) -> Result<(DeviceInfo, Adapter)> {
    let mut adapters = adapters(options).await;
    if index < adapters.len() {
        return Ok(adapters.swap_remove(index));
    }
    let found: Vec<_> = adapters.iter().map(|(info, _)| info.to_string()).collect();
    #[cfg(not(target_arch = "wasm32"))]
    let remark = crate::executor::allotment::Job::from_env().remark();
    #[cfg(target_arch = "wasm32")]
    let remark = "";
    Err(ErrorKind::NoAdapter(match found.is_empty() {
        true => format!(
            "no GPU adapter was found{remark}; install a Vulkan, Metal or DX12 driver (or use a \
             browser with WebGPU), or choose the cpu device"
        ),
        false => {
            format!("there is no gpu:{index}{remark}; choose one of these: {}", found.join("; "))
        }
    })
    .into())
}

pub(super) fn describe(info: wgpu::AdapterInfo) -> DeviceInfo {
    // Deno does not mark lavapipe as a software adapter.
    let device_type =
        if info.name.starts_with("llvmpipe") { DeviceType::Cpu } else { info.device_type };
    DeviceInfo {
        id: DeviceChoice::Gpu(0),
        // Browsers mostly keep the name to themselves.
        name: if info.name.is_empty() { "unnamed adapter".into() } else { info.name },
        backend: match info.backend {
            Backend::BrowserWebGpu => "webgpu",
            other => other.to_str(),
        },
        kind: match device_type {
            DeviceType::DiscreteGpu => DeviceKind::DiscreteGpu,
            DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
            DeviceType::VirtualGpu | DeviceType::Other => DeviceKind::OtherGpu,
            DeviceType::Cpu => DeviceKind::SoftwareGpu,
        },
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
    }
}
