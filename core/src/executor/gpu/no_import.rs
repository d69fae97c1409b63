//! Apple's systems have no Vulkan, and so import no pages.

use wgpu::{Adapter, Buffer, DeviceDescriptor};

use super::Context;
use crate::storage::Reach;

pub(super) fn open(_: &Adapter, _: &DeviceDescriptor<'_>) -> Option<(wgpu::Device, wgpu::Queue)> {
    None
}

pub(super) fn alignment(_: &Context) -> Option<usize> {
    None
}

pub(super) unsafe fn buffer(_: &Context, _: *const [u8], _: Reach) -> Option<Buffer> {
    None
}
