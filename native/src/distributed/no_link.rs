//! Stands in for `link.rs` in a build without the cargo feature `mpi`.

use coracle::{DType, Error, Result};

use super::{ReduceOp, launcher::Launch, world::Place};

pub(super) enum Link {}

impl Link {
    pub fn open(launch: &Launch) -> Result<Option<(Self, Place)>> {
        let message = format!(
            "this process is one of several that mpirun or srun started ({}), but it was built \
             without MPI, so each would train a copy of its own; build it with `--features mpi`, or \
             start one task",
            launch.sign
        );
        if launch.tasks > 1 { Err(Error::invalid("distributed", message)) } else { Ok(None) }
    }

    pub fn close(&self) {}

    pub fn barrier(&self) {}

    pub fn broadcast(&self, _: &mut [u8], _: usize) {}

    pub fn all_gather(&self, _: &[u8]) -> Vec<u8> {
        match *self {}
    }

    pub fn all_to_all(&self, _: &[u8]) -> Vec<u8> {
        match *self {}
    }

    pub fn reduce(&self, _: &[u8], _: DType, _: ReduceOp, _: bool) -> Vec<u8> {
        match *self {}
    }

    pub fn sum(&self, _: &[f64]) -> Vec<f64> {
        match *self {}
    }
}
