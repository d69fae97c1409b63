//! coracle's errors, as the exceptions of `coracle.errors`.

use coracle::{Error, ErrorKind};
use pyo3::prelude::*;

pub(crate) fn exception(error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Index { .. } => "OutOfRangeError",
        ErrorKind::Budget { .. } | ErrorKind::OutOfMemory(_) => "OutOfMemoryError",
        ErrorKind::NoAdapter(_) | ErrorKind::Device(_) | ErrorKind::Lost(_) => "DeviceError",
        ErrorKind::File { .. } => "FileError",
        ErrorKind::Model(_) => "ModelError",
        _ => "InvalidArgumentError",
    };
    Python::attach(|py| {
        let made =
            py.import("coracle.errors").and_then(|it| it.call_method1(class, (error.to_string(),)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for coracle::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error))
    }
}
