//! Checks of indices that the host has. They spare the device its own check, and the read of a flag.

use super::Tensor;
use crate::{DType, Result, Shareable, graph::NodeView, scope};

trait Rule: Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable {}
impl<F: Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable> Rule for F {}

/// Takes the elements in row-major order.
pub(crate) struct HostCheck(Box<dyn Rule>);

impl HostCheck {
    pub fn new(
        rule: impl Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable + 'static,
    ) -> Self {
        Self(Box::new(rule))
    }

    /// Says whether the host has the elements.
    pub fn run(&self, view: &NodeView) -> Result<bool> {
        view.with_host_indices(&mut |indices| self.0(indices)).transpose().map(|it| it.is_some())
    }
}

impl NodeView {
    fn with_host_indices<T>(
        &self,
        work: &mut dyn FnMut(&mut dyn Iterator<Item = i32>) -> T,
    ) -> Option<T> {
        let value = self.node.value().filter(|it| it.dtype == DType::I32)?;
        let bytes = value.host_bytes()?;
        let element = |address: usize| bytemuck::pod_read_unaligned(&bytes[4 * address..][..4]);
        Some(work(&mut self.layout.addresses().map(element)))
    }
}

impl Tensor {
    /// Says whether it is checked: now, or before each replay of what is being compiled.
    pub(crate) fn checked_on_host(&self, check: HostCheck) -> Result<bool> {
        Ok(self.numel() == 0 || check.run(&self.0.view)? || scope::postpones(&self.0.view, check))
    }

    /// Its elements, if they are `i32` and the host has them.
    #[cfg(any(feature = "geometric", feature = "onnx"))]
    pub(crate) fn host_indices(&self) -> Option<Vec<i32>> {
        self.0.view.with_host_indices(&mut |indices| indices.collect())
    }
}
