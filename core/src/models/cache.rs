//! The keys and values of the tokens so far.

use super::Dimensions;
use crate::{AttentionOptions, DType, Device, Result, Tensor, eval};

/// The cache grows by this many tokens. Within a chunk no shape changes, so one program serves
/// every step.
pub(super) const CHUNK: usize = 256;

/// What attention remembers of earlier tokens, in the [dtype for that](Device::cache_dtype). It is updated in place.
#[derive(Debug)]
pub struct KvCache {
    /// For each layer [batch, 2 * capacity, heads, head size]: the keys, and then the values. Each tensor
    /// costs the host time at every step, so they share one.
    layers: Vec<Tensor>,
    len: usize,
    /// While a decode step is traced, the scalars that stand for its [`places`](Self::places).
    traced_places: Option<[Tensor; 2]>,
}

fn capacity_of(layer: &Tensor) -> usize {
    layer.shape()[1] / 2
}

/// A layer's keys and values.
fn halves(layer: &Tensor) -> Result<[Tensor; 2]> {
    let capacity = capacity_of(layer);
    Ok([layer.narrow(1, 0, capacity)?, layer.narrow(1, capacity as isize, capacity)?])
}

impl KvCache {
    /// `devices` has one for each layer.
    pub(super) fn new(
        dimensions: &Dimensions,
        weights: DType,
        batch: usize,
        devices: &[Device],
    ) -> Result<Self> {
        let shape = [batch, 0, dimensions.key_heads, dimensions.head_size];
        let empty = |device: &Device| Tensor::zeros(shape, device.cache_dtype(weights), device);
        let layers = devices.iter().map(empty).collect::<Result<_>>()?;
        Ok(Self { layers, len: 0, traced_places: None })
    }

    /// One of the stand-ins that a compiled function gets for its tensors and its places.
    pub(super) fn traced(tensors: &[Tensor], places: Option<&[Tensor; 2]>) -> Self {
        Self { layers: tensors.to_vec(), len: 0, traced_places: places.cloned() }
    }

    /// Where the next key goes in each of its tensors, and the next value.
    pub(super) fn places(&self) -> [usize; 2] {
        [self.len, capacity_of(&self.layers[0]) + self.len]
    }

    /// Gives up its tensors, so that a call can update them in place.
    pub(super) fn take_tensors(&mut self) -> impl Iterator<Item = Tensor> {
        self.layers.drain(..)
    }

    pub(super) fn put_tensors(&mut self, tensors: impl Iterator<Item = Tensor>) {
        self.layers.extend(tensors);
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

    /// The memory that it takes for each token of a sequence.
    pub fn bytes_per_token(&self) -> u64 {
        self.layers.iter().map(|it| it.dtype().bytes(2 * it.shape()[2] * it.shape()[3])).sum()
    }

    pub(super) fn batch(&self) -> usize {
        self.layers[0].shape()[0]
    }

    pub(super) fn capacity(&self) -> usize {
        self.tensors().map(capacity_of).min().unwrap_or_default()
    }

    /// Makes room for `tokens` in all.
    pub(super) async fn reserve(&mut self, tokens: usize) -> Result<()> {
        for tensor in self.layers.iter_mut().filter(|it| capacity_of(it) < tokens) {
            let mut shape = tensor.shape().to_vec();
            shape[1] = 2 * tokens;
            let zeros = Tensor::zeros(shape, tensor.dtype(), tensor.device())?;
            if self.len == 0 {
                *tensor = zeros;
            } else {
                // One tensor at a time, so that the cache is never held twice.
                let [keys, values] = halves(tensor)?;
                let grown = zeros.slice_scatter(&keys, 1, 0)?.slice_scatter(&values, 1, tokens)?;
                grown.eval().await?;
                *tensor = grown;
            }
        }
        Ok(())
    }

    /// Puts each layer's tensor on its device.
    pub(super) fn move_to(&mut self, devices: &[Device]) -> Result<()> {
        for (layer, device) in
            self.layers.iter_mut().zip(devices).filter(|it| it.0.device() != it.1)
        {
            *layer = layer.to(device)?;
        }
        Ok(())
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter()
    }

    pub(super) fn layers(&self) -> usize {
        self.layers.len()
    }

    /// Lets each new query see the keys up to its own.
    pub(super) fn causal(&self) -> AttentionOptions {
        match &self.traced_places {
            Some([len, _]) => AttentionOptions::causal_at(len),
            None => AttentionOptions::causal_from(self.len),
        }
    }

    /// Stores a layer's new keys and values, and gives all of them.
    pub(super) fn store(&mut self, layer: usize, new: [&Tensor; 2]) -> Result<[Tensor; 2]> {
        let stored = &mut self.layers[layer];
        // The values go first, so that their product need not wait for the keys to be turned.
        for half in [1, 0] {
            *stored = match &self.traced_places {
                Some(places) => stored.slice_scatter_at(new[half], 1, &places[half])?,
                None => {
                    stored.slice_scatter(new[half], 1, half * capacity_of(stored) + self.len)?
                }
            };
        }
        halves(stored)
    }

    /// Like [`store`](Self::store), to the [rows](Self::rows_of) of some slots.
    pub(super) fn store_at(
        &mut self,
        layer: usize,
        rows: &Tensor,
        new: [&Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let stored = &mut self.layers[layer];
        for half in [1, 0] {
            let (rows, new) = (rows.select(0, half as isize)?, new[half].squeeze(0)?);
            *stored = stored.squeeze(0)?.with_rows(&rows, &new)?.unsqueeze(0)?;
        }
        halves(stored)
    }

    /// [2, slots]: where each of its tensors has the keys of these slots, and their values.
    pub(super) fn rows_of(&self, slots: &[i32], device: &Device) -> Result<Tensor> {
        let capacity = self.capacity() as i32;
        let of_values = slots.iter().map(|it| it + capacity);
        Tensor::from_vec(slots.iter().copied().chain(of_values).collect(), [2, slots.len()], device)
    }

    /// A new cache with a copy of these slots, of which the first `len` are its tokens.
    pub(super) async fn gathered(&self, slots: &[i32], len: usize) -> Result<Self> {
        let mut layers = Vec::new();
        for layer in &self.layers {
            layers
                .push(layer.index_select(1, &self.rows_of(slots, layer.device())?.flatten(0, 1)?)?);
        }
        eval(&layers.iter().collect::<Vec<_>>()).await?;
        Ok(Self { layers, len, traced_places: None })
    }

    /// Moves the tokens of another cache to these slots.
    pub(super) async fn scatter(&mut self, slots: &[i32], other: Self) -> Result<()> {
        for (at, layer) in other.layers.into_iter().enumerate() {
            let layer = layer.to(self.layers[at].device())?;
            let ([keys, values], rows) = (halves(&layer)?, self.rows_of(slots, layer.device())?);
            self.store_at(
                at,
                &rows,
                [&keys.narrow(1, 0, slots.len())?, &values.narrow(1, 0, slots.len())?],
            )?;
        }
        eval(&self.layers.iter().collect::<Vec<_>>()).await
    }

    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
    }
}
