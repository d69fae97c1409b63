//! Stands in for `gpu.rs` in a build without the cargo feature `gpu`.

use crate::{Device, DeviceInfo, DeviceOptions, ErrorKind, Result};

pub(super) enum Connection {}

impl Connection {
    pub fn close(&self) {}
}

pub(super) async fn list() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(super) async fn open(_: usize, _: &DeviceOptions) -> Result<Device> {
    let message = "this build is for the CPU alone; choose the cpu device, or a build with the \
                   cargo feature `gpu`";
    Err(ErrorKind::NoAdapter(message.into()).into())
}
