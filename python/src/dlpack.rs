//! Tensors from and to other libraries, through DLPack and the host's memory.

use std::{borrow::Cow, hash::Hasher, ops::Range, ptr::null_mut, sync::Arc};

use coracle::{BoxFuture, ByteSource, DType, Result, Tensor};
use dlpark::{
    AllocationDeleter, ManagedTensorBase,
    ffi::{
        DLDataType, DLDataTypeCode as Code, DLDevice, DLManagedTensor, DLManagedTensorVersioned,
    },
    metadata::Dynamic,
};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyBufferError, PyTypeError},
    prelude::*,
    types::PyList,
};
use rustc_hash::FxHasher;

use crate::{device::Device, errors::OrRaise, tensor::Wrapped, wait::wait};

const DTYPES: [(DType, Code); 10] = [
    (DType::F32, Code::FLOAT),
    (DType::F16, Code::FLOAT),
    (DType::F64, Code::FLOAT),
    (DType::BF16, Code::BFLOAT),
    (DType::I32, Code::INT),
    (DType::I64, Code::INT),
    (DType::U32, Code::UINT),
    (DType::U8, Code::UINT),
    (DType::Bool, Code::BOOL),
    (DType::C64, Code::COMPLEX),
];

fn described((dtype, code): (DType, Code)) -> DLDataType {
    DLDataType::scalar(code, 8 * dtype.size() as u8)
}

fn buffer_error(error: impl ToString) -> PyErr {
    PyBufferError::new_err(error.to_string())
}

/// Giving memory back may need the GIL. As a Python object, this is dropped only where that is held.
#[pyclass(frozen)]
struct Loan(#[expect(dead_code, reason = "it acts when it is dropped")] AllocationDeleter);

struct Lent {
    bytes: &'static [u8],
    _loan: Py<Loan>,
}

impl ByteSource for Lent {
    fn name(&self) -> &str {
        "another library's memory"
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(async move { Ok(self.bytes[range.start as usize..range.end as usize].into()) })
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(self.bytes)
    }
}

/// The memory of another library's array on the host, which stays alive as long as this or a tensor on it.
#[pyclass(frozen)]
pub(crate) struct Memory {
    lent: Arc<Lent>,
    dtype: DType,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(py: Python<'_>, array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let imported = dlpark::python::from_dlpack(array.as_borrowed(), None, None)?;
        let array = imported.validate().map_err(buffer_error)?;
        let known = DTYPES.into_iter().find(|&it| described(it).matches(array.dtype()));
        let (dtype, _) = known.ok_or_else(|| {
            let names = DTYPES.map(|it| it.0.name()).join(", ");
            PyTypeError::new_err(format!("the array's dtype is not one of {names}"))
        })?;
        if array.device().device_type != DLDevice::CPU.device_type {
            return Err(buffer_error("the array is not in the host's memory; move it to the CPU"));
        }
        let shape = array.shape().to_vec();
        let strides = array.strides_or_compact().map_err(buffer_error)?.into_owned();
        let mut bytes = &[][..];
        if array.num_elements() > 0 {
            let spans = shape.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride);
            if spans.clone().any(|it| it < 0) {
                return Err(buffer_error("the array has a negative stride; copy it first"));
            }
            let len = (spans.sum::<i64>() as usize + 1) * dtype.size();
            // SAFETY: its lender vouches for the memory from the first element to the last, until
            // the loan is dropped, which `Lent` holds for as long as it lends the bytes on.
            bytes = unsafe {
                std::slice::from_raw_parts(array.offset_bytes_ptr().map_err(buffer_error)?, len)
            };
        }
        let _loan = Py::new(py, Loan(imported.into_deleter()))?;
        Ok(Self { lent: Arc::new(Lent { bytes, _loan }), dtype, shape, strides })
    }

    /// A tensor that reads it in place. It must not change while that is in use.
    fn tensor(&self, device: &Device) -> PyResult<Wrapped> {
        self.shown(self.lent.clone(), &device.0).map(Wrapped).or_raise()
    }

    /// A tensor with a copy of it.
    fn copy(&self, py: Python<'_>, device: &Device) -> PyResult<Wrapped> {
        let copied = py.detach(|| {
            let mut bytes = coracle::reserved(self.lent.size())?;
            bytes.extend_from_slice(self.lent.bytes);
            self.shown(Arc::new(bytes), &device.0)
        });
        copied.map(Wrapped).or_raise()
    }
}

impl Memory {
    fn shown(&self, source: Arc<dyn ByteSource>, device: &coracle::Device) -> Result<Tensor> {
        let len = self.lent.bytes.len() / self.dtype.size();
        if len == 0 {
            return Tensor::zeros(&self.shape[..], self.dtype, device);
        }
        if dlpark::tensor::is_compact_strides(&self.shape, Some(&self.strides)).is_ok_and(|it| it) {
            return Tensor::from_source(source, 0, &self.shape[..], self.dtype, device);
        }
        // From the widest stride down, each dimension is cut as windows off the span that is left.
        let mut order: Vec<_> = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| -self.strides[axis]);
        let mut view = Tensor::from_source(source, 0, len, self.dtype, device)?;
        for (at, &axis) in (0..).zip(&order) {
            let (size, stride) = (self.shape[axis] as usize, self.strides[axis] as usize);
            view = match size == 1 || stride == 0 {
                true => view.unsqueeze(at)?,
                false => view.unfold(at, view.size(at)? - (size - 1) * stride, stride)?,
            };
        }
        view.squeeze(-1)?.movedim(Vec::from_iter(0..order.len()), order)?.expand(&self.shape[..])
    }
}

/// A hash of a few words of each. It sees most changes that an array's owner does not count.
#[pyfunction]
pub(crate) fn samples(memories: &Bound<'_, PyList>) -> PyResult<u64> {
    let mut hasher = FxHasher::default();
    for memory in memories {
        let bytes = memory.cast::<Memory>()?.get().lent.bytes;
        let (last, len) = (bytes.len().saturating_sub(16), bytes.len().min(16));
        [0, last / 2, last].into_iter().for_each(|at| hasher.write(&bytes[at..at + len]));
    }
    Ok(hasher.finish())
}

/// Reads a tensor into a capsule of DLPack, whose taker owns the copy.
#[pyfunction]
pub(crate) fn to_capsule(
    py: Python<'_>,
    tensor: Wrapped,
    is_versioned: bool,
) -> PyResult<Py<PyAny>> {
    let bytes = wait(py, tensor.0.to_bytes())?;
    match is_versioned {
        true => managed::<DLManagedTensorVersioned>(&tensor.0, bytes)?.into_py_any(py),
        false => managed::<DLManagedTensor>(&tensor.0, bytes)?.into_py_any(py),
    }
}

fn managed<M: ManagedTensorBase>(
    like: &Tensor,
    mut bytes: Vec<u8>,
) -> PyResult<dlpark::Managed<M>> {
    let dtype = DTYPES.into_iter().find(|it| it.0 == like.dtype());
    let dtype =
        dtype.ok_or_else(|| buffer_error("DLPack has no such dtype; cast it to float32"))?;
    let shape: Vec<_> = like.shape().iter().map(|&size| size as i64).collect();
    let data = if bytes.is_empty() { null_mut() } else { bytes.as_mut_ptr().cast() };
    let mut tensor =
        Dynamic::compact(shape).initialize_as::<M>(Box::new(bytes)).map_err(buffer_error)?;
    tensor.set_data(data).set_dtype(described(dtype)).set_device(DLDevice::CPU);
    // SAFETY: it owns the bytes, which are its elements in row-major order.
    Ok(unsafe { tensor.finish() })
}
