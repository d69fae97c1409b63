//! Faults that tests inject.

use super::Runner;
use crate::{ByteSize, Error, ErrorKind, storage::Pool};

/// Something that is to go wrong on a device. See [`Device::inject`](crate::Device::inject).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// After so many more buffers, one cannot be allocated.
    AllocationAfter(u64),
    /// From now on there is only so much memory for tensors, whatever the budget says.
    Memory(ByteSize),
    /// A GPU is lost after so many more submits.
    LossAfter(u64),
    /// Every kernel that the autotuner tries leaves out part of its work.
    WrongCandidates,
}

#[derive(Default)]
pub(super) struct Faults {
    failing_buffer: Option<u64>,
    memory: Option<ByteSize>,
}

impl Faults {
    pub fn refusal(&mut self, pool: &Pool, sizes: &[u64]) -> Option<Error> {
        let bytes = ByteSize(sizes.iter().sum());
        let is_due = self.failing_buffer.take_if(|it| *it < pool.created() + sizes.len() as u64);
        (is_due.is_some() || self.memory.is_some_and(|it| pool.allocated() + bytes.0 > it.0))
            .then(|| ErrorKind::OutOfMemory(format!("there is no room for {bytes} more")).into())
    }
}

impl Runner {
    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::AllocationAfter(count) => {
                self.faults.failing_buffer = Some(self.pool.created() + count);
            }
            Fault::Memory(bytes) => self.faults.memory = Some(bytes),
            Fault::LossAfter(submits) => self.executor.lose_after(submits),
            Fault::WrongCandidates => self.executor.spoil_candidates(),
        }
    }
}
