//! The GPU executor.

mod adapter;
mod budget;
mod context;
mod hooks;
mod kernels;
mod pipelines;
#[cfg(not(target_arch = "wasm32"))]
mod poller;
mod queue;
mod residency;
mod shader;
mod upload;

use std::sync::Arc;

use smallvec::SmallVec;
use wgpu::BufferUsages;

pub(crate) use self::adapter::{adapter, adapters};
use self::{
    budget::Budget,
    context::Context,
    pipelines::{Pipeline, Pipelines},
    queue::Queue,
    residency::{Acquired, Residents, clean_shard},
    shader::Bound,
};
use super::{Buffers, Compiled};
use crate::{
    DeviceInfo, DeviceKind, DeviceOptions, Error, KernelStyle, Result, Stats,
    graph::{Trace, Word},
    plan::Step,
    program::{Dispatch, Target},
    storage::{Lease, Pool},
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
    pool: Pool,
    residents: Residents,
    /// Buffers were destroyed since the GPU was last seen idle.
    has_unreleased_buffers: bool,
    budget: Budget,
    style: KernelStyle,
    uploaded: u64,
    downloaded: u64,
    context: Context,
}

impl Gpu {
    pub async fn open(
        adapter: &wgpu::Adapter,
        info: &DeviceInfo,
        options: &DeviceOptions,
    ) -> Result<(Self, Target)> {
        let budget = Budget(options.budget.map(|size| size.0));
        let limits =
            if options.default_limits { wgpu::Limits::default() } else { adapter.limits() };
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: limits.clone(),
            memory_hints: budget.memory_hints(),
            ..Default::default()
        };
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(|error| {
            Error::NoAdapter(format!("cannot open {info} ({error}); choose another device"))
        })?;
        let context = Context::new(device, queue)?;

        let style = options.kernels.unwrap_or(match info.kind {
            DeviceKind::SoftwareGpu => KernelStyle::Software,
            _ => KernelStyle::Hardware,
        });
        let max_buffer_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 256 * 256;
        let target = Target {
            fusion: options.fusion,
            // Metal shares 31 slots between all kinds of buffers.
            max_bindings: limits.max_storage_buffers_per_shader_stage.min(16) as usize,
            max_buffer_bytes,
            shard_bytes: budget.shard_bytes().min(max_buffer_bytes),
            max_serial_steps: MAX_SERIAL_STEPS,
            parallelism: if style == KernelStyle::Hardware { 512 } else { 64 },
            has_strong_threads: false,
        };
        let gpu = Self {
            queue: Queue::new(&context, budget, options.audit_allocator).await?,
            pipelines: Pipelines::default(),
            pool: Pool::default(),
            residents: Residents::default(),
            has_unreleased_buffers: false,
            budget,
            style,
            uploaded: 0,
            downloaded: 0,
            context,
        };
        Ok((gpu, target))
    }

    pub fn stats(&self) -> Stats {
        Stats {
            budget: self.budget.0,
            peak: self.pool.peak() + self.budget.overhead(),
            uploaded: self.uploaded,
            downloaded: self.downloaded,
            submits: self.queue.submits,
            pipelines_built: self.pipelines.count(),
            buffers_created: self.pool.created(),
            compile_time: self.pipelines.compile_time,
            allocator: self.queue.allocator,
            ..Stats::default()
        }
    }

    pub(super) async fn run(&mut self, compiled: &mut Compiled, trace: &Trace) -> Result<Buffers> {
        // An earlier run may have failed, or been dropped, halfway.
        self.queue.clear();
        self.update_plan(compiled)?;
        if compiled.launches.is_empty() {
            let launches =
                compiled.program.dispatches.iter().map(|dispatch| self.compile(dispatch));
            compiled.launches = launches.collect::<Result<_>>()?;
        }
        self.context.check()?;
        let (program, (plan, _)) =
            (&compiled.program, compiled.plan.as_ref().expect("just planned"));
        let Acquired { mut buffers, slots, arrivals } = self.acquire(program, plan, trace).await?;
        let lease_of = |buffers: &Buffers, id: usize| buffers[id].clone().expect("it was acquired");

        for &id in &arrivals {
            self.upload(program.buffers[id].role, trace, &lease_of(&buffers, id)).await?;
        }
        let checks_indices = program.dispatches.iter().any(Dispatch::checks_indices);
        if checks_indices {
            let flag = self.queue.flag.clone();
            self.queue.upload(&self.context, &[0; 12], &flag, 0).await?;
        }
        trace.give_up(&program.overwritten);
        for &step in &plan.steps {
            match step {
                Step::Upload { buffer, slot } => {
                    self.upload(program.buffers[buffer].role, trace, &slots[slot]).await?;
                    buffers[buffer] = Some(slots[slot].clone());
                }
                Step::UploadRows { dispatch, slot } => {
                    let table = self.upload_rows(program, dispatch, trace, &slots[slot]).await?;
                    buffers[table] = Some(slots[slot].clone());
                }
                Step::Dispatch(index) => {
                    self.launch(&compiled.launches[index], &buffers, trace).await?
                }
            }
        }
        self.queue.submit(&self.context).await?;

        // Only now is it certain that their uploads were sent.
        for &id in &arrivals {
            let shard = clean_shard(program.buffers[id].role, trace).expect("arrivals are clean");
            self.residents.admit(shard, lease_of(&buffers, id));
        }
        if checks_indices {
            self.read_flag().await?;
        }
        Ok(buffers)
    }

    fn compile(&mut self, dispatch: &Dispatch) -> Result<Launch> {
        let shader = kernels::shader_for(dispatch, self.style)?;
        let pipeline = self.pipelines.get(&self.context, shader.variant, &shader.writable);
        Ok(Launch { pipeline, bindings: shader.bindings, params: shader.params, grid: shader.grid })
    }

    async fn launch(&mut self, launch: &Launch, buffers: &Buffers, trace: &Trace) -> Result<()> {
        let bound = launch.bindings.iter().map(|&binding| match binding {
            Bound::Buffer(id) => {
                let lease = buffers[id].as_ref().expect("the plan places a buffer before its use");
                (lease.id, lease.on_gpu())
            }
            // The pool's ids start at 1.
            Bound::Flag => (0, &self.queue.flag),
        });
        let bindings = {
            let bound: SmallVec<[_; 8]> = bound.collect();
            self.pipelines.bind_group(&self.context, &launch.pipeline, &self.queue.uniforms, &bound)
        };
        let params = launch.params.iter().map(|word| word.resolve(&trace.arguments));
        self.queue
            .dispatch(&self.context, &launch.pipeline.raw, bindings, params, launch.grid)
            .await
    }

    async fn read_flag(&mut self) -> Result<()> {
        let flag = self.queue.flag.clone();
        let bytes = self.queue.download(&self.context, &flag, 12).await?;
        match bytemuck::pod_read_unaligned::<[i32; 3]>(&bytes) {
            [0, ..] => Ok(()),
            [_, index, size] => Err(Error::Index { index: index.into(), size: size as usize }),
        }
    }

    pub async fn download(&mut self, lease: &Lease, len: usize) -> Result<Vec<u8>> {
        self.downloaded += len as u64;
        self.queue.download(&self.context, lease.on_gpu(), len).await
    }

    pub async fn synchronize(&mut self) -> Result<()> {
        self.context.wait_until_idle().await
    }
}
