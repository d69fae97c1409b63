//! The GPU executor.

mod abilities;
mod adapter;
mod budget;
mod cache;
mod context;
mod hooks;
mod kernels;
mod launch;
#[cfg(feature = "faults")]
mod listing;
mod mappable;
#[cfg(not(target_arch = "wasm32"))]
mod peak;
mod pipelines;
mod platform;
#[cfg(not(target_arch = "wasm32"))]
mod poller;
mod queue;
mod readback;
mod shader;
#[cfg_attr(target_arch = "wasm32", path = "staging_web.rs")]
mod staging;
mod trial;
mod tuner;

use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

pub use self::cache::KernelCache;
#[cfg(feature = "faults")]
pub use self::listing::ShaderListing;
use self::{
    abilities::Abilities, budget::Budget, cache::Shelf, context::Context, pipelines::Pipelines,
    queue::Queue, tuner::Tuner,
};
pub(crate) use self::{
    adapter::{adapter, adapters},
    launch::Launches,
};
use super::{Binding, Compiled, Executor};
use crate::{
    BoxFuture, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, KernelStyle, Result,
    Stats,
    plan::Step,
    program::Target,
    storage::{Lease, Memory},
    sync::lock,
};

const TENSOR_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// Lavapipe 22 silently ends an invocation's loops after 65,535 iterations in all, and a kernel
/// makes up to three passes. Raise this when that driver is gone.
const MAX_SERIAL_STEPS: usize = 16_384;

pub(crate) struct Gpu {
    queue: Queue,
    pipelines: Pipelines,
    /// Buffers were destroyed since the GPU was last seen idle.
    has_unreleased_buffers: bool,
    /// The run so far has dispatches that report a bad index.
    checks_indices: bool,
    abilities: Abilities,
    target: Target,
    tuner: Tuner,
    /// It rises whenever the choice of kernels changes.
    generation: u64,
    /// Its place in each list, and the longest list so far.
    #[cfg(feature = "faults")]
    forced_candidate: Option<(usize, usize)>,
    #[cfg(feature = "faults")]
    spoils_candidates: bool,
    downloaded: u64,
    /// With its place among the GPUs, to open it again.
    options: DeviceOptions,
    context: Arc<Context>,
    /// The same, for those who cannot wait for the executor.
    pub shared_context: Arc<Mutex<Arc<Context>>>,
}

async fn connect(
    adapter: &wgpu::Adapter,
    info: &DeviceInfo,
    options: &DeviceOptions,
    budget: Budget,
) -> Result<(Arc<Context>, Queue)> {
    let limits = if options.default_limits { wgpu::Limits::default() } else { adapter.limits() };
    let descriptor = wgpu::DeviceDescriptor {
        required_limits: limits,
        required_features: Abilities::features(adapter),
        // SAFETY: this admits cooperative matrices alone, whose accesses are all to workgroup memory
        // at indices that are within bounds by construction.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        memory_hints: budget.memory_hints(),
        ..Default::default()
    };
    let (device, queue) = adapter.request_device(&descriptor).await.map_err(|error| {
        ErrorKind::NoAdapter(format!("cannot open {info} ({error}); choose another device"))
    })?;
    let context = Arc::new(Context::new(device, queue)?);
    let queue = Queue::new(&context, budget, options.audit_allocator).await?;
    Ok((context, queue))
}

fn target(limits: &wgpu::Limits, style: KernelStyle, is_software: bool) -> Target {
    let max_buffer_bytes =
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 256 * 256;
    Target {
        fusion: true,
        // Metal shares 31 slots between all kinds of buffers.
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(16) as usize,
        max_buffer_bytes,
        max_tile_bytes: max_buffer_bytes,
        max_whole_bytes: max_buffer_bytes,
        // Some TFLOP/s beside some 20 GB/s, or a few cores beside a copy in memory.
        work_per_byte: if is_software { 4 } else { 200 },
        max_serial_steps: MAX_SERIAL_STEPS,
        parallelism: if style == KernelStyle::Hardware { 512 } else { 64 },
        has_strong_threads: false,
        has_attention_backward: style == KernelStyle::Hardware,
        max_streams: if style == KernelStyle::Software { 32 } else { usize::MAX },
    }
}

impl Gpu {
    /// Returns its budget too.
    pub async fn open(
        adapter: &wgpu::Adapter,
        info: &DeviceInfo,
        options: &DeviceOptions,
    ) -> Result<(Self, u64)> {
        let budget = platform::budget(adapter, info.kind, options);
        let (context, queue) = connect(adapter, info, options, Budget(budget)).await?;
        let is_software = info.kind == DeviceKind::SoftwareGpu;
        let usual_style = if is_software { KernelStyle::Software } else { KernelStyle::Hardware };
        let style = options.kernels.unwrap_or(usual_style);
        let usual = target(&context.device.limits(), style, is_software);
        let max_tile_bytes = usual.max_tile_bytes.min(options.tile_limit);
        let cache = options.kernel_cache.clone().filter(|_| cfg!(feature = "autotune"));
        let shelf = cache.map(|it| Shelf::new(it, &adapter.get_info()));
        let tunes = cfg!(feature = "autotune") && options.autotune;
        let gpu = Self {
            queue,
            pipelines: Pipelines::new(&context, shelf.clone(), is_software),
            has_unreleased_buffers: false,
            checks_indices: false,
            abilities: Abilities::of(adapter, &context.device, style),
            target: Target { fusion: options.fusion, max_tile_bytes, ..usual },
            tuner: if tunes { Tuner::new(shelf) } else { Tuner::default() },
            generation: 1,
            #[cfg(feature = "faults")]
            forced_candidate: None,
            #[cfg(feature = "faults")]
            spoils_candidates: false,
            downloaded: 0,
            options: DeviceOptions { choice: info.id, ..options.clone() },
            shared_context: Arc::new(context.clone().into()),
            context,
        };
        Ok((gpu, budget))
    }

    /// Without the feature, the code behind it drops out of the build.
    fn tunes(&self) -> bool {
        cfg!(feature = "autotune") && self.tuner.is_on
    }

    async fn wait_until_idle(&mut self) -> Result<()> {
        self.queue.submit(&self.context).await?;
        self.context.wait_until_idle().await
    }

    async fn read_flag(&mut self) -> Result<()> {
        let flag = self.queue.flag.clone();
        self.queue.download(&self.context, &flag, 12).await?;
        let bytes = self.queue.collect(&self.context, true).await?.unwrap_or_default();
        match bytemuck::pod_read_unaligned::<[i32; 3]>(&bytes) {
            [0, ..] => Ok(()),
            [_, index, size] => {
                Err(ErrorKind::Index { index: index.into(), size: size as usize }.into())
            }
        }
    }
}

impl Executor for Gpu {
    fn target(&self) -> Target {
        self.target
    }

    fn hasten(&mut self) {
        self.tuner.is_in_haste = true;
    }

    fn overhead(&self, budget: u64) -> u64 {
        Budget(budget).overhead()
    }

    fn fit(&mut self, budget: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.queue.fit(&self.context, Budget(budget)))
    }

    fn clear(&mut self) -> Result<()> {
        self.queue.clear();
        self.checks_indices = false;
        self.tuner.note_work();
        self.context.check()
    }

    fn prepare(&mut self, compiled: &mut Compiled) -> Result<()> {
        let launches = &mut compiled.launches;
        if launches.generation != self.generation {
            let list = compiled.program.dispatches.iter().map(|it| self.compile(it));
            launches.list = list.collect::<Result<_>>()?;
            launches.generation = self.generation;
        }
        if cfg!(feature = "autotune") && self.tuner.note_run(&mut launches.rhythm) {
            self.pipelines.save();
        }
        self.context.check()
    }

    fn create(
        &mut self,
        sizes: Vec<u64>,
        freed: Vec<u64>,
        is_tight: bool,
    ) -> BoxFuture<'_, Result<Vec<Memory>>> {
        if !freed.is_empty() {
            self.has_unreleased_buffers = true;
            self.pipelines.forget_buffers(freed);
        }
        Box::pin(async move {
            // The driver keeps a destroyed buffer until the work that uses it has finished.
            if self.has_unreleased_buffers && is_tight {
                self.context.wait_until_idle().await?;
                self.has_unreleased_buffers = false;
            }
            let wanted: Vec<_> = sizes.iter().map(|&bytes| (bytes, TENSOR_USAGE)).collect();
            Ok(self.context.create_buffers(&wanted).await?.into_iter().map(Memory::Gpu).collect())
        })
    }

    fn upload<'a>(
        &'a mut self,
        data: &'a [u8],
        to: &'a Lease,
        at: u64,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.queue.upload(&self.context, data, to.on_gpu(), at))
    }

    fn download<'a>(&'a mut self, from: &'a Lease, bytes: u64) -> BoxFuture<'a, Result<()>> {
        self.downloaded += bytes;
        self.tuner.note_download();
        Box::pin(self.queue.download(&self.context, from.on_gpu(), bytes))
    }

    fn collect(&mut self, waits: bool) -> BoxFuture<'_, Result<Option<Vec<u8>>>> {
        Box::pin(self.queue.collect(&self.context, waits))
    }

    fn dispatch<'a>(
        &'a mut self,
        compiled: &'a Compiled,
        steps: &'a [Step],
        bindings: &'a [Binding],
        arguments: &'a [u32],
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for index in steps.iter().filter_map(Step::dispatch) {
                let launch = &compiled.launches.list[index];
                // A trial's reads must not get among the pager's.
                if launch.is_untried
                    && self.tunes()
                    && !self.queue.is_reading()
                    && self.tuner.take_turn()
                {
                    let dispatch = &compiled.program.dispatches[index];
                    Box::pin(self.try_candidates(dispatch, launch, (bindings, arguments))).await?;
                }
                self.launch(launch, bindings, arguments).await?;
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            match std::mem::take(&mut self.checks_indices) {
                true => self.read_flag().await,
                false => self.queue.submit(&self.context).await,
            }
        })
    }

    fn synchronize(&mut self) -> BoxFuture<'_, Result<()>> {
        // Whoever waits has a result, as much as one who reads.
        self.tuner.note_download();
        Box::pin(self.wait_until_idle())
    }

    fn reopen(&mut self, budget: u64) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async move {
            let (DeviceChoice::Gpu(index), true) = (self.options.choice, self.context.is_lost())
            else {
                return Ok(false);
            };
            self.context.destroy();
            let (info, adapter) = adapter(index).await?;
            let (context, mut queue) =
                connect(&adapter, &info, &self.options, Budget(budget)).await?;
            (queue.submits, queue.allocator) = (self.queue.submits, self.queue.allocator);
            (queue.recording_time, queue.submit_time) =
                (self.queue.recording_time, self.queue.submit_time);
            self.pipelines.clear();
            *lock(&self.shared_context) = context.clone();
            (self.queue, self.context) = (queue, context);
            Ok(true)
        })
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn multiply_adds(&mut self, about: u64) -> BoxFuture<'_, Result<u64>> {
        Box::pin(self.run_multiply_adds(about))
    }

    fn stats(&self) -> Stats {
        Stats {
            downloaded: self.downloaded,
            submits: self.queue.submits,
            pipelines_built: self.pipelines.count,
            compile_time: self.pipelines.compile_time,
            tuning_time: self.tuner.time,
            kernels_tuned: self.tuner.count,
            recording_time: self.queue.recording_time,
            submit_time: self.queue.submit_time,
            allocator: self.queue.allocator,
            ..Stats::default()
        }
    }

    #[cfg(feature = "faults")]
    fn lose_after(&mut self, submits: u64) {
        self.queue.fatal_submit = Some(self.queue.submits + submits);
    }

    #[cfg(feature = "faults")]
    fn use_candidate(&mut self, place: usize) -> usize {
        self.generation += 1;
        self.forced_candidate.replace((place, 1)).map_or(1, |(_, longest)| longest)
    }

    #[cfg(feature = "faults")]
    fn spoil_candidates(&mut self) {
        self.spoils_candidates = true;
    }
}
