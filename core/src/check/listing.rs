//! The shaders behind a tensor, with no GPU at hand.

use crate::{Device, DeviceChoice, DeviceOptions, Result, ShaderListing, Tensor, device::Trace};

impl ShaderListing {
    /// A device on which ops are built as for a hardware GPU. Nothing may be run on it.
    pub fn device() -> Device {
        Device::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu)).posing_as(Self::target())
    }

    /// Those behind a tensor that was not evaluated, for a GPU with 64 KiB of workgroup memory and
    /// subgroups of up to 64, but no matrix units.
    pub fn behind(tensor: &Tensor) -> Result<Vec<Self>> {
        Self::of(&Trace::of(&[tensor.node()])?.0)
    }
}
