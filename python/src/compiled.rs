//! Compiled functions that Python traces, and the cells that they read and write.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coracle::{
    Error, Result, Tensor, compile,
    nn::{Buffer, Module, Parameter, Visitor},
};
use pyo3::prelude::*;

use crate::{device::Device, errors::OrRaise, tensor::Wrapped, wait::wait};

/// A weight: a parameter that can be trained, or else a buffer.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Cell(Kind);

#[derive(Clone)]
enum Kind {
    Parameter(Parameter),
    Buffer(Buffer),
}

impl Cell {
    pub fn parameter(&self) -> PyResult<&Parameter> {
        match &self.0 {
            Kind::Parameter(it) => Ok(it),
            Kind::Buffer(_) => Err(Error::invalid("train", "a buffer has no gradient")).or_raise(),
        }
    }
}

impl Module for Cell {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match &self.0 {
            Kind::Parameter(it) => visitor.child("", it),
            Kind::Buffer(it) => visitor.child("", it),
        }
    }
}

#[pymethods]
impl Cell {
    #[new]
    fn new(value: Wrapped, is_parameter: bool) -> PyResult<Self> {
        let value = value.0.contiguous().or_raise()?;
        Ok(Self(match is_parameter {
            true => Kind::Parameter(Parameter::new(value).or_raise()?),
            false => Kind::Buffer(Buffer::new(value)),
        }))
    }

    fn get(&self) -> Wrapped {
        Wrapped(match &self.0 {
            Kind::Parameter(it) => it.tensor(),
            Kind::Buffer(it) => it.tensor(),
        })
    }

    fn set(&self, py: Python<'_>, value: Wrapped) -> PyResult<()> {
        // Giving the old value back to PyTorch may let another thread in, while a lock is held here.
        let outcome = py.detach(|| match &self.0 {
            Kind::Parameter(it) => it.set(&value.0),
            Kind::Buffer(it) => it.set(&value.0),
        });
        outcome.or_raise()
    }

    fn set_requires_grad(&self, requires_grad: bool) -> PyResult<()> {
        self.parameter().map(|it| it.set_requires_grad(requires_grad))
    }

    fn grad(&self) -> PyResult<Option<Wrapped>> {
        Ok(self.parameter()?.grad().map(Wrapped))
    }

    fn set_grad(&self, grad: Option<Wrapped>) -> PyResult<()> {
        self.parameter()?.set_grad(grad.as_ref().map(|it| &it.0)).or_raise()
    }
}

/// Where a Python function is lent to Rust for one call, and leaves its exception. If Rust kept it,
/// Python could not collect the cycles that it is part of.
#[derive(Default)]
pub(crate) struct Callback {
    function: Option<Py<PyAny>>,
    raised: Option<PyErr>,
}

fn lock(callback: &Mutex<Callback>) -> MutexGuard<'_, Callback> {
    callback.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) type Function = Box<dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// A function from a list of tensors to a list of tensors. Only its first call runs any Python.
#[pyclass]
pub(crate) struct Compiled {
    compiled: coracle::Compiled<Function>,
    callback: Arc<Mutex<Callback>>,
    device: coracle::Device,
}

impl Compiled {
    /// Has `work` call the compiled function, with `function` at hand to trace. With a seed, its
    /// random numbers depend on that alone.
    pub fn tracing(
        &mut self,
        function: Py<PyAny>,
        seed: Option<u64>,
        work: impl FnOnce(&mut coracle::Compiled<Function>) -> PyResult<Vec<Tensor>>,
    ) -> PyResult<Vec<Wrapped>> {
        lock(&self.callback).function = Some(function);
        let stream = seed.map(|_| self.device.rng_state());
        seed.into_iter().for_each(|it| self.device.manual_seed(it));
        let outcome = work(&mut self.compiled);
        stream.into_iter().for_each(|it| self.device.set_rng_state(it));
        let Callback { raised, .. } = std::mem::take(&mut *lock(&self.callback));
        raised.map_or(outcome, Err).map(Wrapped::all)
    }
}

#[pymethods]
impl Compiled {
    #[new]
    fn new(state: Vec<Cell>, device: Device) -> Self {
        let callback = Arc::<Mutex<Callback>>::default();
        let lent = callback.clone();
        let trace = move |inputs: &[Tensor]| {
            let outputs = Python::attach(|py| {
                let function = lock(&lent).function.as_ref().map(|it| it.clone_ref(py));
                let function = function.expect("every call lends it");
                function.call1(py, (Wrapped::all(inputs.to_vec()),))?.extract(py)
            });
            outputs.map(Wrapped::unwrapped).map_err(|raised| {
                lock(&lent).raised = Some(raised);
                Error::invalid("compile", "the function raised an exception")
            })
        };
        let compiled = compile(Box::new(trace) as Function).with_state(&state);
        Self { compiled, callback, device: device.0 }
    }

    fn call(
        &mut self,
        py: Python<'_>,
        function: Py<PyAny>,
        inputs: Vec<Wrapped>,
        seed: Option<u64>,
    ) -> PyResult<Vec<Wrapped>> {
        self.tracing(function, seed, |it| wait(py, it.call_with(Wrapped::unwrapped(inputs), &[])))
    }

    #[getter]
    fn compilations(&self) -> usize {
        self.compiled.compilations()
    }
}
