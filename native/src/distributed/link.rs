//! The collectives of MPI, on bytes.

use std::{
    ffi::c_int,
    sync::{Mutex, OnceLock},
};

use coracle::{DType, Error, Result};

use super::{
    ReduceOp,
    collectives::MAX_MESSAGE_BYTES,
    launcher::Launch,
    mpi::{Handle, Mpi},
    world::Place,
};
use crate::sync::lock;

/// It starts once in a process, and stays loaded.
static MPI: OnceLock<Mpi> = OnceLock::new();

pub(super) struct Link {
    mpi: &'static Mpi,
    /// Whether it may still be called. One thread at a time may do so.
    is_open: Mutex<bool>,
    /// Otherwise a library such as mpi4py has started it, and ends it.
    is_ours: bool,
    size: usize,
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// mpirun ends a job when a rank exits early, but srun may leave the others waiting.
extern "C" fn abort_if_unfinished() {
    if let Some(mpi) = MPI.get().filter(|it| !it.is_finished()) {
        // SAFETY: MPI has started, and has not finished.
        unsafe { (mpi.call.abort)(mpi.world(), 1) };
    }
}

fn count(len: usize) -> c_int {
    len.try_into().expect("callers keep a message below 2 GiB")
}

/// Lends `work` the two lists at addresses that suit any element.
fn aligned(from: &[u8], to: &mut [u8], work: impl FnOnce(*const u8, *mut u8)) {
    if (from.as_ptr().addr() | to.as_ptr().addr()).is_multiple_of(align_of::<u64>()) {
        return work(from.as_ptr(), to.as_mut_ptr());
    }
    // Few allocators leave a list of bytes unaligned.
    let [source, mut target]: [Vec<u64>; 2] = [from, to].map(bytemuck::pod_collect_to_vec);
    work(source.as_ptr().cast(), target.as_mut_ptr().cast());
    to.copy_from_slice(&bytemuck::cast_slice(&target)[..to.len()]);
}

impl Link {
    pub fn open(launch: &Launch) -> Result<Option<(Self, Place)>> {
        let refusal = |message: String| Error::invalid("distributed", message);
        let loaded = Mpi::load().map_err(|cause| {
            refusal(format!(
                "mpirun or srun started this process ({}), but no MPI library loads ({cause}); put \
                 its folder on LD_LIBRARY_PATH, or its path in CORACLE_MPI",
                launch.sign
            ))
        })?;
        if loaded.is_finished() || MPI.set(loaded).is_err() {
            return Err(refusal("MPI was started before, and starts once in a process".into()));
        }
        let mpi = MPI.wait();
        let (is_ours, has_threads) = (!mpi.is_started(), mpi.start());
        let (rank, size) = mpi.place_in(mpi.world());
        let link = Self { mpi, is_open: true.into(), is_ours, size };
        if size < launch.tasks {
            link.close();
            return Err(refusal(format!(
                "several tasks were started ({}), but MPI joins only {size}, so each would train a \
                 copy of its own; use `srun --mpi=pmix`, or name the library of your mpirun in CORACLE_MPI",
                launch.sign
            )));
        }
        atexit(abort_if_unfinished);
        if !has_threads {
            return Err(refusal("this MPI library runs without support for threads".into()));
        }
        let machine = mpi.machine();
        link.share_cores(machine);
        let (local_rank, local_size) = mpi.place_in(machine);
        Ok(Some((link, Place { rank, size, local_rank, local_size })))
    }

    /// Ranks that may run on the same cores share them out, where each would start a thread for every one.
    fn share_cores(&self, machine: Handle) {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores =
            status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
        let own = crc32c::crc32c(cores.as_bytes()).to_le_bytes();
        let sharers = self.gather_in(machine, &own).chunks(4).filter(|&it| it == own).count();
        if std::env::var_os("RAYON_NUM_THREADS").is_none() {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            // It fails only if the program has set the pool up already.
            let _ = rayon::ThreadPoolBuilder::new()
                .num_threads((cores / sharers).max(1))
                .build_global();
        }
    }

    pub fn close(&self) {
        if std::mem::take(&mut *lock(&self.is_open)) && self.is_ours {
            // SAFETY: it is ended once, and `call` makes no call after that.
            unsafe { (self.mpi.call.finalize)() };
        }
    }

    fn call<T>(&self, work: impl FnOnce(&Mpi) -> T) -> T {
        let is_open = lock(&self.is_open);
        assert!(*is_open, "this rank has left its job");
        work(self.mpi)
    }

    pub fn barrier(&self) {
        // SAFETY: the handle is the library's own.
        self.call(|mpi| unsafe { (mpi.call.barrier)(mpi.world()) });
    }

    pub fn broadcast(&self, bytes: &mut [u8], root: usize) {
        for piece in bytes.chunks_mut(MAX_MESSAGE_BYTES) {
            let (start, len) = (piece.as_mut_ptr(), count(piece.len()));
            // SAFETY: the piece has so many bytes.
            self.call(|mpi| unsafe {
                (mpi.call.broadcast)(start, len, mpi.byte(), count(root), mpi.world())
            });
        }
    }

    /// Every rank gives as many bytes.
    pub fn all_gather(&self, bytes: &[u8]) -> Vec<u8> {
        self.gather_in(self.mpi.world(), bytes)
    }

    fn gather_in(&self, group: Handle, bytes: &[u8]) -> Vec<u8> {
        self.call(|mpi| {
            let (mut all, len) = (vec![0; bytes.len() * mpi.place_in(group).1], count(bytes.len()));
            let (from, to) = (bytes.as_ptr(), all.as_mut_ptr());
            // SAFETY: `all` has room for so many bytes from each rank.
            unsafe { (mpi.call.all_gather)(from, len, mpi.byte(), to, len, mpi.byte(), group) };
            all
        })
    }

    /// Each rank gets its part of every rank's bytes.
    pub fn all_to_all(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut parts, len) = (vec![0; bytes.len()], count(bytes.len() / self.size));
        let (from, to) = (bytes.as_ptr(), parts.as_mut_ptr());
        // SAFETY: both have so many bytes for each rank.
        self.call(|mpi| unsafe {
            (mpi.call.all_to_all)(from, len, mpi.byte(), to, len, mpi.byte(), mpi.world())
        });
        parts
    }

    /// Combines elements of 32 or 64 bits, and of c64 each part. If it `scatters`, each rank gets only its part of them.
    pub fn reduce(&self, bytes: &[u8], dtype: DType, op: ReduceOp, scatters: bool) -> Vec<u8> {
        let ((datatype, size), op) = (self.mpi.datatype(dtype), self.mpi.op(op));
        let mut result = vec![0; if scatters { bytes.len() / self.size } else { bytes.len() }];
        let (reduce, most) = match scatters {
            true => (self.mpi.call.reduce_scatter, usize::MAX),
            false => (self.mpi.call.all_reduce, MAX_MESSAGE_BYTES),
        };
        for (own, result) in bytes.chunks(most).zip(result.chunks_mut(most)) {
            let len = count(result.len() / size);
            aligned(own, result, |from, to| {
                // SAFETY: `to` has room for so many elements, and `from` has them for each rank that gets a part.
                self.call(|mpi| unsafe {
                    reduce(from, to, len, datatype, op, mpi.world());
                })
            });
        }
        result
    }

    pub fn sum(&self, numbers: &[f64]) -> Vec<f64> {
        let sums = self.reduce(bytemuck::cast_slice(numbers), DType::F64, ReduceOp::Sum, false);
        bytemuck::pod_collect_to_vec(&sums)
    }
}
