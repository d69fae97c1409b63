//! The shaders behind a tensor, with no GPU at hand.

use crate::{
    Chip, Device, DeviceChoice, DeviceOptions, Result, ShaderListing, Tensor, device::Trace,
};

impl ShaderListing {
    /// A device on which ops are built as for a hardware GPU. Nothing may be run on it.
    pub fn device(chip: Chip) -> Device {
        Device::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu)).posing_as(chip.target())
    }

    /// Those behind a tensor that was not evaluated, for a GPU with 64 KiB of workgroup memory.
    pub fn behind(tensor: &Tensor, chip: Chip) -> Result<Vec<Self>> {
        Self::of(&Trace::of(&[tensor.node()])?.0, chip)
    }
}
