//! Evaluating tensors, and reading them.

use std::sync::Arc;

use super::Tensor;
use crate::{Device, Element, Result, error::require};

/// Evaluates several tensors together, so that each device runs one program for all of them.
pub async fn eval(tensors: &[&Tensor]) -> Result<()> {
    let mut done: Vec<&Device> = Vec::new();
    for device in tensors.iter().map(|tensor| &tensor.device) {
        if !done.contains(&device) {
            let here = tensors.iter().filter(|tensor| tensor.device == *device);
            let roots: Vec<_> = here.map(|tensor| &tensor.view.node).collect();
            device.eval(&roots).await?;
            done.push(device);
        }
    }
    Ok(())
}

impl Tensor {
    /// Runs the work behind this tensor, after which it no longer holds on to its inputs.
    ///
    /// A GPU may still be working when this returns; [`Device::synchronize`] waits for it. Other
    /// tensors that lie on the way and still have a handle are evaluated too.
    pub async fn eval(&self) -> Result<()> {
        self.device.eval(&[&self.view.node]).await
    }

    /// Has the next eval on its device compute it too, if it is still held by then.
    pub(crate) fn eval_with_next(&self) {
        let node = Arc::downgrade(&self.view.node);
        self.device.defer(move || node.upgrade());
    }

    /// A copy on another device. No gradient crosses devices, so detach a tensor that has one.
    pub async fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device == *device {
            return Ok(self.clone());
        }
        require!(
            !self.requires_grad(),
            "to_device",
            "no gradient crosses devices; call detach first"
        );
        Self::from_source(Arc::new(self.to_bytes().await?), 0, self.shape(), self.dtype(), device)
    }

    /// The elements in row-major order. `T` must be the tensor's dtype.
    pub async fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        require!(
            T::DTYPE == self.dtype(),
            "to_vec",
            "the tensor holds {}, not {}; cast it with to_dtype",
            self.dtype(),
            T::DTYPE
        );
        Ok(T::from_bytes(&self.to_bytes().await?))
    }

    /// The only element. `T` must be the tensor's dtype.
    pub async fn item<T: Element>(&self) -> Result<T> {
        require!(
            self.numel() == 1,
            "item",
            "shape {:?} does not have exactly one element",
            self.shape()
        );
        Ok(self.to_vec().await?[0])
    }

    /// The elements as little-endian bytes, in row-major order.
    pub async fn to_bytes(&self) -> Result<Vec<u8>> {
        if self.numel() == 0 {
            return Ok(Vec::new());
        }
        let (dtype, layout) = (self.dtype(), &self.view.layout);
        if let Some(value) =
            self.view.node.value().filter(|value| value.home.is_some() && layout.is_dense())
        {
            let bytes = dtype.bytes(layout.offset)..dtype.bytes(layout.offset + layout.len());
            return Ok(value.read_home(bytes).await?.into_owned());
        }
        let dense = self.contiguous()?;
        dense.eval().await?;
        let value = dense.view.node.value().expect("it was just evaluated");
        self.device.download(&value).await
    }
}
