//! One forward pass, and what its tokens attend to.

use std::fmt;

use super::{KvCache, Rope, rope::Rotation};
use crate::{AttentionOptions, Device, Error, Result, Tensor};

/// A cache, and its number of new tokens. A sequence without a cache starts afresh, as in training.
pub(super) type Sequence<'a> = (Option<&'a mut KvCache>, usize);

/// All that an [`Architecture`](super::Architecture) needs of the tokens' positions and of the tokens
/// before them.
///
/// Several sequences may lie end to end along the dimension of tokens. They then share every
/// product with a weight, and attend apart.
pub struct Pass<'a> {
    sequences: Vec<Sequence<'a>>,
    /// That of the part of the model that is running.
    device: Device,
    /// The block that is running, until it has attended.
    block: Option<usize>,
    /// Blocks with equal ropes share their tables.
    rotations: Vec<(Rope, Rotation)>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(sequences: Vec<Sequence<'a>>, device: &Device) -> Self {
        Self { sequences, device: device.clone(), block: None, rotations: Vec::new() }
    }

    pub(super) fn enter_block(&mut self, block: usize, device: &Device) {
        (self.block, self.device) = (Some(block), device.clone());
    }

    fn places(&self) -> Vec<usize> {
        let range = |(cache, count): &Sequence<'_>| {
            (cache.as_ref().map_or(0, |it| it.len())..).take(*count)
        };
        self.sequences.iter().flat_map(range).collect()
    }

    /// For each token, its place in its sequence, as i32 of shape \[tokens\].
    pub fn positions(&self) -> Result<Tensor> {
        let places: Vec<_> = self.places().into_iter().map(|at| at as i32).collect();
        Tensor::from_slice(&places, places.len(), &self.device)
    }

    /// Turns queries or keys of shape [batch, tokens, heads, head size] by their positions.
    pub fn rotate(&mut self, rope: &Rope, heads: &Tensor) -> Result<Tensor> {
        let known = self.rotations.iter().position(|(it, _)| it == rope);
        let at = known.unwrap_or(self.rotations.len());
        if known.is_none() {
            self.rotations.push((rope.clone(), rope.at(&self.places(), &self.device)?));
        }
        let (_, rotation) = &mut self.rotations[at];
        rotation.follow(heads)?;
        rotation.apply(heads)
    }

    /// Causal attention to the new keys and values and to those before, once in a block. It takes the
    /// queries, keys and values as [batch, tokens, heads, head size], and gives [batch, tokens,
    /// heads * head size]. `configure` may add a scale or a window.
    pub fn attend(
        &mut self,
        heads: [&Tensor; 3],
        configure: impl Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
        let misplaced = || Error::invalid("attend", "only a block may attend, and only once");
        let layer = self.block.take().ok_or_else(misplaced)?;
        let (mut start, mut mixed) = (0, Vec::new());
        for (cache, count) in &mut self.sequences {
            let [query, key, value] = heads.map(|it| it.narrow(1, start, *count));
            let (query, new) = (query?.transpose(1, 2)?, [key?, value?]);
            let (position, [keys, values]) = match cache {
                Some(cache) => (cache.len(), cache.store(layer, new.each_ref())?),
                None => (0, &new),
            };
            let (keys, values) = (keys.transpose(1, 2)?, values.transpose(1, 2)?);
            let options = configure(AttentionOptions::causal_from(position));
            let result = query.scaled_dot_product_attention(&keys, &values, &options)?;
            mixed.push(result.transpose(1, 2)?.flatten(2, 3)?);
            start += *count as isize;
        }
        if mixed.len() == 1 { Ok(mixed.remove(0)) } else { Tensor::cat(&mixed, 1) }
    }

    /// Counts the new tokens as part of the caches.
    pub(super) fn finish(self) {
        for (cache, count) in self.sequences {
            cache.into_iter().for_each(|cache| cache.advance(count));
        }
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pass({} sequences)", self.sequences.len())
    }
}
