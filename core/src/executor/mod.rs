//! Runs a planned program, on the CPU or on a GPU.

pub(crate) mod cpu;
pub(crate) mod gpu;

use std::sync::Arc;

use crate::{
    Result, Stats,
    graph::Trace,
    plan::Plan,
    program::Program,
    storage::{Lease, Value},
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
}

/// The memory behind each buffer of a program.
type Buffers = Vec<Option<Arc<Lease>>>;

pub(crate) enum Executor {
    Cpu(cpu::Cpu),
    Gpu(Box<gpu::Gpu>),
}

impl Executor {
    /// Returns once the work is done, or queued on the GPU.
    pub async fn run(&mut self, compiled: &mut Compiled, trace: &Trace) -> Result<Buffers> {
        match self {
            Self::Cpu(cpu) => cpu.run(compiled, trace).await,
            Self::Gpu(gpu) => gpu.run(compiled, trace).await,
        }
    }

    pub async fn download(&mut self, value: &Value) -> Result<Vec<u8>> {
        let (lease, len) = (value.lease()?, value.len * value.dtype.size());
        match self {
            Self::Cpu(cpu) => Ok(cpu.download(&lease, len)),
            Self::Gpu(gpu) => gpu.download(&lease, len).await,
        }
    }

    pub async fn synchronize(&mut self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Gpu(gpu) => gpu.synchronize().await,
        }
    }

    pub fn stats(&self) -> Stats {
        match self {
            Self::Cpu(cpu) => cpu.stats(),
            Self::Gpu(gpu) => gpu.stats(),
        }
    }
}
