//! Which device to open, and how.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{ByteSize, DeviceKind, Error, KernelCache, Result, Spill};

/// A way to pick a device. It parses from `auto`, `cpu`, `gpu` and `gpu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A discrete GPU, then an integrated one, then the CPU. Never a software adapter.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The best GPU, which may be a software adapter. There is no fallback. Of several ranks on a
    /// machine, each takes its own.
    BestGpu,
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
            "gpu" => Ok(Self::BestGpu),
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
            Self::BestGpu => f.write_str("gpu"),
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

/// The best way in which a GPU may move paged data. See [`DeviceOptions::transfers`].
#[cfg(feature = "faults")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfers {
    /// Through the rings alone.
    Staged,
    /// From copies in wgpu's buffers, as on DX12 and Metal.
    Buffers,
    /// As with a driver that refuses all but one import at a time.
    FewPages,
    /// To and from our own pages, as with a driver that imports no file.
    OwnPages,
    /// From the pages of files too.
    AnyPages,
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
    pub(crate) spill: Option<Arc<dyn Spill>>,
    /// Stands in for what the platform says is free on the GPU.
    pub(crate) reported: Option<(ByteSize, DeviceKind)>,
    pub(crate) tile_limit: u64,
    /// Stands in for the effort that one submit may hold.
    pub(crate) submit_effort: Option<u64>,
    /// A text in the kernels, and what replaces it.
    #[cfg(feature = "faults")]
    pub(crate) planted: Option<[String; 2]>,
    #[cfg(feature = "faults")]
    pub(crate) is_as_metal: bool,
    #[cfg(feature = "faults")]
    pub(crate) transfers: Transfers,
    pub(crate) fusion: bool,
    pub(crate) kernels: Option<KernelStyle>,
    pub(crate) autotune: bool,
    pub(crate) kernel_cache: Option<Arc<dyn KernelCache>>,
    pub(crate) default_limits: bool,
    pub(crate) audit_allocator: bool,
    #[cfg(all(feature = "gpu", target_arch = "wasm32"))]
    pub(crate) instance: Option<wgpu::Instance>,
}

impl DeviceOptions {
    /// Fusion and tuning on, and the GPU budget, kernels and limits that suit the device.
    pub fn new(choice: DeviceChoice) -> Self {
        Self {
            choice,
            budget: None,
            host_budget: None,
            spill: None,
            reported: None,
            tile_limit: u64::MAX,
            submit_effort: None,
            #[cfg(feature = "faults")]
            planted: None,
            #[cfg(feature = "faults")]
            is_as_metal: false,
            #[cfg(feature = "faults")]
            transfers: Transfers::AnyPages,
            fusion: true,
            kernels: None,
            autotune: true,
            kernel_cache: None,
            default_limits: false,
            audit_allocator: false,
            #[cfg(all(feature = "gpu", target_arch = "wasm32"))]
            instance: None,
        }
    }

    /// Looks for the GPU in this instance, and not in the page's `navigator.gpu`.
    #[cfg(all(feature = "gpu", target_arch = "wasm32"))]
    pub fn instance(self, instance: wgpu::Instance) -> Self {
        Self { instance: Some(instance), ..self }
    }

    /// Bounds every byte asked of the GPU. What does not fit is paged. The default is what the
    /// platform says is free, less some headroom. The CPU device ignores it.
    pub fn gpu_memory(self, budget: impl Into<Option<ByteSize>>) -> Self {
        Self { budget: budget.into(), ..self }
    }

    /// Bounds the host memory that holds what left a GPU, or on the CPU device all that it allocates.
    /// The rest goes to the [`spill`](Self::spill). Tensors that still lie in the list or file that
    /// they came from do not count.
    pub fn host_memory(self, budget: impl Into<Option<ByteSize>>) -> Self {
        Self { host_budget: budget.into(), ..self }
    }

    /// Where data goes beyond the host's budget. `coracle_native::SpillFile` is such a place.
    pub fn spill(self, spill: Arc<dyn Spill>) -> Self {
        Self { spill: Some(spill), ..self }
    }

    /// Has the platform report so much free memory, on a GPU of this kind.
    #[cfg(feature = "faults")]
    pub fn reported_memory(self, free: ByteSize, kind: DeviceKind) -> Self {
        Self { reported: Some((free, kind)), ..self }
    }

    /// Splits every value of more than so many elements, so that small cases test the splitting.
    #[cfg(feature = "faults")]
    pub fn tiles_of(self, elements: std::num::NonZeroU32) -> Self {
        Self { tile_limit: 4 * u64::from(elements.get()), ..self }
    }

    /// Lets a submit hold only so many FLOP, so that small cases test the cutting of long work.
    #[cfg(feature = "faults")]
    pub fn submits_of(self, flop: std::num::NonZeroU64) -> Self {
        Self { submit_effort: Some(flop.get()), ..self }
    }

    /// Plants a fault in every kernel whose WGSL has the text `right`.
    #[cfg(feature = "faults")]
    pub fn plant(self, right: &str, wrong: &str) -> Self {
        Self { planted: Some([right.into(), wrong.into()]), ..self }
    }

    /// Has any GPU run the form of the kernels that Metal gets.
    #[cfg(feature = "faults")]
    pub fn as_on_metal(self) -> Self {
        Self { is_as_metal: true, ..self }
    }

    /// Has a GPU do without the better ways to move paged data.
    #[cfg(feature = "faults")]
    pub fn transfers(self, transfers: Transfers) -> Self {
        Self { transfers, ..self }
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

    /// Whether a GPU times the kernels of a loop that keeps running, and changes to faster ones. That
    /// changes the last bits of results, so turn it off for repeatable runs. It needs the cargo
    /// feature `autotune`.
    pub fn autotune(self, autotune: bool) -> Self {
        Self { autotune, ..self }
    }

    /// Keeps what tuning found, and the driver's compiled pipelines, for later runs.
    /// `coracle_native::CacheFolder` is such a place.
    pub fn kernel_cache(self, cache: Arc<dyn KernelCache>) -> Self {
        Self { kernel_cache: Some(cache), ..self }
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
