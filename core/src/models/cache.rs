//! The keys and values of the tokens so far.

use super::language_model::Dimensions;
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
}

/// One layer's part of the cache, during a forward pass.
pub(super) struct LayerCache<'a> {
    /// That of the first new token.
    pub position: usize,
    stored: &'a mut [Tensor; 2],
}

impl KvCache {
    pub(super) fn new(dimensions: &Dimensions, batch: usize, device: &Device) -> Result<Self> {
        let empty = Tensor::zeros(
            [batch, 0, dimensions.key_heads, dimensions.head_size],
            DType::F32,
            device,
        )?;
        Ok(Self { layers: vec![[empty.clone(), empty]; dimensions.layers], len: 0 })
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

    /// The bytes that it would still take to hold `tokens`.
    pub(super) fn bytes_to_grow(&self, tokens: usize) -> u64 {
        let shape = self.layers[0][0].shape();
        let added = tokens.next_multiple_of(CHUNK).saturating_sub(self.capacity());
        DType::F32.bytes(added) * (shape[0] * shape[2] * shape[3] * 2 * self.layers.len()) as u64
    }

    /// Makes room for `tokens` in all.
    pub(super) async fn reserve(&mut self, tokens: usize) -> Result<()> {
        for tensor in self.layers.iter_mut().flatten().filter(|tensor| tensor.shape()[1] < tokens) {
            let mut shape = tensor.shape().to_vec();
            shape[1] = tokens.next_multiple_of(CHUNK);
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

    pub(super) fn layers(&mut self) -> impl Iterator<Item = LayerCache<'_>> {
        self.layers.iter_mut().map(|stored| LayerCache { position: self.len, stored })
    }

    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
    }
}

impl LayerCache<'_> {
    /// Stores the new keys and values, and attends to all so far. It takes
    /// [batch, tokens, heads, head size], and gives [batch, tokens, heads * head size].
    pub fn attend(
        self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let [keys, values] = self.stored;
        *keys = keys.slice_scatter(key, 1, self.position)?;
        *values = values.slice_scatter(value, 1, self.position)?;
        let (query, keys, values) =
            (query.transpose(1, 2)?, keys.transpose(1, 2)?, values.transpose(1, 2)?);
        query.scaled_dot_product_attention(&keys, &values, options)?.transpose(1, 2)?.flatten(2, 3)
    }
}
