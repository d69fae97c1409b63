//! The CPU executor. It runs the same programs as a GPU, with SIMD and threads.

mod access;
mod blocks;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod bytes;
mod hooks;
mod kernels;
pub(super) mod parallel;
#[cfg_attr(target_arch = "wasm32", path = "products_wasm.rs")]
mod products;
mod region;
mod simd;

use std::{collections::VecDeque, future::ready};

use self::{hooks::Machine, region::Region};
use super::{Binding, Compiled, Executor, Pace, done};
use crate::{
    BoxFuture, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, Result, Stats,
    ir::{Target, plan::Step},
    storage::{Home, HostMemory, Lease, Memory, reserved},
};

pub(crate) struct Cpu {
    fusion: bool,
    tile_limit: u64,
    downloads: VecDeque<Vec<u8>>,
}

impl Cpu {
    pub fn new(options: &DeviceOptions) -> Self {
        Self { fusion: options.fusion, tile_limit: options.tile_limit, downloads: VecDeque::new() }
    }

    pub fn info() -> DeviceInfo {
        let threads = parallel::threads();
        let plural = if threads == 1 { "" } else { "s" };
        DeviceInfo {
            id: DeviceChoice::Cpu,
            name: format!("{} CPU, {threads} thread{plural}", std::env::consts::ARCH),
            backend: "cpu",
            kind: DeviceKind::Cpu,
            driver: String::new(),
        }
    }
}

/// Does one dispatch for a GPU's pager.
#[cfg(not(target_arch = "wasm32"))]
pub(super) fn run_alone(
    dispatch: &crate::ir::program::Dispatch,
    bindings: &[Binding],
    arguments: &[u32],
) -> Result<()> {
    parallel::on_pool(|| kernels::run(dispatch, &Machine { bindings, arguments }))
}

impl Executor for Cpu {
    fn target(&self) -> Target {
        Target {
            fusion: self.fusion,
            has_f64: true,
            max_bindings: 32,
            #[cfg(not(target_arch = "wasm32"))]
            max_joined_bindings: 32,
            max_buffer_bytes: u64::MAX,
            max_tile_bytes: self.tile_limit,
            max_whole_bytes: u64::MAX,
            // What it moves goes through a file.
            work_per_byte: 128,
            has_host: false,
            // Short enough to keep the rounding error of a sum small.
            max_serial_steps: 1 << 15,
            #[cfg(feature = "geometric")]
            max_thread_steps: usize::MAX,
            // Not the number of threads, so that results do not depend on it.
            parallelism: 16,
            has_strong_threads: true,
            has_fast_workgroups: false,
            has_matrix_units: false,
            multiplies_bytes: kernels::multiplies_bytes(),
            max_streams: usize::MAX,
        }
    }

    fn overhead(&self, _: u64) -> u64 {
        0
    }

    fn reads_at(&self, home: &Home, alignment: usize) -> bool {
        home.mapped().is_some_and(|bytes| bytes.as_ptr().addr().is_multiple_of(alignment))
    }

    fn clear(&mut self) -> Result<()> {
        self.downloads.clear();
        Ok(())
    }

    fn create(
        &mut self,
        sizes: Vec<u64>,
        _: Vec<u64>,
        _: bool,
    ) -> BoxFuture<'_, Result<Vec<Memory>>> {
        let created = sizes.into_iter().map(|bytes| HostMemory::zeroed(bytes).map(Memory::Host));
        Box::pin(ready(created.collect()))
    }

    fn upload<'a>(
        &'a mut self,
        data: &'a [u8],
        to: &'a Lease,
        at: u64,
    ) -> BoxFuture<'a, Result<()>> {
        // SAFETY: the buffer is this run's alone, and no dispatch is running.
        unsafe { Region::writable(to.on_host()).slice_mut(at as usize, data.len()) }
            .copy_from_slice(data);
        done()
    }

    fn download<'a>(&'a mut self, from: &'a Lease, bytes: u64) -> BoxFuture<'a, Result<()>> {
        Box::pin(ready(reserved(bytes).map(|mut data| {
            data.extend_from_slice(Region::writable(from.on_host()).slice(0, bytes as usize));
            self.downloads.push_back(data);
        })))
    }

    fn collect(&mut self, _: bool) -> BoxFuture<'_, Result<Option<Vec<u8>>>> {
        Box::pin(ready(Ok(self.downloads.pop_front())))
    }

    fn dispatch<'a>(
        &'a mut self,
        compiled: &'a Compiled,
        steps: &'a [Step],
        bindings: &'a [Binding],
        arguments: &'a [u32],
        _: Pace<'a>,
    ) -> BoxFuture<'a, Result<()>> {
        let (machine, all) = (Machine { bindings, arguments }, &compiled.program.dispatches);
        let mut dispatches = steps.iter().filter_map(Step::dispatch).map(|at| &all[at]);
        Box::pin(ready(parallel::on_pool(|| {
            dispatches.try_for_each(|it| kernels::run(it, &machine))
        })))
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn multiply_adds(&mut self, about: u64) -> BoxFuture<'_, Result<u64>> {
        Box::pin(ready(Ok(products::multiply_adds(about))))
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }
}
