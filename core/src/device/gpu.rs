//! Devices on a GPU that we open, or that an app has opened.

use std::sync::Arc;

pub(super) use crate::executor::gpu::Connection;
use crate::{
    Device, DeviceChoice, DeviceInfo, DeviceOptions, Result,
    executor::{
        Runner,
        gpu::{Gpu, Opened, adapters},
    },
    storage::{Lease, Shard, Tiers},
};

pub(super) async fn list() -> Vec<DeviceInfo> {
    let options = DeviceOptions::new(DeviceChoice::Auto);
    adapters(&options).await.into_iter().map(|(info, _)| info).collect()
}

pub(super) async fn open(index: usize, options: &DeviceOptions) -> Result<Device> {
    Ok(Device::on_gpu(Gpu::open(index, options).await?, options))
}

impl Device {
    /// A device that computes on an app's own wgpu device, whatever the options choose. That needs
    /// WebGPU's default limits, and gains from the feature `SUBGROUP`.
    ///
    /// The app keeps its handlers for errors and for loss, and sees none of coracle's errors. The
    /// device is never destroyed, nor replaced if it is lost. The budget is 1 GiB unless one is given.
    pub async fn from_wgpu(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: &DeviceOptions,
    ) -> Result<Self> {
        Ok(Self::on_gpu(Gpu::adopt(device, queue, options).await?, options))
    }

    /// The wgpu device and queue that it computes on, unless it is the CPU.
    pub fn wgpu(&self) -> Option<(wgpu::Device, wgpu::Queue)> {
        self.0.connection.as_ref().map(Connection::handles)
    }

    fn on_gpu(Opened { gpu, info, budget }: Opened, options: &DeviceOptions) -> Self {
        let connection = gpu.connection.clone();
        let tiers = Tiers::new(options.host_budget.map(|it| it.0), options.spill.clone());
        Self::new(info, Runner::new(Box::new(gpu), budget, tiers), Some(connection))
    }

    pub(crate) fn borrow(&self, buffer: &wgpu::Buffer, borrower: &Arc<Shard>) -> Arc<Lease> {
        self.0.pool.borrow(buffer.clone(), borrower)
    }
}
