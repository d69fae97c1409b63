//! What a device says about itself.

use std::{fmt, time::Duration};

use crate::{ByteSize, DeviceChoice, TierStats};

/// The sort of a device, from the most preferred to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with memory of its own.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// A virtual GPU, or one that does not say, as in a browser.
    OtherGpu,
    /// A driver that runs GPU kernels on the CPU.
    SoftwareGpu,
    /// The CPU device.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DiscreteGpu => "discrete GPU",
            Self::IntegratedGpu => "integrated GPU",
            Self::OtherGpu => "GPU",
            Self::SoftwareGpu => "software adapter",
            Self::Cpu => "CPU",
        })
    }
}

/// Describes a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The choice that opens it.
    pub id: DeviceChoice,
    /// The product's name.
    pub name: String,
    /// `vulkan`, `metal`, `dx12`, `webgpu` or `cpu`.
    pub backend: &'static str,
    /// What sort of device it is.
    pub kind: DeviceKind,
    /// The driver and its version, where known.
    pub driver: String,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.id, self.name)?;
        match self.kind {
            DeviceKind::Cpu => Ok(()),
            kind => write!(f, ", {kind} on {}", self.backend),
        }
    }
}

/// Counts since a device was opened. Memory is in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The budget for the device's memory, if there is one.
    pub budget: Option<u64>,
    /// The device memory that tensors hold.
    pub in_use: u64,
    /// All the device memory that is held, with what is kept for reuse and for transfers.
    pub allocated: u64,
    /// The most device memory that was held at once. The CPU device reads mapped weights in place,
    /// and does not count them.
    pub peak: u64,
    /// Tensor data copied into the device's memory.
    pub uploaded: u64,
    /// The part of `uploaded` that went through a staging buffer. On unified memory most does not.
    pub staged: u64,
    /// Tensor data read back from the GPU.
    pub downloaded: u64,
    /// The part of `uploaded` and `downloaded` that the GPU copied by itself, so that the processor never touched it.
    pub direct: u64,
    /// What left a GPU and is in the host's memory.
    pub host: TierStats,
    /// What is in the spill.
    pub spill: TierStats,
    /// The part of `uploaded` that a larger budget would have saved.
    pub paged_in: u64,
    /// What was written back from the device to make room.
    pub paged_out: u64,
    /// How often a new GPU device took the place of one that was lost.
    pub recoveries: u64,
    /// Kernel launches.
    pub dispatches: u64,
    /// Batches of commands sent to the GPU.
    pub submits: u64,
    /// Ops that were added to the graph. A warm call of a compiled function adds none.
    pub ops_built: u64,
    /// Graphs that were compiled, as opposed to replayed.
    pub programs_built: u64,
    /// Shaders that were compiled.
    pub pipelines_built: u64,
    /// Buffers that were allocated for tensors, as opposed to reused.
    pub buffers_created: u64,
    /// Sets of buffers that were bound for a kernel, as opposed to reused.
    pub bind_groups_built: u64,
    /// Time spent waiting for the shader compiler.
    pub compile_time: Duration,
    /// Time that the autotuner took, with the compilation of what it tried.
    pub tuning_time: Duration,
    /// Kinds of dispatch whose kernels it timed.
    pub kernels_tuned: u64,
    /// Time within the calls of wgpu that record commands.
    pub recording_time: Duration,
    /// Time within those that submit them. Some drivers wait there for earlier work.
    pub submit_time: Duration,
    /// Present under [`DeviceOptions::audit_allocator`](crate::DeviceOptions::audit_allocator), on
    /// Vulkan and DX12, once something was submitted.
    pub allocator: Option<AllocatorPeaks>,
}

impl Stats {
    /// A line that says that paging is on and what it costs, if the step since `before` paged.
    pub fn paging_since(&self, before: &Self) -> Option<String> {
        let [came, went, spilled] = [
            self.paged_in.saturating_sub(before.paged_in),
            self.paged_out.saturating_sub(before.paged_out),
            self.spill.written.saturating_sub(before.spill.written),
        ]
        .map(ByteSize);
        let budget = ByteSize(self.budget.filter(|_| came.0 + went.0 > 0)?);
        let line = format!("paging is on: within {budget}, a step moves {came} in and {went} out");
        Some(if spilled.0 > 0 { format!("{line}, and spills {spilled} to disk") } else { line })
    }
}

/// The highest figures in wgpu's own allocator reports, in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AllocatorPeaks {
    /// In live buffers.
    pub allocated: u64,
    /// Taken from the driver, with the gaps between buffers.
    pub reserved: u64,
}
