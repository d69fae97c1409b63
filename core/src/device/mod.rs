//! Devices: opening one, and running graphs on it.

mod crossing;
mod deferred;
mod engine;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
mod job;
mod late;
mod lazy;
mod memory;
mod pace;
mod placement;
mod queue;
mod read;
mod recovery;
#[cfg(feature = "compile")]
pub(crate) mod replay;
mod settings;

use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock, atomic::Ordering},
};

pub(crate) use deferred::Deferred;
use engine::{Engine, Status};
pub(crate) use late::Verdict;
#[cfg(feature = "models")]
pub(crate) use lazy::Errand;
pub(crate) use lazy::{Node, NodeView, Trace};
pub use placement::log_placement;
pub(crate) use placement::note_placement;
use queue::{Queue, Ticket};
pub(crate) use read::Read;
use recovery::Work;
#[cfg(feature = "compile")]
pub(crate) use {
    late::Lookups,
    lazy::{Template, Usage},
};

use crate::{
    BoxFuture, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, MatmulPrecision, Result,
    RngState, Shareable,
    base::lock,
    executor::{Controls, Runner, cpu::Cpu},
    ir::Target,
    storage::{Pool, Tiers},
};

/// A CPU or a GPU. Cloning it gives another handle to the same device.
///
/// Threads may share it. It takes work in the order of the calls, and a future that is left pending or
/// is dropped holds up no other.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    info: DeviceInfo,
    status: Arc<Status>,
    pool: Pool,
    tiers: Tiers,
    #[cfg(not(target_arch = "wasm32"))]
    arena: crate::storage::Arena,
    controls: Arc<Controls>,
    connection: Option<gpu::Connection>,
    random: Mutex<RngState>,
    precision: Mutex<MatmulPrecision>,
    receiver: OnceLock<crossing::Receiver>,
    ledger: Mutex<late::Ledger>,
    queue: Queue,
    /// Only the work at the front of the queue locks it.
    engine: Arc<futures::lock::Mutex<Engine>>,
}

impl Device {
    /// Every device: the GPUs, best first, and then the CPU. GPUs that `CUDA_VISIBLE_DEVICES` or its
    /// like hides are left out, and so are those that a Slurm job was not given.
    pub async fn list() -> Vec<DeviceInfo> {
        let mut all = gpu::list().await;
        all.push(Cpu::info());
        all
    }

    /// Opens a discrete GPU, else an integrated one, else the CPU. In a Slurm job that was given
    /// GPUs, finding none is an error.
    pub async fn auto() -> Result<Self> {
        Self::open(DeviceOptions::new(DeviceChoice::Auto)).await
    }

    /// The CPU. Every call gives the same device.
    pub fn cpu() -> Self {
        let open = || Self::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu));
        #[cfg(not(target_arch = "wasm32"))]
        {
            static CPU: OnceLock<Device> = OnceLock::new();
            CPU.get_or_init(open).clone()
        }
        #[cfg(target_arch = "wasm32")]
        {
            thread_local!(static CPU: std::cell::OnceCell<Device> = const { std::cell::OnceCell::new() });
            CPU.with(|cpu| cpu.get_or_init(open).clone())
        }
    }

    /// Opens a new device, with its own memory, caches and counts.
    pub async fn open(options: DeviceOptions) -> Result<Self> {
        match options.choice {
            DeviceChoice::Cpu => Ok(Self::open_cpu(&options)),
            DeviceChoice::BestGpu => Self::open_gpu(0, &options).await,
            DeviceChoice::Gpu(index) => Self::open_gpu(index, &options).await,
            DeviceChoice::Auto => {
                for (index, info) in gpu::list().await.iter().enumerate() {
                    if info.kind < DeviceKind::SoftwareGpu {
                        match Self::open_gpu(index, &options).await {
                            Ok(device) => return Ok(device),
                            Err(error) => tracing::warn!("skipping a GPU: {error}"),
                        }
                    }
                }
                #[cfg(not(target_arch = "wasm32"))]
                crate::executor::allotment::Job::from_env().check_has_no_gpus()?;
                Ok(Self::open_cpu(&options))
            }
        }
    }

    /// Opens a new CPU device, whatever the options choose. A program that opens no other leaves
    /// the GPU's code out, which makes a wasm file smaller.
    pub fn open_cpu(options: &DeviceOptions) -> Self {
        // Its memory is the host's, so what it evicts goes straight to the spill.
        let tiers = Tiers::new(Some(0), options.spill.clone());
        let budget = options.host_budget.map_or(u64::MAX, |it| it.0);
        Self::new(Cpu::info(), Runner::new(Box::new(Cpu::new(options)), budget, tiers), None)
    }

    /// Opens the GPU at a place in the [`list`](Self::list), whatever the options choose. A program
    /// that opens no other leaves the CPU's code out.
    pub async fn open_gpu(index: usize, options: &DeviceOptions) -> Result<Self> {
        gpu::open(index, options).await
    }

    fn new(info: DeviceInfo, runner: Runner, connection: Option<gpu::Connection>) -> Self {
        let engine = Engine::new(runner);
        Self(Arc::new(Shared {
            info,
            status: engine.status.clone(),
            pool: engine.runner.pool.clone(),
            tiers: engine.runner.tiers.clone(),
            #[cfg(not(target_arch = "wasm32"))]
            arena: engine.runner.arena.clone(),
            controls: engine.runner.controls.clone(),
            connection,
            random: Mutex::default(),
            precision: Mutex::default(),
            receiver: OnceLock::new(),
            ledger: Mutex::default(),
            queue: Queue::new(engine.runner.controls.clone()),
            engine: Arc::new(engine.into()),
        }))
    }

    /// What device this is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Holds the autotuner back until the next read, for a result that someone is waiting for.
    pub async fn hasten(&self) {
        self.in_turn(|engine| engine.runner.executor.hasten()).await;
    }

    /// Waits until all the work sent so far has finished. Like a read, it reports a bad index that a
    /// [compiled](crate::compile) call has met.
    pub async fn synchronize(&self) -> Result<()> {
        self.perform(Work::Synchronize).await?;
        self.settle().await
    }

    /// Measures its peak in f32 FLOP/s, with a kernel that does nothing but multiply and add. That
    /// takes about half a second.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn measure_peak_flops(&self) -> Result<f64> {
        self.synchronize().await?;
        self.submit(|engine| Box::pin(engine.measure_peak_flops())).await
    }

    /// Measures the bytes a second at which a GPU's pager brings in what streams on every step. It is `None` for the CPU.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn measure_upload_rate(&self) -> Result<Option<f64>> {
        self.submit(|engine| Box::pin(engine.runner.measure_uploads())).await
    }

    /// Starts to time every kernel and transfer. Each is waited for, which slows the work.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn start_profile(&self) {
        self.in_turn(|engine| engine.runner.start_profile()).await;
    }

    /// Stops timing, and returns a trace as JSON, which <https://ui.perfetto.dev> opens. It is
    /// `None` if no profile was started.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn finish_profile(&self) -> Option<String> {
        self.in_turn(|engine| engine.runner.profile.take().map(|it| it.into_json())).await
    }

    /// Makes something go wrong, to test what comes of it.
    #[cfg(feature = "faults")]
    pub async fn inject(&self, fault: crate::Fault) {
        self.in_turn(move |engine| engine.runner.inject(fault)).await;
    }

    /// Has every dispatch take its kernel candidate at this place, counted around its list. Returns
    /// the length of the longest list that was met since the last call.
    #[cfg(feature = "faults")]
    pub async fn use_candidate(&self, place: usize) -> usize {
        self.force_candidate(place).await.iter().map(|it| it.among).max().unwrap_or(1)
    }

    #[cfg(feature = "check")]
    pub(crate) async fn force_candidate(&self, place: usize) -> Vec<crate::executor::Taken> {
        self.in_turn(move |engine| engine.runner.executor.force_candidate(place)).await
    }

    /// Closes it now, although tensors still refer to it. Reads that wait for the GPU fail, and so
    /// does all later work. An app's own wgpu device is left open.
    pub fn destroy(&self) {
        self.0.status.is_destroyed.store(true, Ordering::Relaxed);
        self.0.connection.iter().for_each(gpu::Connection::close);
        self.release_memory(None);
    }

    /// Queues work, which has the engine to itself once all work before it is done.
    fn submit<T: Shareable + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> BoxFuture<'_, T> + Shareable + 'static,
    ) -> Ticket<'_, T> {
        let engine = self.0.engine.clone();
        self.0.queue.push(Box::pin(async move { work(&mut *engine.lock().await).await }))
    }

    /// The same, for work that waits for nothing.
    fn in_turn<T: Shareable + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> T + Shareable + 'static,
    ) -> Ticket<'_, T> {
        self.submit(|engine| Box::pin(std::future::ready(work(engine))))
    }

    fn perform(&self, work: Work<'static>) -> Ticket<'_, Result<()>> {
        self.submit(move |engine| Box::pin(async move { engine.perform(work).await.map(drop) }))
    }

    /// Whether no work is queued or running.
    pub(crate) fn is_idle(&self) -> bool {
        self.0.queue.is_empty()
    }

    /// Waits for the work that is queued now, though not for the GPU.
    pub(crate) async fn catch_up(&self) {
        self.in_turn(|_| ()).await;
    }

    pub(crate) fn target(&self) -> Target {
        *lock(&self.0.status.target)
    }

    #[cfg(feature = "faults")]
    pub(crate) fn posing_as(self, target: Target) -> Self {
        *lock(&self.0.status.target) = target;
        self
    }

    pub(crate) fn count_op(&self) {
        self.0.status.ops_built.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn defer(&self, node: impl Deferred + 'static) {
        lock(&self.0.status.deferred).push(Box::new(node));
    }

    pub(crate) async fn eval(&self, roots: &[&Arc<Node>]) -> Result<()> {
        if let Some(receive) = self.0.receiver.get() {
            receive(self, roots).await?;
        }
        let roots: Vec<_> = roots.iter().map(|&it| it.clone()).collect();
        self.submit(|engine| {
            Box::pin(async move { engine.eval_with_deferred(&Vec::from_iter(&roots)).await })
        })
        .await
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.info.id.fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.0.info)
    }
}
