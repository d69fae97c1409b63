//! Which device to open, and how.

use std::{fmt, str::FromStr};

use crate::{ByteSize, Error, Result};

/// A way to pick a device. It parses from `auto`, `cpu`, `gpu` and `gpu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A discrete GPU, then an integrated one, then the CPU. Never a software adapter.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU at this place in [`Device::list`](crate::Device::list), where the best comes first.
    /// It may be a software adapter, and there is no fallback.
    Gpu(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu(0)),
            other => {
                other.strip_prefix("gpu:").and_then(|n| n.parse().ok()).map(Self::Gpu).ok_or_else(
                    || Error::invalid("device", format!("{text:?} is not auto, cpu, gpu or gpu:N")),
                )
            }
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(index) => write!(f, "gpu:{index}"),
        }
    }
}

/// Which family of GPU kernels to use. Each gives right results on any adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelStyle {
    /// Workgroup memory and coalesced loads: the default on real GPUs.
    Hardware,
    /// Large register tiles and no barriers: the default on software adapters.
    Software,
}

/// The settings of [`Device::open`](crate::Device::open).
///
/// ```
/// # use coracle::{ByteSize, DeviceChoice, DeviceOptions};
/// let options = DeviceOptions::new(DeviceChoice::Gpu(0)).gpu_memory(ByteSize::mib(64));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) choice: DeviceChoice,
    pub(crate) budget: Option<ByteSize>,
    pub(crate) host_budget: Option<ByteSize>,
    pub(crate) fusion: bool,
    pub(crate) kernels: Option<KernelStyle>,
    pub(crate) default_limits: bool,
    pub(crate) audit_allocator: bool,
}

impl DeviceOptions {
    /// No budget, fusion on, and the kernels and limits that suit the device.
    pub fn new(choice: DeviceChoice) -> Self {
        Self {
            choice,
            budget: None,
            host_budget: None,
            fusion: true,
            kernels: None,
            default_limits: false,
            audit_allocator: false,
        }
    }

    /// Bounds every byte asked of the GPU. Weights that do not fit are streamed. The CPU device
    /// ignores it.
    pub fn gpu_memory(self, budget: impl Into<Option<ByteSize>>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// Bounds the memory that the CPU device allocates. Weights that do not fit are streamed from
    /// their source, which matters where files cannot be mapped, as in a browser.
    pub fn host_memory(self, budget: impl Into<Option<ByteSize>>) -> Self {
        Self { host_budget: budget.into(), ..self }
    }

    /// With fusion off, each primitive is a kernel of its own, and fused ops run as their
    /// definitions. It is slow, and serves to check results.
    pub fn fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Overrides the family of GPU kernels.
    pub fn kernels(self, style: KernelStyle) -> Self {
        Self { kernels: Some(style), ..self }
    }

    /// Holds a GPU to WebGPU's default limits, to find out how work fares on the weakest one.
    pub fn webgpu_default_limits(self, default_limits: bool) -> Self {
        Self { default_limits, ..self }
    }

    /// Reads wgpu's allocator report before every submit, for
    /// [`Stats::allocator`](crate::Stats::allocator). It slows each submit.
    pub fn audit_allocator(self, audit_allocator: bool) -> Self {
        Self { audit_allocator, ..self }
    }
}
