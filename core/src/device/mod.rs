//! Devices: opening one, and running graphs on it.

mod compile;
mod crossing;
mod engine;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod job;
mod memory;
mod options;
mod pace;
mod placement;
mod precision;
mod random;
mod recovery;
#[cfg(feature = "compile")]
pub(crate) mod replay;
mod report;

use std::{
    fmt,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use engine::Engine;
pub use options::{DeviceChoice, DeviceOptions, KernelStyle};
pub use placement::log_placement;
pub(crate) use placement::note_placement;
pub use precision::MatmulPrecision;
pub use random::RngState;
use recovery::Work;
pub use report::{AllocatorPeaks, DeviceInfo, DeviceKind, Stats};

use crate::{
    ErrorKind, Result, Shareable,
    executor::{Controls, Runner, cpu::Cpu},
    graph::Node,
    program::Target,
    storage::{Pool, Shard, Tiers},
    sync::lock,
};

/// A CPU or a GPU. Cloning it gives another handle to the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    info: DeviceInfo,
    /// Copies of the engine's, which can be read while it runs.
    target: Mutex<Target>,
    stats: Mutex<Stats>,
    pool: Pool,
    tiers: Tiers,
    controls: Arc<Controls>,
    connection: Option<gpu::Connection>,
    is_destroyed: AtomicBool,
    random: Mutex<RngState>,
    precision: Mutex<MatmulPrecision>,
    deferred: Mutex<Vec<Box<dyn Deferred>>>,
    receiver: OnceLock<crossing::Receiver>,
    /// Overlapping evals queue here.
    engine: futures::lock::Mutex<Engine>,
}

/// Work that the next eval takes along.
pub(crate) trait Deferred: Shareable {
    /// `None` if nothing wants it any more.
    fn node(&self) -> Option<Arc<Node>>;

    /// Whether it has a value to go back to, should it meet a bad index.
    fn can_roll_back(&self) -> bool {
        false
    }

    fn roll_back(&self) {}
}

impl<F: Fn() -> Option<Arc<Node>> + Shareable> Deferred for F {
    fn node(&self) -> Option<Arc<Node>> {
        self()
    }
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
                job::Job::from_env().check_has_no_gpus()?;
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
            target: engine.target().into(),
            stats: engine.stats().into(),
            pool: engine.runner.pool.clone(),
            tiers: engine.runner.tiers.clone(),
            controls: engine.runner.controls.clone(),
            connection,
            is_destroyed: false.into(),
            random: Mutex::default(),
            precision: Mutex::default(),
            deferred: Mutex::default(),
            receiver: OnceLock::new(),
            engine: engine.into(),
        }))
    }

    /// What device this is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Holds the autotuner back until the next read, for a result that someone is waiting for.
    pub async fn hasten(&self) {
        self.0.engine.lock().await.runner.executor.hasten();
    }

    /// Waits until all the work sent so far has finished.
    pub async fn synchronize(&self) -> Result<()> {
        self.perform(Work::Synchronize).await.map(drop)
    }

    /// Measures its peak in f32 FLOP/s, with a kernel that does nothing but multiply and add. That
    /// takes about half a second.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn measure_peak_flops(&self) -> Result<f64> {
        self.synchronize().await?;
        let runner = &mut self.engine().await?.runner;
        let (mut count, mut best) = (1 << 26, 0f64);
        for _ in 0..12 {
            runner.begin()?;
            let started = std::time::Instant::now();
            let rate = runner.executor.multiply_adds(count).await? as f64
                / started.elapsed().as_secs_f64();
            // Each run is sized for 40 ms, far from any watchdog.
            (count, best) = (((0.04 * rate) as u64).max(1 << 24), best.max(2.0 * rate));
        }
        Ok(best)
    }

    /// Starts to time every kernel and transfer. Each is waited for, which slows the work.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn start_profile(&self) {
        self.0.engine.lock().await.runner.start_profile();
    }

    /// Stops timing, and returns a trace as JSON, which <https://ui.perfetto.dev> opens. It is
    /// `None` if no profile was started.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn finish_profile(&self) -> Option<String> {
        self.0.engine.lock().await.runner.profile.take().map(|it| it.into_json())
    }

    /// Makes something go wrong, to test what comes of it.
    #[cfg(feature = "faults")]
    pub async fn inject(&self, fault: crate::Fault) {
        self.0.engine.lock().await.runner.inject(fault);
    }

    /// Has every dispatch take its kernel candidate at this place, counted around its list. Returns
    /// the length of the longest list that was met since the last call.
    #[cfg(feature = "faults")]
    pub async fn use_candidate(&self, place: usize) -> usize {
        self.force_candidate(place).await.iter().map(|it| it.among).max().unwrap_or(1)
    }

    #[cfg(feature = "check")]
    pub(crate) async fn force_candidate(&self, place: usize) -> Vec<crate::executor::Taken> {
        self.0.engine.lock().await.runner.executor.force_candidate(place)
    }

    /// Closes it now, although tensors still refer to it. Reads that wait for the GPU fail, and so
    /// does all later work. An app's own wgpu device is left open.
    pub fn destroy(&self) {
        self.0.is_destroyed.store(true, Ordering::Relaxed);
        self.0.connection.iter().for_each(gpu::Connection::close);
        self.release_memory(None);
    }

    async fn engine(&self) -> Result<futures::lock::MutexGuard<'_, Engine>> {
        let engine = self.0.engine.lock().await;
        match self.0.is_destroyed.load(Ordering::Relaxed) {
            true => Err(ErrorKind::Device("it was destroyed".into()).into()),
            false => Ok(engine),
        }
    }

    async fn perform(&self, work: Work<'_>) -> Result<Vec<u8>> {
        self.perform_on(&mut *self.engine().await?, work).await
    }

    async fn perform_on(&self, engine: &mut Engine, work: Work<'_>) -> Result<Vec<u8>> {
        let budget = engine.runner.budget;
        let result = self.0.controls.in_turns(engine.perform(work)).await;
        *lock(&self.0.stats) = engine.stats();
        if engine.runner.budget != budget {
            *lock(&self.0.target) = engine.target();
        }
        result
    }

    pub(crate) fn target(&self) -> Target {
        *lock(&self.0.target)
    }

    #[cfg(feature = "faults")]
    pub(crate) fn posing_as(self, target: Target) -> Self {
        *lock(&self.0.target) = target;
        self
    }

    pub(crate) fn defer(&self, node: impl Deferred + 'static) {
        lock(&self.0.deferred).push(Box::new(node));
    }

    pub(crate) async fn eval(&self, roots: &[&Arc<Node>]) -> Result<()> {
        crate::scope::refuse_reading()?;
        if let Some(receive) = self.0.receiver.get() {
            receive(self, roots).await?;
        }
        let mut engine = self.engine().await?;
        let deferred = std::mem::take(&mut *lock(&self.0.deferred));
        let nodes: Vec<Arc<Node>> = deferred.iter().filter_map(|work| work.node()).collect();
        let all: Vec<_> = roots.iter().copied().chain(&nodes).collect();
        let Err(error) = self.perform_on(&mut engine, Work::Eval(&all)).await else {
            return Ok(());
        };
        if nodes.is_empty() || matches!(error.kind(), ErrorKind::Cancelled) {
            return Err(error);
        }
        for work in deferred.iter().filter(|work| work.can_roll_back()) {
            let Some(node) = work.node() else { continue };
            let outcome = self.perform_on(&mut engine, Work::Eval(&[&node])).await;
            if outcome.is_err_and(|it| it.is_due_to_data()) {
                work.roll_back();
            }
        }
        // A fault in work that was only taken along is for whoever reads that work.
        match self.perform_on(&mut engine, Work::Eval(roots)).await {
            Err(later) if matches!(later.kind(), ErrorKind::Lost(_)) => Err(error),
            outcome => outcome.map(drop),
        }
    }

    pub(crate) async fn download(&self, shards: &[Arc<Shard>]) -> Result<Vec<u8>> {
        self.perform(Work::Read(shards)).await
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
