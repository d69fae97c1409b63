//! Runs a planned program, on the CPU or on a GPU.

pub(crate) mod cpu;
pub(crate) mod gpu;
mod residency;
mod transfer;

use std::sync::Arc;

use crate::{
    BoxFuture, Result, Shareable, Stats,
    graph::Trace,
    plan::Plan,
    program::Program,
    storage::{Lease, Pool},
};

/// A program, with what an executor worked out for it on earlier runs.
pub(crate) struct Compiled {
    pub program: Program,
    /// With the room that it was made for.
    plan: Option<(Plan, u64)>,
    /// One for each dispatch, on a GPU.
    launches: Vec<gpu::Launch>,
}

impl Compiled {
    pub fn new(program: Program) -> Self {
        Self { program, plan: None, launches: Vec::new() }
    }

    fn planned(&self) -> (&Program, &Plan) {
        (&self.program, &self.plan.as_ref().expect("a run plans first").0)
    }
}

/// The memory behind each buffer of a program.
pub(crate) type Buffers = Vec<Option<Arc<Lease>>>;

/// A trait and not an enum, so that a program which opens only one kind of device links only that.
pub(crate) trait Executor: Shareable {
    /// Returns once the work is done, or queued on the GPU.
    fn run<'a>(
        &'a mut self,
        compiled: &'a mut Compiled,
        trace: &'a Trace,
    ) -> BoxFuture<'a, Result<Buffers>>;

    /// Reads the start of a buffer into an empty list.
    fn download<'a>(
        &'a mut self,
        from: &'a Lease,
        len: usize,
        into: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<()>>;

    fn synchronize(&mut self) -> BoxFuture<'_, Result<()>>;

    fn pool(&self) -> &Pool;

    /// Its `allocated` leaves out the pool.
    fn stats(&self) -> Stats;
}
