//! Stands in for `scope.rs` in a build in which nothing can be traced.

use crate::{
    Device, Result, Tensor,
    base::Site,
    device::{Deferred, NodeView},
    tensor::{
        HostCheck,
        cells::{Buffer, Parameter},
    },
};

pub(crate) fn defer(device: &Device, work: impl Deferred + 'static) {
    device.defer(work);
}

pub(crate) fn refuse_reading() -> Result<()> {
    Ok(())
}

pub(crate) fn random_key(_: &Device) -> Option<[Tensor; 2]> {
    None
}

pub(crate) fn postpones(_: &NodeView, _: HostCheck) -> bool {
    false
}

pub(crate) fn scalar_number(_: &Tensor) -> Option<usize> {
    None
}

pub(crate) fn link(_: &Tensor, _: usize, _: usize, _: usize) {}

pub(crate) fn check_late(_: &Tensor, _: usize, _: Site) -> Result<Option<Tensor>> {
    Ok(None)
}

pub(crate) fn use_parameter(_: usize, _: bool) -> Result<Option<Parameter>> {
    Ok(None)
}

pub(crate) fn use_mode(_: usize) {}

pub(crate) fn change_gradient(_: u64) -> Result<()> {
    Ok(())
}

pub(crate) fn use_buffer(_: &Buffer) -> Result<Option<Buffer>> {
    Ok(None)
}

#[cfg(feature = "anomaly")]
pub(crate) fn is_tracing() -> bool {
    false
}
