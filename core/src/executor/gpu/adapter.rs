//! Finds the GPUs.

use wgpu::{Adapter, Backend, Backends, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

use crate::{DeviceChoice, DeviceInfo, DeviceKind, Error, Result};

fn instance() -> Instance {
    let mut descriptor = InstanceDescriptor::new_without_display_handle();
    // The defaults would validate in debug builds, and allocate for indirect calls that we never
    // make. WGPU_VALIDATION=1 still turns validation on.
    descriptor.flags = InstanceFlags::empty();
    Instance::new(descriptor.with_env())
}

/// Every GPU, best first.
pub(crate) async fn adapters() -> Vec<(DeviceInfo, Adapter)> {
    // Some Vulkan loaders are not safe against instances that come and go on several threads.
    #[cfg(not(target_arch = "wasm32"))]
    let instance = {
        static INSTANCE: std::sync::LazyLock<Instance> = std::sync::LazyLock::new(instance);
        &*INSTANCE
    };
    #[cfg(target_arch = "wasm32")]
    let instance = instance();

    let found = instance.enumerate_adapters(Backends::PRIMARY).await;
    let mut adapters: Vec<_> =
        found.into_iter().map(|adapter| (describe(&adapter), adapter)).collect();
    adapters.sort_by_key(|(info, _)| info.kind);
    for (index, (info, _)) in adapters.iter_mut().enumerate() {
        info.id = DeviceChoice::Gpu(index);
    }
    adapters
}

pub(crate) async fn adapter(index: usize) -> Result<(DeviceInfo, Adapter)> {
    let mut adapters = adapters().await;
    if index < adapters.len() {
        return Ok(adapters.swap_remove(index));
    }
    let found: Vec<_> = adapters.iter().map(|(info, _)| info.to_string()).collect();
    Err(Error::NoAdapter(match found.is_empty() {
        true => {
            "no GPU adapter was found; install a Vulkan, Metal or DX12 driver (or use a browser \
                 with WebGPU), or choose the cpu device"
                .into()
        }
        false => format!("there is no gpu:{index}; choose one of these: {}", found.join("; ")),
    }))
}

fn describe(adapter: &Adapter) -> DeviceInfo {
    let info = adapter.get_info();
    DeviceInfo {
        id: DeviceChoice::Gpu(0),
        name: info.name,
        backend: match info.backend {
            Backend::BrowserWebGpu => "webgpu",
            other => other.to_str(),
        },
        kind: match info.device_type {
            DeviceType::DiscreteGpu => DeviceKind::DiscreteGpu,
            DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
            DeviceType::VirtualGpu | DeviceType::Other => DeviceKind::OtherGpu,
            DeviceType::Cpu => DeviceKind::SoftwareGpu,
        },
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
    }
}
