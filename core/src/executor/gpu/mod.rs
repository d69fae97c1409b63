//! The GPU executor.

mod abilities;
mod adapter;
mod budget;
#[cfg(not(target_arch = "wasm32"))]
mod bus;
mod cache;
#[cfg(not(target_arch = "wasm32"))]
mod cards;
mod casts;
mod context;
mod custom;
#[cfg(not(target_arch = "wasm32"))]
mod direct;
mod hooks;
#[cfg(not(target_arch = "wasm32"))]
#[cfg_attr(target_vendor = "apple", path = "no_import.rs")]
mod import;
mod kernels;
mod launch;
#[cfg(feature = "faults")]
mod listing;
mod mailbox;
mod mappable;
mod open;
#[cfg(not(target_arch = "wasm32"))]
mod peak;
mod pipelines;
mod platform;
#[cfg(not(target_arch = "wasm32"))]
mod poller;
mod quads;
mod queue;
mod readback;
mod shader;
#[cfg_attr(target_arch = "wasm32", path = "staging_web.rs")]
mod staging;
mod tape;
mod throttle;
mod trial;
mod tuner;

use std::sync::Arc;

#[cfg(feature = "faults")]
pub use self::listing::{Chip, ShaderListing};
use self::{
    abilities::Abilities, budget::Budget, context::Context, pipelines::Pipelines, queue::Queue,
    throttle::Throttle, tuner::Tuner,
};
pub(crate) use self::{
    adapter::adapters,
    launch::Launches,
    open::{Connection, Opened},
};
#[cfg(feature = "check")]
use super::Taken;
use super::{Binding, Compiled, Delivery, Executor, Pace};
use crate::{
    BoxFuture, DeviceOptions, Error, Result, Stats,
    base::IS_NATIVE,
    ir::{Target, plan::Step},
    storage::{Lease, Memory},
};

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
    throttle: Throttle,
    /// The host can write to its memory, at no cost to kernels.
    #[cfg(not(target_arch = "wasm32"))]
    is_unified: bool,
    #[cfg(not(target_arch = "wasm32"))]
    has_chosen_way: bool,
    /// The run so far has the GPU copy to or from the host's pages.
    awaits_copies: bool,
    /// It rises whenever the choice of kernels changes.
    generation: u64,
    /// How many lists of launches it has made.
    launch_lists: u64,
    /// Its place in each list, and what was taken so far.
    #[cfg(feature = "check")]
    forced_candidate: Option<(usize, Vec<Taken>)>,
    #[cfg(feature = "faults")]
    spoils_candidates: bool,
    staged: u64,
    downloaded: u64,
    direct: u64,
    /// With its place among the GPUs, to open it again.
    options: DeviceOptions,
    context: Arc<Context>,
    pub connection: Connection,
}

impl Gpu {
    /// Without the feature, the code behind it drops out of the build.
    fn tunes(&self) -> bool {
        cfg!(feature = "autotune") && self.tuner.is_on
    }

    /// An app or a page may draw from any tensor on its device. Natively wgpu pads such buffers, so
    /// those of other devices go without.
    #[cfg_attr(target_arch = "wasm32", expect(unused_variables, reason = "browsers map no tensor"))]
    fn usage(&self, bytes: u64) -> wgpu::BufferUsages {
        use wgpu::BufferUsages as Usage;
        let mut usage = queue::KERNEL_USAGE;
        usage.set(Usage::VERTEX | Usage::INDEX, !IS_NATIVE || !self.context.is_ours);
        #[cfg(not(target_arch = "wasm32"))]
        if self.is_unified && bytes >= direct::MIN_BYTES {
            return usage | Usage::MAP_WRITE;
        }
        usage
    }

    async fn wait_until_idle(&mut self) -> Result<()> {
        self.queue.submit(&self.context).await?;
        self.throttle.note_idle();
        self.context.wait_until_idle().await.map(drop)
    }

    async fn read_flag(&mut self) -> Result<()> {
        let flag = self.queue.flag.clone();
        self.queue.download(&self.context, &flag, 12).await?;
        let bytes = self.queue.collect(&self.context, true).await?.unwrap_or_default();
        match bytemuck::pod_read_unaligned::<[i32; 3]>(&bytes) {
            [0, ..] => Ok(()),
            [_, index, size] => Err(Error::bad_index(index, size as usize)),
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

    #[cfg(not(target_arch = "wasm32"))]
    fn bus(&mut self) -> Option<&mut dyn super::reach::Bus> {
        Some(self)
    }

    fn clear(&mut self) -> Result<()> {
        self.queue.clear();
        (self.checks_indices, self.awaits_copies) = (false, false);
        self.tuner.note_work();
        self.context.check()
    }

    fn prepare<'a>(
        &'a mut self,
        compiled: &'a mut Compiled,
        controls: &'a super::Controls,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            let launches = &mut compiled.launches;
            if launches.generation != self.generation {
                launches.list.clear();
                for dispatch in &compiled.program.dispatches {
                    let built = self.pipelines.count;
                    self.vet(dispatch).await?;
                    launches.list.push(self.compile(dispatch)?);
                    if self.pipelines.count > built {
                        controls.make_way(controls.pace(true)).await?;
                    }
                }
                self.launch_lists += 1;
                (launches.generation, launches.id) = (self.generation, self.launch_lists);
            }
            launches.runs += 1;
            if cfg!(feature = "autotune") && self.tuner.note_run(&mut launches.rhythm) {
                self.pipelines.save();
            }
            self.context.check()
        })
    }

    fn promise(&mut self, compiled: &Compiled) -> bool {
        self.promise_tape(compiled)
    }

    fn bind(&mut self, compiled: &Compiled, bindings: &[Binding], is_partial: bool) {
        self.load_tape(compiled, bindings, is_partial);
    }

    fn forget(&mut self, ids: Vec<u64>) {
        if !ids.is_empty() {
            self.queue.tapes.forget(&ids);
            self.pipelines.forget_buffers(ids);
        }
    }

    fn create(
        &mut self,
        sizes: Vec<u64>,
        freed: Vec<u64>,
        is_tight: bool,
    ) -> BoxFuture<'_, Result<Vec<Memory>>> {
        self.has_unreleased_buffers |= !freed.is_empty();
        self.forget(freed);
        Box::pin(async move {
            // The driver keeps a destroyed buffer until the work that uses it has finished.
            if self.has_unreleased_buffers && is_tight {
                self.context.wait_until_idle().await?;
                self.has_unreleased_buffers = false;
            }
            let wanted: Vec<_> = sizes.iter().map(|&bytes| (bytes, self.usage(bytes))).collect();
            Ok(self.context.create_buffers(&wanted).await?.into_iter().map(Memory::Gpu).collect())
        })
    }

    fn upload<'a>(
        &'a mut self,
        data: &'a [u8],
        to: &'a Lease,
        at: u64,
    ) -> BoxFuture<'a, Result<()>> {
        #[cfg(not(target_arch = "wasm32"))]
        {
            let is_direct = self.queue.windows.find(data).is_some();
            if is_direct || direct::suits(data, to.on_gpu()) {
                self.awaits_copies |= is_direct;
                self.direct += if is_direct { data.len() as u64 } else { 0 };
                return Box::pin(self.queue.send_up(&self.context, data, to.on_gpu(), at));
            }
        }
        self.staged += data.len() as u64;
        Box::pin(self.queue.upload(&self.context, data, to.on_gpu(), at))
    }

    fn download<'a>(&'a mut self, from: &'a Lease, bytes: u64) -> BoxFuture<'a, Result<()>> {
        self.downloaded += bytes;
        self.tuner.note_download();
        Box::pin(self.queue.download(&self.context, from.on_gpu(), bytes))
    }

    fn post<'a>(
        &'a mut self,
        parts: &'a [(Arc<Lease>, u64)],
    ) -> BoxFuture<'a, Result<Option<Delivery>>> {
        Box::pin(async {
            let delivery = self.queue.post(&self.context, parts).await?;
            if delivery.is_some() {
                self.downloaded += parts.iter().map(|it| it.1).sum::<u64>();
                self.tuner.note_download();
            }
            Ok(delivery)
        })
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
        pace: Pace<'a>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if self.queue.tapes.is_playing {
                return self.play(steps, arguments).await;
            }
            for index in steps.iter().filter_map(Step::dispatch) {
                let launch = &compiled.launches.list[index];
                // A trial would overrun a time slice, and its reads must not get among the pager's.
                if launch.is_untried()
                    && self.tunes()
                    && pace.slice.is_none()
                    && !self.queue.is_reading()
                    && self.tuner.take_turn()
                {
                    let dispatch = &compiled.program.dispatches[index];
                    // Only behind a trait object is its code left out of a build that never tunes.
                    let trial: BoxFuture<'_, _> =
                        Box::pin(self.try_candidates(dispatch, launch, (bindings, arguments)));
                    trial.await?;
                }
                self.launch(launch, (bindings, arguments), pace).await?;
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            match std::mem::take(&mut self.checks_indices) {
                true => self.read_flag().await,
                false if IS_NATIVE && self.awaits_copies => self.wait_until_idle().await,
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
        Box::pin(self.replace_if_lost(budget))
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn multiply_adds(&mut self, about: u64) -> BoxFuture<'_, Result<u64>> {
        Box::pin(self.run_multiply_adds(about))
    }

    fn stats(&self) -> Stats {
        Stats {
            staged: self.staged,
            downloaded: self.downloaded,
            direct: self.direct,
            submits: self.queue.submits,
            pipelines_built: self.pipelines.count,
            bind_groups_built: self.pipelines.bind_groups_built,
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

    #[cfg(feature = "check")]
    fn force_candidate(&mut self, place: usize) -> Vec<Taken> {
        self.generation += 1;
        self.forced_candidate.replace((place, Vec::new())).unwrap_or_default().1
    }

    #[cfg(feature = "faults")]
    fn spoil_candidates(&mut self) {
        self.spoils_candidates = true;
    }
}
