//! The CPU executor. It runs the same programs as a GPU, with SIMD and threads.

mod access;
mod hooks;
mod kernels;
mod parallel;
#[cfg_attr(target_arch = "wasm32", path = "products_wasm.rs")]
mod products;
mod region;
mod simd;

use std::sync::Arc;

use self::{hooks::Machine, region::Region};
use super::{Buffers, Compiled, Executor, residency::Residency, transfer::Transfer};
use crate::{
    BoxFuture, ByteSize, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, ErrorKind, Result,
    Stats,
    graph::Trace,
    plan::{Needs, Step},
    program::{BufferId, Program, Role, Target},
    storage::{HostMemory, Lease, Memory, Pool, Sharding},
};

pub(crate) struct Cpu {
    residency: Residency,
    budget: Option<ByteSize>,
    uploaded: u64,
}

/// The bytes of a clean buffer, if they can be read where they are.
fn at_home<'a>(buffer: BufferId, program: &Program, trace: &'a Trace) -> Option<&'a [u8]> {
    let Role::Clean { input, shard } = program.buffers[buffer].role else { return None };
    let (value, range) = (&trace.inputs[input], trace.inputs[input].shard_bytes(shard));
    let bytes = &value.host_bytes()?[range.start as usize..range.end as usize];
    bytes.as_ptr().addr().is_multiple_of(value.dtype.size()).then_some(bytes)
}

impl Cpu {
    pub fn new(options: &DeviceOptions) -> Self {
        let budget = options.host_budget;
        Self { residency: Residency::new(budget.map_or(u64::MAX, |it| it.0)), budget, uploaded: 0 }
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

    pub fn target(options: &DeviceOptions) -> Target {
        Target {
            fusion: options.fusion,
            max_bindings: 32,
            max_buffer_bytes: u64::MAX,
            shard_bytes: options.host_budget.map_or(u64::MAX, |it| Sharding::limit_within(it.0)),
            // Short enough to keep the rounding error of a sum small.
            max_serial_steps: 1 << 15,
            // Not the number of threads, so that results do not depend on it.
            parallelism: 16,
            has_strong_threads: true,
        }
    }

    async fn execute(&mut self, compiled: &mut Compiled, trace: &Trace) -> Result<Buffers> {
        self.residency.update_plan(compiled).map_err(|Needs(least)| ErrorKind::Budget {
            budget: ByteSize(self.residency.limit),
            sufficient: ByteSize(least).with_room_to_page(),
        })?;
        let (program, plan) = compiled.planned();
        let at_home = |buffer| at_home(buffer, program, trace);
        let mut claim = self.residency.claim(program, plan, trace, &|it| at_home(it).is_some())?;
        claim.fill(program, plan, self.lease(&claim.sizes(program, plan))?);
        for &id in &claim.arrivals {
            self.load(&Transfer::whole(id, program, trace), claim.lease(id)).await?;
        }
        self.residency.admit(&claim, program, trace);

        let regions = claim.buffers.iter().enumerate().map(|(id, lease)| match lease {
            Some(lease) => Region::writable(lease.on_host()),
            None => Region::read_only(at_home(id).unwrap_or_default()),
        });
        let mut machine = Machine { regions: regions.collect(), arguments: &trace.arguments };
        trace.give_up(&program.overwritten);
        let is_dispatch = |step: &Step| matches!(step, Step::Dispatch(_));
        for steps in plan.steps.chunk_by(|a, b| is_dispatch(a) && is_dispatch(b)) {
            let (transfer, slot) = match steps[0] {
                Step::Upload { buffer, slot } => (Transfer::whole(buffer, program, trace), slot),
                Step::UploadRows { dispatch, slot } => {
                    (Transfer::rows(dispatch, program, trace), slot)
                }
                Step::Dispatch(first) => {
                    let mut dispatches = program.dispatches[first..][..steps.len()].iter();
                    parallel::on_pool(|| dispatches.try_for_each(|it| kernels::run(it, &machine)))?;
                    continue;
                }
            };
            if at_home(transfer.buffer).is_none() {
                self.load(&transfer, &claim.slots[slot]).await?;
                machine.regions[transfer.buffer] = Region::writable(claim.slots[slot].on_host());
            }
        }
        Ok(claim.buffers)
    }

    fn lease(&self, sizes: &[u64]) -> Result<Vec<Arc<Lease>>> {
        let pool = &self.residency.pool;
        let reused: Vec<_> = sizes.iter().map(|&bytes| pool.reuse(bytes)).collect();
        let create = |bytes| {
            pool.make_room(bytes, self.residency.limit);
            pool.take_freed();
            Ok(pool.adopt(Memory::Host(HostMemory::zeroed(bytes)?), bytes))
        };
        let leases = sizes.iter().zip(reused);
        leases.map(|(&bytes, lease)| lease.map_or_else(|| create(bytes), Ok)).collect()
    }

    async fn load(&mut self, transfer: &Transfer<'_>, to: &Lease) -> Result<()> {
        for piece in &transfer.pieces {
            let data = transfer.read(piece).await?;
            // SAFETY: the buffer is this run's alone, and no dispatch is running.
            unsafe { Region::writable(to.on_host()).slice_mut(piece.start as usize, data.len()) }
                .copy_from_slice(&data);
            self.uploaded += data.len() as u64;
        }
        Ok(())
    }
}

impl Executor for Cpu {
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
        into.extend_from_slice(Region::writable(from.on_host()).slice(0, len));
        Box::pin(async { Ok(()) })
    }

    fn synchronize(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn pool(&self) -> &Pool {
        &self.residency.pool
    }

    fn stats(&self) -> Stats {
        let pool = &self.residency.pool;
        Stats {
            budget: self.budget.map(|it| it.0),
            peak: pool.peak(),
            uploaded: self.uploaded,
            buffers_created: pool.created(),
            ..Stats::default()
        }
    }
}
