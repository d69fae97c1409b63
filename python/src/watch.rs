//! Sees quickly whether a PyTorch model is still the one that was traced.

use pyo3::{
    ffi,
    prelude::*,
    types::{PyDict, PyList},
};

/// Whether the values of these dicts are, in order, the very objects of the list.
///
/// A model has thousands, and every call looks at them all, so no reference is counted.
#[pyfunction]
pub(crate) fn still_hold(dicts: &Bound<'_, PyList>, values: &Bound<'_, PyList>) -> PyResult<bool> {
    let (mut at, len) = (0, values.len() as ffi::Py_ssize_t);
    for dict in dicts {
        let (dict, mut place, mut value) = (dict.cast_into::<PyDict>()?, 0, std::ptr::null_mut());
        // SAFETY: these are a dict and a list, the GIL is held, and only addresses are compared.
        unsafe {
            while ffi::PyDict_Next(
                dict.as_ptr(),
                &raw mut place,
                std::ptr::null_mut(),
                &raw mut value,
            ) != 0
            {
                if at == len || ffi::PyList_GetItem(values.as_ptr(), at) != value {
                    return Ok(false);
                }
                at += 1;
            }
        }
    }
    Ok(at == len)
}
