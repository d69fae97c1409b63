//! The job that mpirun or srun started.

use std::sync::{
    Mutex, OnceLock, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use coracle::{Error, Result};
use coracle_native::distributed::{ReduceOp, World};
use pyo3::prelude::*;

use crate::{arguments::word, errors::OrRaise, tensor::Wrapped};

static WORLD: OnceLock<World> = OnceLock::new();
/// The ranks have gone different ways, so the job is aborted when this process exits.
static HAS_DIVERGED: AtomicBool = AtomicBool::new(false);

pub(crate) fn joined() -> Option<&'static World> {
    WORLD.get()
}

fn join() -> Result<&'static World> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    match joined() {
        Some(world) => Ok(world),
        None => World::join().map(|world| WORLD.get_or_init(|| world)),
    }
}

/// Does `work` if all ranks have come to `what`. A script that ends early, or has fewer batches than
/// the others, would otherwise leave them waiting for ever.
pub(crate) fn together<T: Send>(
    py: Python<'_>,
    what: &str,
    work: impl FnOnce(&'static World) -> Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        if HAS_DIVERGED.load(Relaxed) {
            return Err(Error::invalid(
                "distributed",
                "the job cannot go on after an earlier error",
            ));
        }
        let world = join()?;
        let outcome = world.agree("what they do next", what).and_then(|()| work(world));
        HAS_DIVERGED.store(outcome.is_err() && world.size() > 1, Relaxed);
        outcome
    });
    outcome.or_raise()
}

/// The rank, the number of ranks, and the same two on this machine. The first call joins the job.
#[pyfunction]
pub(crate) fn place(py: Python<'_>) -> PyResult<(usize, usize, usize, usize)> {
    let world = py.detach(join).or_raise()?;
    Ok((world.rank(), world.size(), world.local_rank(), world.local_size()))
}

#[pyfunction]
pub(crate) fn barrier(py: Python<'_>) -> PyResult<()> {
    together(py, "a barrier", |_| Ok(()))
}

#[pyfunction]
pub(crate) fn all_reduce(tensor: Wrapped, op: &Bound<'_, PyAny>) -> PyResult<Wrapped> {
    use ReduceOp::{Max, Mean, Min, Sum};
    let how = word(op, &[("sum", Sum), ("mean", Mean), ("min", Min), ("max", Max)])?;
    together(op.py(), "an all_reduce", |world| world.all_reduce(&tensor.0, how)).map(Wrapped)
}

/// Ends a job that this process has joined, unless the others cannot.
#[pyfunction]
pub(crate) fn leave(py: Python<'_>) -> PyResult<()> {
    if joined().is_none() || HAS_DIVERGED.load(Relaxed) {
        return Ok(());
    }
    together(py, "the end of its script", |world| {
        world.leave();
        Ok(())
    })
}
