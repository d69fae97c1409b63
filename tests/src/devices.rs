//! The ways in which tests open a device.

use std::sync::OnceLock;

use coracle::{ByteSize, Device, DeviceChoice, DeviceOptions, KernelStyle, MatmulPrecision};
use coracle_native::{Wait, native_options};

use crate::harness::Need;

/// A device with its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// The CPU.
    Cpu,
    /// The CPU, where fused ops run as their definitions, with a budget that makes for small shards.
    CpuUnfused,
    /// The best GPU, with the kernels for software adapters.
    GpuSoftware,
    /// The best GPU, with the kernels for hardware, held to WebGPU's default limits.
    GpuHardware,
    /// The best GPU with its usual kernels, fusion off, and a budget that makes for small shards.
    GpuUnfused,
}

impl Setup {
    /// Between them they run every kernel.
    pub const ALL: &[Self] =
        &[Self::Cpu, Self::CpuUnfused, Self::GpuSoftware, Self::GpuHardware, Self::GpuUnfused];
    /// Those that run fused kernels.
    pub const FUSED: &[Self] = &[Self::Cpu, Self::GpuSoftware, Self::GpuHardware];
    /// One for each kind of device, for work whose kernels have one style.
    pub const BOTH: &[Self] = &[Self::Cpu, Self::GpuSoftware];

    /// Its part of a test's name.
    pub fn name(self) -> &'static str {
        ["cpu", "cpu_unfused", "gpu_software", "gpu_hardware", "gpu_unfused"][self as usize]
    }

    /// What the machine must have.
    pub fn needs(self) -> &'static [Need] {
        if matches!(self, Self::Cpu | Self::CpuUnfused) { &[] } else { &[Need::Gpu] }
    }

    /// How it is opened.
    pub fn options(self) -> DeviceOptions {
        let cpu = DeviceOptions::new(DeviceChoice::Cpu);
        match self {
            Self::Cpu => cpu,
            Self::CpuUnfused => cpu.fusion(false).host_memory(ByteSize::mib(256)),
            Self::GpuSoftware => gpu().kernels(KernelStyle::Software),
            Self::GpuHardware => gpu().kernels(KernelStyle::Hardware).webgpu_default_limits(true),
            Self::GpuUnfused => gpu().fusion(false).gpu_memory(ByteSize::mib(256)),
        }
    }

    /// The device that all tests share, so that each shader is compiled once.
    pub fn shared(self) -> Device {
        static DEVICES: [OnceLock<Device>; Setup::ALL.len()] = [const { OnceLock::new() }; _];
        DEVICES[self as usize].get_or_init(|| open(self.options())).clone()
    }
}

/// The best GPU, as a user gets it.
pub fn gpu() -> DeviceOptions {
    DeviceOptions::new(DeviceChoice::Gpu(0))
}

/// The CPU or a GPU within a budget, beyond which the CPU spills to a file.
pub fn budgeted(choice: DeviceChoice, budget: ByteSize) -> DeviceOptions {
    match choice {
        DeviceChoice::Cpu => native_options(choice).host_memory(budget),
        _ => DeviceOptions::new(choice).gpu_memory(budget).audit_allocator(true),
    }
}

/// A device with counts of its own. It keeps to the default kernels, and to the precision of f32, at
/// which tests compare. Those of other precisions set them.
pub fn open(options: DeviceOptions) -> Device {
    let device = Device::open(options.autotune(false)).wait().expect("the device opens");
    device.set_matmul_precision(MatmulPrecision::Highest);
    device
}
