//! The budget of a GPU for which the user gave none.

use wgpu::Adapter;

use crate::{DeviceKind, DeviceOptions, base::MIB};

/// For a GPU that reports nothing, as in a browser, or that an app has opened. Nearly any has this much to spare.
const CAUTIOUS_BUDGET: u64 = 1024 * MIB;

pub(super) fn budget(adapter: Option<&Adapter>, kind: DeviceKind, options: &DeviceOptions) -> u64 {
    if let Some(budget) = options.budget {
        return budget.0;
    }
    let Some((free, kind)) = options
        .reported
        .map(|(free, kind)| (free.0, kind))
        .or_else(|| Some((free_memory(adapter?)?, kind)))
    else {
        return CAUTIOUS_BUDGET;
    };
    match kind {
        // The headroom is for the display, shaders, and the gaps between buffers.
        DeviceKind::DiscreteGpu => free - (free / 10).max(512 * MIB).min(free / 2),
        // This is the host's memory, of which the host's budget and the program need their share.
        _ => (free / 2).min(options.host_budget.map_or(u64::MAX, |it| it.0 / 2)).max(16 * MIB),
    }
}

#[cfg(target_arch = "wasm32")]
fn free_memory(_: &Adapter) -> Option<u64> {
    None
}

#[cfg(target_vendor = "apple")]
fn free_memory(adapter: &Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only asked, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    Some(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
}

#[cfg(not(any(target_arch = "wasm32", target_vendor = "apple")))]
fn free_memory(adapter: &Adapter) -> Option<u64> {
    #[cfg(windows)]
    if let Some(free) = free_on_dx12(adapter) {
        return Some(free);
    }
    free_on_vulkan(adapter)
}

/// What is left of the budget of the largest heap on the device, or all of that heap if the driver
/// has no budgets.
#[cfg(not(any(target_arch = "wasm32", target_vendor = "apple")))]
fn free_on_vulkan(adapter: &Adapter) -> Option<u64> {
    use ash::vk;

    // SAFETY: the adapter is only asked, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    // SAFETY: the device belongs to this instance.
    let memory = unsafe { shared.raw_instance().get_physical_device_memory_properties(device) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    let has_budgets = shared.instance_api_version() >= vk::API_VERSION_1_1
        && adapter.physical_device_capabilities().supports_extension(vk::EXT_MEMORY_BUDGET_NAME);
    if !has_budgets {
        return Some(heap.size);
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: as above, and both the call and the extension are supported.
    unsafe { shared.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
    Some(budgets.heap_budget[index].min(heap.size).saturating_sub(budgets.heap_usage[index]))
}

#[cfg(windows)]
fn free_on_dx12(adapter: &Adapter) -> Option<u64> {
    use windows::Win32::Graphics::Dxgi::{
        DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_QUERY_VIDEO_MEMORY_INFO,
    };

    // SAFETY: the adapter is only asked, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    let mut info = DXGI_QUERY_VIDEO_MEMORY_INFO::default();
    // SAFETY: every adapter has node 0, and `info` outlives the call.
    unsafe { adapter.as_raw().QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut info) }
        .ok()?;
    Some(info.Budget.saturating_sub(info.CurrentUsage))
}
