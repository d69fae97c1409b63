//! Makes a buffer of pages that the process has already, through Vulkan's `VK_EXT_external_memory_host`.

use ash::{ext::external_memory_host, vk};
use wgpu::{
    Adapter, Buffer, BufferUsages, DeviceDescriptor,
    hal::{self, api::Vulkan},
};

use super::Context;
use crate::storage::Reach;

const HANDLE: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// A device with the extension, if the driver has it.
pub(super) fn open(
    adapter: &Adapter,
    descriptor: &DeviceDescriptor<'_>,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: nothing of the adapter is destroyed.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    let capabilities = raw.physical_device_capabilities();
    let version =
        raw.shared_instance().instance_api_version().min(capabilities.properties().api_version);
    (version >= vk::API_VERSION_1_1 && capabilities.supports_extension(external_memory_host::NAME))
        .then_some(())?;
    let extend = Box::new(|it: hal::vulkan::CreateDeviceCallbackArgs<'_, '_, '_>| {
        it.extensions.push(external_memory_host::NAME)
    });
    let DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
    // SAFETY: the features and limits are among the adapter's, the callback only adds an extension that it has, and wgpu gets
    // the device with the descriptor that it was opened for.
    unsafe {
        let opened = raw
            .open_with_callback(*required_features, required_limits, memory_hints, Some(extend))
            .ok()?;
        adapter.create_device_from_hal(opened, descriptor).ok()
    }
}

/// What imported ranges must be multiples of, and start at, if the device imports any.
pub(super) fn alignment(context: &Context) -> Option<usize> {
    // SAFETY: nothing of the device is destroyed.
    let device = unsafe { context.device.as_hal::<Vulkan>() }?;
    device.enabled_device_extensions().contains(&external_memory_host::NAME).then_some(())?;
    let mut found = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut found);
    // SAFETY: the device belongs to this instance, and has the extension.
    unsafe {
        device
            .shared_instance()
            .raw_instance()
            .get_physical_device_properties2(device.raw_physical_device(), &mut query)
    };
    usize::try_from(found.min_imported_host_pointer_alignment)
        .ok()
        .filter(|it| it.is_power_of_two())
}

/// A buffer for copies, or nothing if the driver refuses these pages.
///
/// # Safety
///
/// The device must have an [`alignment`], which the pages keep to. They must stay mapped while `owner` lives.
pub(super) unsafe fn buffer(context: &Context, pages: *const [u8], owner: Reach) -> Option<Buffer> {
    // SAFETY: nothing of the device is destroyed.
    let device = unsafe { context.device.as_hal::<Vulkan>() }?;
    let (raw, size) = (device.raw_device().clone(), pages.len() as u64);
    let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE);
    let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
    let wanted = vk::BufferCreateInfo::default().size(size).usage(usage).push_next(&mut external);
    // SAFETY: the description is valid.
    let handle = unsafe { raw.create_buffer(&wanted, None) }.ok()?;
    // SAFETY: the caller vouches for the pages, and the buffer is new.
    let Some(memory) = (unsafe { bind(&device, handle, pages) }) else {
        // SAFETY: nothing uses the buffer.
        unsafe { raw.destroy_buffer(handle, None) };
        return None;
    };
    drop(device);
    let release = Box::new(move || {
        // SAFETY: wgpu calls this once the GPU is done with the buffer, and while it has the device.
        unsafe {
            raw.destroy_buffer(handle, None);
            raw.free_memory(memory, None);
        }
        drop(owner);
    });
    let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    // SAFETY: the buffer is this device's, fits the descriptor, and lives until `release` is called.
    Some(context.guarded(|| unsafe {
        context.device.create_buffer_from_hal::<Vulkan>(
            hal::vulkan::Buffer::from_raw_externally_owned(handle, release),
            &descriptor,
        )
    }))
}

/// # Safety
///
/// As for [`buffer`]. The buffer is as long as the pages, and has no memory yet.
unsafe fn bind(
    device: &hal::vulkan::Device,
    buffer: vk::Buffer,
    pages: *const [u8],
) -> Option<vk::DeviceMemory> {
    let (instance, raw, start) =
        (device.shared_instance().raw_instance(), device.raw_device(), pages.cast());
    let mut offered = vk::MemoryHostPointerPropertiesEXT::default();
    let ask = external_memory_host::Device::new(instance, raw)
        .fp()
        .get_memory_host_pointer_properties_ext;
    // SAFETY: these only ask, about handles and pages that are valid.
    let (status, needs, all) = unsafe {
        (
            ask(raw.handle(), HANDLE, start, &mut offered),
            raw.get_buffer_memory_requirements(buffer),
            instance.get_physical_device_memory_properties(device.raw_physical_device()),
        )
    };
    (status == vk::Result::SUCCESS && needs.size <= pages.len() as u64).then_some(())?;
    // The host reads and writes the pages with no flush.
    let suits = |&(at, kind): &(u32, &vk::MemoryType)| {
        (offered.memory_type_bits & needs.memory_type_bits) >> at & 1 == 1
            && kind.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
    };
    let (kind, _) = (0..).zip(all.memory_types_as_slice()).find(suits)?;
    let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
        .handle_type(HANDLE)
        .host_pointer(start.cast_mut());
    let wanted = vk::MemoryAllocateInfo::default()
        .allocation_size(pages.len() as u64)
        .memory_type_index(kind)
        .push_next(&mut import);
    // SAFETY: the driver has offered this kind of memory for the pages and for the buffer.
    unsafe {
        let memory = raw.allocate_memory(&wanted, None).ok()?;
        raw.bind_buffer_memory(buffer, memory, 0)
            .inspect_err(|_| raw.free_memory(memory, None))
            .ok()
            .map(|()| memory)
    }
}
