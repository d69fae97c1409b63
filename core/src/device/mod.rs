//! Devices: opening one, and running graphs on it.

mod engine;
mod options;
mod random;
mod report;

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use engine::Engine;
pub use options::{DeviceChoice, DeviceOptions, KernelStyle};
pub use random::RngState;
pub use report::{AllocatorPeaks, DeviceInfo, DeviceKind, Stats};

use crate::{
    ByteSize, ErrorKind, Result, Shareable,
    executor::{Executor, cpu::Cpu, gpu},
    graph::Node,
    program::Target,
    storage::{Pool, Value, reserved},
    sync::lock,
};

/// A CPU or a GPU. Cloning it gives another handle to the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    info: DeviceInfo,
    target: Target,
    /// A copy of the executor's counts, which can be read while it runs.
    stats: Mutex<Stats>,
    pool: Pool,
    interrupt: Box<dyn Interrupt>,
    is_destroyed: AtomicBool,
    random: Mutex<RngState>,
    deferred: Mutex<Vec<Box<dyn Deferred>>>,
    /// Overlapping evals queue here.
    engine: futures::lock::Mutex<Engine>,
}

/// Ends the executor's work, without waiting for its lock.
trait Interrupt: Fn() + Shareable {}
impl<F: Fn() + Shareable> Interrupt for F {}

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
    /// Every device: the GPUs, best first, and then the CPU.
    pub async fn list() -> Vec<DeviceInfo> {
        let gpus = gpu::adapters().await.into_iter().map(|(info, _)| info);
        gpus.chain([Cpu::info()]).collect()
    }

    /// Opens a discrete GPU, else an integrated one, else the CPU.
    pub async fn auto() -> Result<Self> {
        Self::open(DeviceOptions::new(DeviceChoice::Auto)).await
    }

    /// The CPU. Every call gives the same device.
    pub fn cpu() -> Self {
        let open = || Self::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu));
        #[cfg(not(target_arch = "wasm32"))]
        {
            static CPU: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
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
            DeviceChoice::Gpu(index) => Self::open_gpu(index, &options).await,
            DeviceChoice::Auto => {
                for (info, adapter) in gpu::adapters().await {
                    if info.kind < DeviceKind::SoftwareGpu {
                        match Self::on_gpu(info, &adapter, &options).await {
                            Ok(device) => return Ok(device),
                            Err(error) => tracing::warn!("skipping a GPU: {error}"),
                        }
                    }
                }
                Ok(Self::open_cpu(&options))
            }
        }
    }

    /// Opens a new CPU device, whatever the options choose. A program that opens no other leaves
    /// the GPU's code out, which makes a wasm file smaller.
    pub fn open_cpu(options: &DeviceOptions) -> Self {
        Self::new(Cpu::info(), Cpu::target(options), Box::new(Cpu::new(options)), Box::new(|| {}))
    }

    /// Opens the GPU at a place in the [`list`](Self::list), whatever the options choose. A program
    /// that opens no other leaves the CPU's code out.
    pub async fn open_gpu(index: usize, options: &DeviceOptions) -> Result<Self> {
        let (info, adapter) = gpu::adapter(index).await?;
        Self::on_gpu(info, &adapter, options).await
    }

    async fn on_gpu(
        info: DeviceInfo,
        adapter: &wgpu::Adapter,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let (gpu, target) = gpu::Gpu::open(adapter, &info, options).await?;
        let context = gpu.context.clone();
        Ok(Self::new(info, target, Box::new(gpu), Box::new(move || context.destroy())))
    }

    fn new(
        info: DeviceInfo,
        target: Target,
        executor: Box<dyn Executor>,
        interrupt: Box<dyn Interrupt>,
    ) -> Self {
        let (pool, engine) = (executor.pool().clone(), Engine::new(executor, target));
        Self(Arc::new(Shared {
            info,
            target,
            stats: engine.stats().into(),
            pool,
            interrupt,
            is_destroyed: false.into(),
            random: Mutex::default(),
            deferred: Mutex::default(),
            engine: engine.into(),
        }))
    }

    /// What device this is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Its counts, up to the last finished eval or read, and its memory as it is now.
    pub fn stats(&self) -> Stats {
        let (stats, pool) = (*lock(&self.0.stats), &self.0.pool);
        Stats { in_use: pool.leased(), allocated: stats.allocated + pool.allocated(), ..stats }
    }

    /// Waits until all the work sent so far has finished.
    pub async fn synchronize(&self) -> Result<()> {
        self.engine().await?.executor.synchronize().await
    }

    /// Gives back about so much of the memory that is kept for reuse, the last used first, or with
    /// `None` all of it.
    pub fn release_memory(&self, amount: impl Into<Option<ByteSize>>) {
        self.0.pool.release(amount.into().map_or(u64::MAX, |it| it.0));
    }

    /// Closes it now, although tensors still refer to it. Reads that wait for the GPU fail, and so
    /// does all later work.
    pub fn destroy(&self) {
        self.0.is_destroyed.store(true, Ordering::Relaxed);
        (self.0.interrupt)();
        self.release_memory(None);
    }

    async fn engine(&self) -> Result<futures::lock::MutexGuard<'_, Engine>> {
        let engine = self.0.engine.lock().await;
        match self.0.is_destroyed.load(Ordering::Relaxed) {
            true => Err(ErrorKind::Device("it was destroyed".into()).into()),
            false => Ok(engine),
        }
    }

    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    pub(crate) fn defer(&self, node: impl Deferred + 'static) {
        lock(&self.0.deferred).push(Box::new(node));
    }

    pub(crate) async fn eval(&self, roots: &[&Arc<Node>]) -> Result<()> {
        let mut engine = self.engine().await?;
        let deferred = std::mem::take(&mut *lock(&self.0.deferred));
        let nodes: Vec<Arc<Node>> = deferred.iter().filter_map(|work| work.node()).collect();
        let mut result =
            engine.eval(&roots.iter().copied().chain(&nodes).collect::<Vec<_>>()).await;
        if result.is_err() && !nodes.is_empty() {
            for work in deferred.iter().filter(|work| work.can_roll_back()) {
                let Some(node) = work.node() else { continue };
                let outcome = engine.eval(&[&node]).await;
                if outcome.is_err_and(|it| matches!(it.kind(), ErrorKind::Index { .. })) {
                    work.roll_back();
                }
            }
            // A fault in work that was only taken along is for whoever reads that work.
            result = engine.eval(roots).await;
        }
        *lock(&self.0.stats) = engine.stats();
        result
    }

    /// The bytes of a value that was computed here.
    pub(crate) async fn download(&self, value: &Value) -> Result<Vec<u8>> {
        let mut engine = self.engine().await?;
        let (lease, bytes) = (value.lease()?, value.dtype.bytes(value.len));
        let mut data = reserved(bytes.next_multiple_of(4))?;
        let result = engine.executor.download(&lease, bytes as usize, &mut data).await;
        *lock(&self.0.stats) = engine.stats();
        result.map(|()| data)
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
