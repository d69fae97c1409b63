//! A Python `Tensor` holds a handle, which its in-place methods swap for another.

use coracle::Tensor;
use pyo3::{exceptions::PyTypeError, intern, prelude::*, sync::PyOnceLock, types::PyType};

use crate::{device::Device, errors::OrRaise};

#[pyclass(frozen)]
pub(crate) struct Handle(pub Tensor);

#[pymethods]
impl Handle {
    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    #[getter]
    fn requires_grad(&self) -> bool {
        self.0.requires_grad()
    }

    fn to(&self, device: &Device) -> PyResult<Wrapped> {
        crate::wait::in_grad_mode(|| self.0.to(&device.0)).map(Wrapped).or_raise()
    }
}

/// A tensor as Python has it.
pub(crate) struct Wrapped(pub Tensor);

impl Wrapped {
    pub fn all(tensors: Vec<Tensor>) -> Vec<Self> {
        tensors.into_iter().map(Self).collect()
    }

    pub fn unwrapped(all: Vec<Self>) -> Vec<Tensor> {
        all.into_iter().map(|it| it.0).collect()
    }
}

fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "coracle._tensor", "Tensor")
}

pub(crate) fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.is_instance(class(object.py())?)
}

impl FromPyObject<'_, '_> for Wrapped {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !is_tensor(&object)? {
            let given = object.get_type().fully_qualified_name()?;
            return Err(PyTypeError::new_err(format!("expected a coracle.Tensor, not {given}")));
        }
        let handle = object.getattr(intern!(object.py(), "_handle"))?;
        Ok(Self(handle.cast::<Handle>()?.get().0.clone()))
    }
}

impl<'py> IntoPyObject<'py> for Wrapped {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        class(py)?.call1((Handle(self.0),))
    }
}
