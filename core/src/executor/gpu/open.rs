//! Opens a GPU, adopts an app's, and replaces one that was lost.

use std::sync::{Arc, Mutex};

use wgpu::{Adapter, Features};

use super::{
    Abilities, Budget, Context, Gpu, Pipelines, Queue, Throttle, Tuner,
    adapter::{adapter, describe},
    cache::Shelf,
    platform,
};
use crate::{
    DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, KernelStyle, Result,
    base::{lock, require},
    ir::Target,
};

/// Lavapipe 22 silently ends an invocation's loops after 65,535 iterations in all, and a kernel
/// makes up to three passes. Raise this when that driver is gone.
const MAX_SERIAL_STEPS: usize = 16_384;
#[cfg(feature = "geometric")]
const CAPPED_STEPS: usize = 60_000;
/// Half a second of loads from a cache, one after another.
#[cfg(feature = "geometric")]
const WATCHDOG_STEPS: usize = 1 << 22;

pub(crate) struct Opened {
    pub gpu: Gpu,
    pub info: DeviceInfo,
    pub budget: u64,
}

/// The present wgpu device, for those who cannot wait for the executor.
#[derive(Clone)]
pub(crate) struct Connection(Arc<Mutex<Arc<Context>>>);

impl Connection {
    pub fn close(&self) {
        lock(&self.0).destroy();
    }

    pub fn handles(&self) -> (wgpu::Device, wgpu::Queue) {
        let context = lock(&self.0);
        (context.device.clone(), context.queue.clone())
    }
}

/// The kind that decides how memory and time are used.
fn kind_of(info: &DeviceInfo, options: &DeviceOptions) -> DeviceKind {
    options.reported.map_or(info.kind, |(_, kind)| kind)
}

async fn connect(
    adapter: &Adapter,
    info: &DeviceInfo,
    options: &DeviceOptions,
    budget: Budget,
) -> Result<Arc<Context>> {
    let limits = if options.default_limits { wgpu::Limits::default() } else { adapter.limits() };
    let mut features = Abilities::features(adapter);
    if kind_of(info, options) == DeviceKind::IntegratedGpu {
        features |= adapter.features() & Features::MAPPABLE_PRIMARY_BUFFERS;
    }
    let descriptor = wgpu::DeviceDescriptor {
        required_limits: limits,
        required_features: features,
        // SAFETY: this admits cooperative matrices alone, whose accesses are all
        // at indices that are within bounds by construction.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        memory_hints: budget.memory_hints(),
        ..Default::default()
    };
    #[cfg(not(target_arch = "wasm32"))]
    if let Some((device, queue)) = super::import::open(adapter, &descriptor) {
        return Ok(Arc::new(Context::owning(device, queue)?));
    }
    let (device, queue) = adapter.request_device(&descriptor).await.map_err(|error| {
        ErrorKind::NoAdapter(format!("cannot open {info} ({error}); choose another device"))
    })?;
    Ok(Arc::new(Context::owning(device, queue)?))
}

#[cfg_attr(
    not(feature = "geometric"),
    expect(unused_variables, reason = "only searches depend on it")
)]
pub(super) fn target(limits: &wgpu::Limits, abilities: &Abilities, is_software: bool) -> Target {
    let style = abilities.style;
    let max_buffer_bytes =
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 256 * 256;
    Target {
        fusion: true,
        has_f64: abilities.has_f64,
        // Metal shares 31 slots between all kinds of buffers.
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(16) as usize,
        #[cfg(not(target_arch = "wasm32"))]
        max_joined_bindings: match limits.max_storage_buffers_per_shader_stage {
            most @ 32.. => most.min(u128::BITS) as usize,
            most => most.min(24) as usize,
        },
        max_buffer_bytes,
        max_tile_bytes: max_buffer_bytes,
        max_whole_bytes: max_buffer_bytes,
        // 10 TFLOP/s beside 25 GB/s. A software adapter gets the same plans as hardware, so that it tests those.
        work_per_byte: 400,
        has_host: true,
        max_serial_steps: MAX_SERIAL_STEPS,
        #[cfg(feature = "geometric")]
        max_thread_steps: if is_software { CAPPED_STEPS } else { WATCHDOG_STEPS },
        parallelism: if style == KernelStyle::Hardware { 512 } else { 64 },
        has_strong_threads: false,
        has_fast_workgroups: style == KernelStyle::Hardware,
        has_matrix_units: abilities.has_matrix_units(),
        multiplies_bytes: abilities.has_packed_dot && abilities.style == KernelStyle::Hardware,
        max_streams: if style == KernelStyle::Software { 32 } else { usize::MAX },
    }
}

fn require_default_limits(limits: &wgpu::Limits) -> Result<()> {
    macro_rules! at_least_the_default {
        ($($name:ident),*) => {$(
            let (has, needs) = (limits.$name, wgpu::Limits::default().$name);
            require!(
                has >= needs,
                "from_wgpu",
                "the device has a {} of {has}; request at least {needs}",
                stringify!($name)
            );
        )*};
    }
    at_least_the_default!(
        max_storage_buffers_per_shader_stage,
        max_storage_buffer_binding_size,
        max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x,
        max_compute_workgroup_storage_size,
        max_compute_workgroups_per_dimension
    );
    Ok(())
}

impl Gpu {
    pub async fn open(index: usize, options: &DeviceOptions) -> Result<Opened> {
        let (info, adapter) = adapter(index, options).await?;
        let budget = platform::budget(Some(&adapter), info.kind, options);
        let context = connect(&adapter, &info, options, Budget(budget)).await?;
        Self::start(context, Some(&adapter), info, options, budget).await
    }

    pub async fn adopt(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: &DeviceOptions,
    ) -> Result<Opened> {
        require_default_limits(&device.limits())?;
        let info = describe(device.adapter_info());
        let budget = platform::budget(None, info.kind, options);
        let context = Arc::new(Context::borrowing(device.clone(), queue.clone())?);
        Self::start(context, None, info, options, budget).await
    }

    async fn start(
        context: Arc<Context>,
        adapter: Option<&Adapter>,
        info: DeviceInfo,
        options: &DeviceOptions,
        budget: u64,
    ) -> Result<Opened> {
        let (is_software, kind) = (info.kind == DeviceKind::SoftwareGpu, kind_of(&info, options));
        let usual_style = if is_software { KernelStyle::Software } else { KernelStyle::Hardware };
        let style = options.kernels.unwrap_or(usual_style);
        let facts = adapter.map_or_else(|| context.device.adapter_info(), Adapter::get_info);
        let abilities = Abilities::of(&context.device, &facts, adapter, style, options);
        #[cfg(all(feature = "faults", not(target_arch = "wasm32")))]
        let abilities =
            Abilities { is_metal: abilities.is_metal || options.is_as_metal, ..abilities };
        let usual = target(&context.device.limits(), &abilities, is_software);
        #[cfg(feature = "geometric")]
        let usual = match info.driver.split("Mesa ").nth(1).and_then(|it| it.get(..2)) {
            Some(major) if major >= "26" => Target { max_thread_steps: WATCHDOG_STEPS, ..usual },
            _ => usual,
        };
        let max_tile_bytes = usual.max_tile_bytes.min(options.tile_limit);
        let cache = options.kernel_cache.clone().filter(|_| cfg!(feature = "autotune"));
        let shelf = cache.map(|it| Shelf::new(it, &facts));
        let tunes = cfg!(feature = "autotune") && options.autotune;
        let gpu = Self {
            queue: Queue::new(&context, Budget(budget), options.audit_allocator).await?,
            pipelines: Pipelines::new(&context, shelf.clone(), is_software, facts.backend),
            has_unreleased_buffers: false,
            checks_indices: false,
            abilities,
            target: Target { fusion: options.fusion, max_tile_bytes, ..usual },
            tuner: if tunes { Tuner::new(shelf) } else { Tuner::default() },
            throttle: Throttle::new(kind, options.submit_effort),
            #[cfg(not(target_arch = "wasm32"))]
            is_unified: kind == DeviceKind::IntegratedGpu
                && context.device.features().contains(Features::MAPPABLE_PRIMARY_BUFFERS),
            #[cfg(not(target_arch = "wasm32"))]
            has_chosen_way: false,
            awaits_copies: false,
            generation: 1,
            launch_lists: 0,
            #[cfg(feature = "check")]
            forced_candidate: None,
            #[cfg(feature = "faults")]
            spoils_candidates: false,
            staged: 0,
            downloaded: 0,
            direct: 0,
            options: DeviceOptions { choice: info.id, ..options.clone() },
            connection: Connection(Arc::new(context.clone().into())),
            context,
        };
        #[cfg(feature = "faults")]
        let gpu = gpu.with_planted_fault();
        Ok(Opened { gpu, info, budget })
    }

    #[cfg(feature = "faults")]
    fn with_planted_fault(mut self) -> Self {
        self.pipelines.planted.clone_from(&self.options.planted);
        self
    }

    pub(super) async fn replace_if_lost(&mut self, budget: u64) -> Result<bool> {
        let is_replaceable = self.context.is_ours && self.context.is_lost();
        let (DeviceChoice::Gpu(index), true) = (self.options.choice, is_replaceable) else {
            return Ok(false);
        };
        self.context.destroy();
        let (info, adapter) = adapter(index, &self.options).await?;
        let context = connect(&adapter, &info, &self.options, Budget(budget)).await?;
        let mut queue = Queue::new(&context, Budget(budget), self.options.audit_allocator).await?;
        (queue.submits, queue.allocator) = (self.queue.submits, self.queue.allocator);
        (queue.recording_time, queue.submit_time) =
            (self.queue.recording_time, self.queue.submit_time);
        self.pipelines.clear();
        #[cfg(not(target_arch = "wasm32"))]
        {
            self.has_chosen_way = false;
        }
        *lock(&self.connection.0) = context.clone();
        (self.queue, self.context) = (queue, context);
        Ok(true)
    }
}
