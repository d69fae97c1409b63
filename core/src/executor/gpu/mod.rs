//! The GPU executor.

mod adapter;
mod budget;
mod context;
mod hooks;
mod kernels;
mod mappable;
mod pipelines;
mod platform;
#[cfg(not(target_arch = "wasm32"))]
mod poller;
mod queue;
mod readback;
mod shader;
#[cfg_attr(target_arch = "wasm32", path = "staging_web.rs")]
mod staging;

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use wgpu::BufferUsages;

pub(crate) use self::adapter::{adapter, adapters};
use self::{
    budget::Budget,
    context::Context,
    pipelines::{Pipeline, Pipelines},
    queue::Queue,
    shader::Bound,
};
use super::{Binding, Compiled, Executor};
use crate::{
    BoxFuture, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, KernelStyle, Result,
    Stats,
    graph::Word,
    plan::Step,
    program::{Dispatch, Target},
    storage::{Lease, Memory},
    sync::lock,
};

const TENSOR_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// Lavapipe 22 silently ends an invocation's loops after 65,535 iterations in all, and a kernel
/// makes up to three passes. Raise this when that driver is gone.
const MAX_SERIAL_STEPS: usize = 16_384;

/// A dispatch with all but its buffers and run-time arguments worked out.
pub(crate) struct Launch {
    pipeline: Arc<Pipeline>,
    bindings: Vec<Bound>,
    params: Vec<Word>,
    grid: [u32; 2],
}

pub(crate) struct Gpu {
    queue: Queue,
    pipelines: Pipelines,
    /// Buffers were destroyed since the GPU was last seen idle.
    has_unreleased_buffers: bool,
    /// The run so far has dispatches that report a bad index.
    checks_indices: bool,
    style: KernelStyle,
    is_software: bool,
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
        let gpu = Self {
            queue,
            pipelines: Pipelines::default(),
            has_unreleased_buffers: false,
            checks_indices: false,
            style: options.kernels.unwrap_or(usual_style),
            is_software,
            downloaded: 0,
            options: DeviceOptions { choice: info.id, ..options.clone() },
            shared_context: Arc::new(context.clone().into()),
            context,
        };
        Ok((gpu, budget))
    }

    fn compile(&mut self, dispatch: &Dispatch) -> Result<Launch> {
        let shader = kernels::shader_for(dispatch, self.style)?;
        let pipeline = self.pipelines.get(&self.context, shader.variant, &shader.writable);
        Ok(Launch { pipeline, bindings: shader.bindings, params: shader.params, grid: shader.grid })
    }

    async fn launch(
        &mut self,
        launch: &Launch,
        buffers: &[Binding],
        arguments: &[u32],
    ) -> Result<()> {
        if !self.checks_indices && launch.bindings.contains(&Bound::Flag) {
            self.checks_indices = true;
            let flag = self.queue.flag.clone();
            self.queue.upload(&self.context, &[0; 12], &flag, 0).await?;
        }
        let bound = launch.bindings.iter().map(|&binding| match binding {
            Bound::Buffer(id) => (buffers[id].lease().id, buffers[id].lease().on_gpu()),
            // The pool's ids start at 1.
            Bound::Flag => (0, &self.queue.flag),
        });
        let bindings = {
            let bound: SmallVec<[_; 8]> = bound.collect();
            self.pipelines.bind_group(&self.context, &launch.pipeline, &self.queue.uniforms, &bound)
        };
        let params = launch.params.iter().map(|word| word.resolve(arguments));
        self.queue
            .dispatch(&self.context, &launch.pipeline.raw, bindings, params, launch.grid)
            .await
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
        let limits = self.context.device.limits();
        let max_buffer_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 256 * 256;
        Target {
            fusion: self.options.fusion,
            // Metal shares 31 slots between all kinds of buffers.
            max_bindings: limits.max_storage_buffers_per_shader_stage.min(16) as usize,
            max_buffer_bytes,
            max_tile_bytes: max_buffer_bytes.min(self.options.tile_limit),
            max_whole_bytes: max_buffer_bytes,
            // Some TFLOP/s beside some 20 GB/s, or a few cores beside a copy in memory.
            work_per_byte: if self.is_software { 4 } else { 200 },
            max_serial_steps: MAX_SERIAL_STEPS,
            parallelism: if self.style == KernelStyle::Hardware { 512 } else { 64 },
            has_strong_threads: false,
        }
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
        self.context.check()
    }

    fn prepare(&mut self, compiled: &mut Compiled) -> Result<()> {
        if compiled.launches.is_empty() {
            let launches = compiled.program.dispatches.iter().map(|it| self.compile(it));
            compiled.launches = launches.collect::<Result<_>>()?;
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
                self.launch(&compiled.launches[index], bindings, arguments).await?;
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
        Box::pin(async {
            self.queue.submit(&self.context).await?;
            self.context.wait_until_idle().await
        })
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
            self.pipelines.clear();
            *lock(&self.shared_context) = context.clone();
            (self.queue, self.context) = (queue, context);
            Ok(true)
        })
    }

    fn stats(&self) -> Stats {
        Stats {
            downloaded: self.downloaded,
            submits: self.queue.submits,
            pipelines_built: self.pipelines.count,
            compile_time: self.pipelines.compile_time,
            allocator: self.queue.allocator,
            ..Stats::default()
        }
    }

    #[cfg(feature = "faults")]
    fn lose_after(&mut self, submits: u64) {
        self.queue.fatal_submit = Some(self.queue.submits + submits);
    }
}
