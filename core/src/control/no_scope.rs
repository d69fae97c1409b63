//! Stands in for `scope.rs` in a build in which nothing can be traced.

use crate::{Device, Result, Tensor, graph::NodeView, nn::Buffer, tensor::HostCheck};

pub(crate) fn refuse_reading() -> Result<()> {
    Ok(())
}

pub(crate) fn random_key(_: &Device) -> Option<[Tensor; 2]> {
    None
}

pub(crate) fn postpones(_: &NodeView, _: HostCheck) -> bool {
    false
}

pub(crate) fn use_parameter(_: usize, _: bool) -> Result<()> {
    Ok(())
}

pub(crate) fn use_mode(_: usize) {}

pub(crate) fn change_gradient(_: u64) -> Result<()> {
    Ok(())
}

pub(crate) fn use_buffer(_: &Buffer) -> Result<()> {
    Ok(())
}
