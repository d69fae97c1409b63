//! The CPU executor. It runs the same programs as a GPU, with SIMD and threads.

mod access;
mod hooks;
mod kernels;
mod parallel;
mod region;
mod simd;

use std::sync::Arc;

use self::{hooks::Machine, region::Region};
use super::{Buffers, Compiled};
use crate::{
    DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, Result, Stats,
    graph::Trace,
    plan::{Place, plan},
    program::{Role, Target},
    storage::{HostMemory, Lease, Memory, Pool, Value, allocation_size},
};

#[derive(Default)]
pub(crate) struct Cpu {
    pool: Pool,
}

impl Cpu {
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
            shard_bytes: u64::MAX,
            // Short enough to keep the rounding error of a sum small.
            max_serial_steps: 1 << 15,
            // Not the number of threads, so that results do not depend on it.
            parallelism: 16,
            has_strong_threads: true,
        }
    }

    pub fn stats(&self) -> Stats {
        Stats { peak: self.pool.peak(), buffers_created: self.pool.created(), ..Stats::default() }
    }

    pub(super) async fn run(&mut self, compiled: &mut Compiled, trace: &Trace) -> Result<Buffers> {
        let program = &compiled.program;
        let (plan, _) = compiled.plan.get_or_insert_with(|| {
            (plan(program, u64::MAX).expect("everything fits unlimited room"), u64::MAX)
        });
        let slots =
            plan.slots.iter().map(|&bytes| self.lease(bytes)).collect::<Result<Vec<_>>>()?;

        let mut buffers = Buffers::with_capacity(program.buffers.len());
        for (buffer, place) in program.buffers.iter().zip(&plan.places) {
            buffers.push(match (buffer.role, *place) {
                (_, Place::Slot(slot)) => Some(slots[slot].clone()),
                (Role::Clean { input, .. }, _) => self.load(&trace.inputs[input]).await?,
                (Role::Dirty { input }, _) => Some(trace.inputs[input].lease()?),
                (Role::Temporary | Role::Output, _) => Some(self.lease(buffer.bytes)?),
            });
        }
        let regions = program.buffers.iter().zip(&buffers).map(|(buffer, lease)| {
            match (lease, buffer.role) {
                (Some(lease), _) => Region::writable(lease.on_host()),
                (None, Role::Clean { input, .. }) => {
                    Region::read_only(trace.inputs[input].host_bytes().unwrap_or_default())
                }
                (None, _) => unreachable!("only clean buffers are read in place"),
            }
        });
        let machine = Machine { regions: regions.collect(), arguments: &trace.arguments };

        trace.give_up(&program.overwritten);
        parallel::on_pool(|| {
            program.dispatches.iter().try_for_each(|it| kernels::run(it, &machine))
        })?;
        Ok(buffers)
    }

    fn lease(&self, bytes: u64) -> Result<Arc<Lease>> {
        if let Some(lease) = self.pool.reuse(bytes) {
            return Ok(lease);
        }
        self.pool.make_room(bytes, u64::MAX);
        Ok(self.pool.adopt(Memory::Host(HostMemory::zeroed(bytes)?), bytes))
    }

    /// A copy of a clean value, unless it can be read where it is.
    async fn load(&self, value: &Value) -> Result<Option<Arc<Lease>>> {
        if value
            .host_bytes()
            .is_some_and(|it| it.as_ptr().addr().is_multiple_of(value.dtype.size()))
        {
            return Ok(None);
        }
        let shard = &value.shards[0];
        if shard.resident().is_none() {
            let bytes = value.read_home(value.shard_bytes(0)).await?;
            let lease = self.lease(allocation_size(bytes.len() as u64))?;
            // SAFETY: the lease is new, so nothing else refers to its memory.
            unsafe { Region::writable(lease.on_host()).slice_mut(0, bytes.len()) }
                .copy_from_slice(&bytes);
            shard.set_resident(Some(lease));
        }
        Ok(shard.resident())
    }

    pub fn download(&self, lease: &Lease, len: usize) -> Vec<u8> {
        Region::writable(lease.on_host()).slice(0, len).to_vec()
    }
}
