//! Devices.

use coracle::{ByteSize, DeviceInfo, DeviceKind};
use coracle_native::{cli::start_logging, native_options};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    distributed::joined,
    errors::OrRaise,
    wait::{TURN, wait},
};

/// The CPU or a GPU, with its memory budgets.
///
/// `name` is "auto", "cpu", "gpu" or "gpu:N". "auto" takes a hardware GPU if there is one, and the CPU if not.
/// `gpu_memory` bounds all that is asked of the GPU, and `host_memory` what is kept on the host; the rest is
/// paged. Each is a number of bytes, or a text such as "2GiB". `precision` is "auto", "highest", "high" or "medium".
#[pyclass(frozen, eq, from_py_object, module = "coracle")]
#[derive(Clone, PartialEq)]
pub(crate) struct Device(pub coracle::Device);

fn size(given: Option<&Bound<'_, PyAny>>) -> PyResult<Option<ByteSize>> {
    let parse = |it: &Bound<'_, PyAny>| match it.extract() {
        Ok(bytes) => Ok(ByteSize(bytes)),
        Err(_) => it.str()?.to_str()?.parse().or_raise(),
    };
    given.map(parse).transpose()
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (name = "auto", *, gpu_memory = None, host_memory = None, precision = "auto"))]
    fn new(
        py: Python<'_>,
        name: &str,
        gpu_memory: Option<&Bound<'_, PyAny>>,
        host_memory: Option<&Bound<'_, PyAny>>,
        precision: &str,
    ) -> PyResult<Self> {
        start_logging().map_err(|error| PyValueError::new_err(format!("{error:#}")))?;
        let (choice, precision) = (name.parse().or_raise()?, precision.parse().or_raise()?);
        let mut options = joined().map_or_else(|| native_options(choice), |it| it.options(choice));
        if let Some(budget) = size(host_memory)? {
            options = options.host_memory(budget);
        }
        let device = wait(py, coracle::Device::open(options.gpu_memory(size(gpu_memory)?)))?;
        device.set_longest_turn(TURN);
        device.set_matmul_precision(precision);
        Ok(Self(device))
    }

    /// "cpu", or such as "gpu:0".
    #[getter]
    fn name(&self) -> String {
        self.0.info().id.to_string()
    }

    /// Whether it is a GPU, which may be a software adapter.
    #[getter]
    fn is_gpu(&self) -> bool {
        self.0.info().kind != DeviceKind::Cpu
    }

    /// Starts its random numbers anew.
    fn manual_seed(&self, seed: u64) {
        self.0.manual_seed(seed);
    }

    /// Waits for all the work that it was given.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.0.synchronize())
    }

    /// What it holds and has moved, in bytes, and how much work it has done.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (stats, all) = (py.detach(|| self.0.stats()), PyDict::new(py));
        all.set_item("budget", stats.budget)?;
        for (name, count) in [
            ("in_use", stats.in_use),
            ("peak", stats.peak),
            ("uploaded", stats.uploaded),
            ("downloaded", stats.downloaded),
            ("paged_in", stats.paged_in),
            ("paged_out", stats.paged_out),
            ("dispatches", stats.dispatches),
            ("ops_built", stats.ops_built),
            ("programs_built", stats.programs_built),
        ] {
            all.set_item(name, count)?;
        }
        Ok(all)
    }

    fn __hash__(&self) -> u64 {
        self.is_gpu().into()
    }

    fn __str__(&self) -> String {
        self.name()
    }

    fn __repr__(&self) -> String {
        format!("<coracle.Device {}>", self.0.info())
    }
}

/// A line for each device that could be opened, which starts with its name. The best comes first.
#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> PyResult<Vec<String>> {
    let all = wait(py, async { Ok(coracle::Device::list().await) })?;
    Ok(all.iter().map(DeviceInfo::to_string).collect())
}
