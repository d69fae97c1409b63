//! Every call to MPI. Its errors are fatal to the job, as they are by default.

use std::{ffi::c_int, mem::ManuallyDrop, sync::Mutex};

use bytemuck::Pod;
use coracle::{DType, Error, Result};
use mpi::{
    Threading,
    collective::SystemOperation,
    environment::{self, Universe},
    topology::SimpleCommunicator,
    traits::{Communicator, CommunicatorCollectives, Equivalence, Root},
};

use super::{ReduceOp, collectives::MAX_MESSAGE_BYTES, launcher::Launch, world::Place};
use crate::sync::lock;

pub(super) struct Link {
    /// Dropping it would wait for the other ranks, which after an error never come.
    universe: ManuallyDrop<Universe>,
    /// One thread at a time may call MPI.
    turn: Mutex<()>,
    size: usize,
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// mpirun ends a job when a rank exits early, but srun may leave the others waiting.
extern "C" fn abort_if_unfinished() {
    if !environment::is_finalized() {
        SimpleCommunicator::world().abort(1);
    }
}

/// Ranks that may run on the same cores share them out, where each would start a thread for every one.
fn share_cores(machine: &SimpleCommunicator) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cores = status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
    let (own, mut all) = (crc32c::crc32c(cores.as_bytes()), vec![0u32; machine.size() as usize]);
    machine.all_gather_into(&own, &mut all[..]);
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / all.iter().filter(|&&it| it == own).count()).max(1);
        // It fails only if the program has set the pool up already.
        let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    }
}

impl Link {
    pub fn open(launch: &Launch) -> Result<Option<(Self, Place)>> {
        let refusal = |message: String| Error::invalid("distributed", message);
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| {
                refusal("MPI was started before, and starts once in a process".into())
            })?;
        let world = universe.world();
        let (rank, size) = (world.rank() as usize, world.size() as usize);
        if size < launch.tasks {
            return Err(refusal(format!(
                "several tasks were started ({}), but MPI joins only {size}, so each would train a \
                 copy of its own; use the mpirun of the MPI that this was built with, or `srun --mpi=pmix`",
                launch.sign
            )));
        }
        let link = Self { universe: ManuallyDrop::new(universe), turn: Mutex::default(), size };
        atexit(abort_if_unfinished);
        if threading < Threading::Serialized {
            return Err(refusal("this MPI library was built without support for threads".into()));
        }
        let machine = world.split_shared(world.rank());
        share_cores(&machine);
        let (local_rank, local_size) = (machine.rank() as usize, machine.size() as usize);
        Ok(Some((link, Place { rank, size, local_rank, local_size })))
    }

    pub fn close(self) {
        drop(ManuallyDrop::into_inner(self.universe));
    }

    fn call<T>(&self, work: impl FnOnce(&SimpleCommunicator) -> T) -> T {
        let _turn = lock(&self.turn);
        work(&SimpleCommunicator::world())
    }

    pub fn barrier(&self) {
        self.call(|world| world.barrier());
    }

    pub fn broadcast(&self, bytes: &mut [u8], root: usize) {
        for piece in bytes.chunks_mut(MAX_MESSAGE_BYTES) {
            self.call(|world| world.process_at_rank(root as c_int).broadcast_into(piece));
        }
    }

    /// Every rank gives as many bytes.
    pub fn all_gather(&self, bytes: &[u8]) -> Vec<u8> {
        let mut all = vec![0; bytes.len() * self.size];
        self.call(|world| world.all_gather_into(bytes, &mut all[..]));
        all
    }

    /// Each rank gets its part of every rank's bytes.
    pub fn all_to_all(&self, bytes: &[u8]) -> Vec<u8> {
        let mut parts = vec![0; bytes.len()];
        self.call(|world| world.all_to_all_into(bytes, &mut parts[..]));
        parts
    }

    /// Combines elements of 32 or 64 bits, and of c64 each part. If it `scatters`, each rank gets only its part of them.
    pub fn reduce(&self, bytes: &[u8], dtype: DType, op: ReduceOp, scatters: bool) -> Vec<u8> {
        let op = match op {
            ReduceOp::Sum | ReduceOp::Mean => SystemOperation::sum(),
            ReduceOp::Min => SystemOperation::min(),
            ReduceOp::Max => SystemOperation::max(),
        };
        let mut result = vec![0; if scatters { bytes.len() / self.size } else { bytes.len() }];
        let reduce = match dtype {
            DType::I32 => Self::reduce_as::<i32>,
            DType::I64 => Self::reduce_as::<i64>,
            DType::F64 => Self::reduce_as::<f64>,
            DType::U32 => Self::reduce_as::<u32>,
            _ => Self::reduce_as::<f32>,
        };
        reduce(self, bytes, &mut result, op);
        result
    }

    fn reduce_as<T: Pod + Equivalence>(
        &self,
        bytes: &[u8],
        result: &mut [u8],
        op: SystemOperation,
    ) {
        let reduce = |own: &[T], result: &mut [T]| {
            if result.len() < own.len() {
                return self.call(|world| world.reduce_scatter_block_into(own, result, op));
            }
            let most = MAX_MESSAGE_BYTES / size_of::<T>();
            for (own, result) in own.chunks(most).zip(result.chunks_mut(most)) {
                self.call(|world| world.all_reduce_into(own, result, op));
            }
        };
        if let (Ok(own), Ok(result)) =
            (bytemuck::try_cast_slice(bytes), bytemuck::try_cast_slice_mut(result))
        {
            return reduce(own, result);
        }
        // Few allocators leave a list of bytes unaligned.
        let mut aligned = bytemuck::pod_collect_to_vec(result);
        reduce(&bytemuck::pod_collect_to_vec(bytes), &mut aligned);
        result.copy_from_slice(bytemuck::cast_slice(&aligned));
    }

    pub fn sum(&self, numbers: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; numbers.len()];
        self.call(|world| world.all_reduce_into(numbers, &mut sums[..], SystemOperation::sum()));
        sums
    }
}
