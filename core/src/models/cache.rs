//! The keys and values of the tokens so far.

use super::Dimensions;
use crate::{AttentionOptions, DType, Device, Result, Tensor};

/// The cache grows by this many tokens. Within a chunk no shape changes, so one program serves
/// every step.
pub(super) const CHUNK: usize = 256;

/// What attention remembers of earlier tokens, in f32. It is updated in place.
#[derive(Debug)]
pub struct KvCache {
    /// Keys and values for each layer, as [batch, capacity, heads, head size].
    layers: Vec<[Tensor; 2]>,
    len: usize,
    /// While a decode step is traced, the scalar that stands for `len`.
    traced_len: Option<Tensor>,
}

impl KvCache {
    /// `devices` has one for each layer.
    pub(super) fn new(dimensions: &Dimensions, batch: usize, devices: &[Device]) -> Result<Self> {
        let shape = [batch, 0, dimensions.key_heads, dimensions.head_size];
        let empty = |device| Tensor::zeros(shape, DType::F32, device).map(|it| [it.clone(), it]);
        let layers = devices.iter().map(empty).collect::<Result<_>>()?;
        Ok(Self { layers, len: 0, traced_len: None })
    }

    /// One of the stand-ins that a compiled function gets for its tensors and its length.
    pub(super) fn traced(tensors: &[Tensor], len: &Tensor) -> Self {
        Self { layers: tensors.as_chunks().0.to_vec(), len: 0, traced_len: Some(len.clone()) }
    }

    /// Gives up its tensors, so that a call can update them in place.
    pub(super) fn take_tensors(&mut self) -> impl Iterator<Item = Tensor> {
        self.layers.drain(..).flatten()
    }

    pub(super) fn put_tensors(&mut self, tensors: &[Tensor]) {
        self.layers.extend_from_slice(tensors.as_chunks().0);
    }

    /// How many tokens it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens, and keeps the memory.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(super) fn batch(&self) -> usize {
        self.layers[0][0].shape()[0]
    }

    pub(super) fn capacity(&self) -> usize {
        self.tensors().map(|tensor| tensor.shape()[1]).min().unwrap_or_default()
    }

    /// Makes room for `tokens` in all.
    pub(super) async fn reserve(&mut self, tokens: usize) -> Result<()> {
        for tensor in self.layers.iter_mut().flatten().filter(|tensor| tensor.shape()[1] < tokens) {
            let mut shape = tensor.shape().to_vec();
            shape[1] = tokens;
            let zeros = Tensor::zeros(shape, DType::F32, tensor.device())?;
            if self.len == 0 {
                *tensor = zeros;
            } else {
                // One tensor at a time, so that the cache is never held twice.
                let grown = zeros.slice_scatter(tensor, 1, 0)?;
                grown.eval().await?;
                *tensor = grown;
            }
        }
        Ok(())
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flatten()
    }

    pub(super) fn layers(&self) -> usize {
        self.layers.len()
    }

    /// Lets each new query see the keys up to its own.
    pub(super) fn causal(&self) -> AttentionOptions {
        match &self.traced_len {
            Some(len) => AttentionOptions::causal_at(len),
            None => AttentionOptions::causal_from(self.len),
        }
    }

    /// Stores a layer's new keys and values, and gives all of them.
    pub(super) fn store(&mut self, layer: usize, new: [&Tensor; 2]) -> Result<&[Tensor; 2]> {
        for (stored, new) in self.layers[layer].iter_mut().zip(new) {
            *stored = match &self.traced_len {
                Some(len) => stored.slice_scatter_at(new, 1, len)?,
                None => stored.slice_scatter(new, 1, self.len)?,
            };
        }
        Ok(&self.layers[layer])
    }

    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
    }
}
