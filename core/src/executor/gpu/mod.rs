//! The GPU executor.

mod adapter;
mod budget;
mod context;
mod hooks;
mod kernels;
mod mappable;
mod pipelines;
#[cfg(not(target_arch = "wasm32"))]
mod poller;
mod queue;
mod shader;
#[cfg_attr(target_arch = "wasm32", path = "staging_web.rs")]
mod staging;

use std::sync::Arc;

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
use super::{
    Buffers, Compiled, Executor,
    residency::{Claim, Residency},
    transfer::Transfer,
};
use crate::{
    BoxFuture, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, KernelStyle, Result, Stats,
    graph::{Trace, Word},
    plan::{Needs, Step},
    program::{Dispatch, Target},
    sort::sort_by_number,
    storage::{Lease, Memory, Pool},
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
    residency: Residency,
    /// Buffers were destroyed since the GPU was last seen idle.
    has_unreleased_buffers: bool,
    budget: Budget,
    style: KernelStyle,
    uploaded: u64,
    downloaded: u64,
    pub context: Arc<Context>,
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
            ErrorKind::NoAdapter(format!("cannot open {info} ({error}); choose another device"))
        })?;
        let context = Arc::new(Context::new(device, queue)?);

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
            residency: Residency::new(budget.for_tensors()),
            has_unreleased_buffers: false,
            budget,
            style,
            uploaded: 0,
            downloaded: 0,
            context,
        };
        Ok((gpu, target))
    }

    async fn execute(&mut self, compiled: &mut Compiled, trace: &Trace) -> Result<Buffers> {
        // An earlier run may have failed, or been dropped, halfway.
        self.queue.clear();
        self.residency.update_plan(compiled).map_err(|Needs(least)| self.budget.exceeded(least))?;
        if compiled.launches.is_empty() {
            let launches =
                compiled.program.dispatches.iter().map(|dispatch| self.compile(dispatch));
            compiled.launches = launches.collect::<Result<_>>()?;
        }
        self.context.check()?;
        let (program, plan) = compiled.planned();
        let mut claim = self.residency.claim(program, plan, trace, &|_| false)?;
        let leases = self.lease(&claim.sizes(program, plan)).await?;
        claim.fill(program, plan, leases);

        for &id in &claim.arrivals {
            self.upload(&Transfer::whole(id, program, trace), claim.lease(id)).await?;
        }
        let checks_indices = program.dispatches.iter().any(Dispatch::checks_indices);
        if checks_indices {
            let flag = self.queue.flag.clone();
            self.queue.upload(&self.context, &[0; 12], &flag, 0).await?;
        }
        trace.give_up(&program.overwritten);
        for &step in &plan.steps {
            let (transfer, slot) = match step {
                Step::Upload { buffer, slot } => (Transfer::whole(buffer, program, trace), slot),
                Step::UploadRows { dispatch, slot } => {
                    (Transfer::rows(dispatch, program, trace), slot)
                }
                Step::Dispatch(index) => {
                    self.launch(&compiled.launches[index], &claim, trace).await?;
                    continue;
                }
            };
            self.upload(&transfer, &claim.slots[slot]).await?;
            claim.buffers[transfer.buffer] = Some(claim.slots[slot].clone());
        }
        self.queue.submit(&self.context).await?;

        self.residency.admit(&claim, program, trace);
        if checks_indices {
            self.read_flag().await?;
        }
        Ok(claim.buffers)
    }

    async fn lease(&mut self, sizes: &[u64]) -> Result<Vec<Arc<Lease>>> {
        let pool = &self.residency.pool;
        let mut leases: Vec<_> = sizes.iter().map(|&bytes| pool.reuse(bytes)).collect();
        let mut lacking: Vec<_> =
            sizes.iter().zip(&mut leases).filter(|(_, it)| it.is_none()).collect();
        if !lacking.is_empty() {
            pool.make_room(lacking.iter().map(|(bytes, _)| *bytes).sum(), self.residency.limit);
            let freed = pool.take_freed();
            self.has_unreleased_buffers |= !freed.is_empty();
            if !freed.is_empty() {
                self.pipelines.forget_buffers(freed);
            }
            // The driver keeps a destroyed buffer until the work that uses it has finished.
            if self.has_unreleased_buffers && self.budget.0.is_some() {
                self.context.wait_until_idle().await?;
                self.has_unreleased_buffers = false;
            }
        }
        // Largest first, so that small buffers fill the gaps in wgpu's blocks.
        sort_by_number(&mut lacking, |&(&bytes, _)| !bytes);
        let wanted: Vec<_> = lacking.iter().map(|&(&bytes, _)| (bytes, TENSOR_USAGE)).collect();
        let created = self.context.create_buffers(&wanted).await?;
        for ((&bytes, lease), buffer) in lacking.into_iter().zip(created) {
            *lease = Some(pool.adopt(Memory::Gpu(buffer), bytes));
        }
        Ok(leases.into_iter().flatten().collect())
    }

    async fn upload(&mut self, transfer: &Transfer<'_>, to: &Lease) -> Result<()> {
        for piece in &transfer.pieces {
            let data = transfer.read(piece).await?;
            self.queue.upload(&self.context, &data, to.on_gpu(), piece.start).await?;
            self.uploaded += data.len() as u64;
        }
        Ok(())
    }

    fn compile(&mut self, dispatch: &Dispatch) -> Result<Launch> {
        let shader = kernels::shader_for(dispatch, self.style)?;
        let pipeline = self.pipelines.get(&self.context, shader.variant, &shader.writable);
        Ok(Launch { pipeline, bindings: shader.bindings, params: shader.params, grid: shader.grid })
    }

    async fn launch(&mut self, launch: &Launch, claim: &Claim, trace: &Trace) -> Result<()> {
        let bound = launch.bindings.iter().map(|&binding| match binding {
            Bound::Buffer(id) => (claim.lease(id).id, claim.lease(id).on_gpu()),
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
        let (flag, mut bytes) = (self.queue.flag.clone(), Vec::new());
        self.queue.download(&self.context, &flag, 12, &mut bytes).await?;
        match bytemuck::pod_read_unaligned::<[i32; 3]>(&bytes) {
            [0, ..] => Ok(()),
            [_, index, size] => {
                Err(ErrorKind::Index { index: index.into(), size: size as usize }.into())
            }
        }
    }
}

impl Executor for Gpu {
    fn run<'a>(
        &'a mut self,
        compiled: &'a mut Compiled,
        trace: &'a Trace,
    ) -> BoxFuture<'a, Result<Buffers>> {
        Box::pin(self.execute(compiled, trace))
    }

    fn download<'a>(
        &'a mut self,
        from: &'a Lease,
        len: usize,
        into: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<()>> {
        self.downloaded += len as u64;
        Box::pin(self.queue.download(&self.context, from.on_gpu(), len, into))
    }

    fn synchronize(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.context.wait_until_idle())
    }

    fn pool(&self) -> &Pool {
        &self.residency.pool
    }

    fn stats(&self) -> Stats {
        Stats {
            budget: self.budget.0,
            peak: self.residency.pool.peak() + self.budget.overhead(),
            allocated: self.budget.overhead(),
            uploaded: self.uploaded,
            downloaded: self.downloaded,
            submits: self.queue.submits,
            pipelines_built: self.pipelines.count(),
            buffers_created: self.residency.pool.created(),
            compile_time: self.pipelines.compile_time,
            allocator: self.queue.allocator,
            ..Stats::default()
        }
    }
}
