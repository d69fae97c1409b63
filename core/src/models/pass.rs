//! One forward pass, and what its tokens attend to.

use std::fmt;

use super::{KvCache, Rope, architecture::Network};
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
    /// They are on the host, so that only the rows of a table that they name are paged in.
    positions: Tensor,
    /// The block that is running, until it has attended.
    block: Option<usize>,
    /// The cosines and sines at the positions. Blocks with equal ropes share them.
    rotations: Vec<(Rope, [Tensor; 2])>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(sequences: Vec<Sequence<'a>>, device: &Device) -> Result<Self> {
        let range = |(cache, count): &Sequence<'_>| {
            (cache.as_ref().map_or(0, |it| it.len() as i32)..).take(*count)
        };
        let places: Vec<_> = sequences.iter().flat_map(range).collect();
        Ok(Self::at(sequences, Tensor::from_slice(&places, places.len(), device)?))
    }

    pub(super) fn at(sequences: Vec<Sequence<'a>>, positions: Tensor) -> Self {
        Self { sequences, positions, block: None, rotations: Vec::new() }
    }

    /// From tokens [batch, count] to [batch, count, width]. The caches have room for them, and count
    /// them afterwards. `devices` has one for each block.
    pub(super) fn run(
        mut self,
        network: &dyn Network,
        tokens: &Tensor,
        devices: &[Device],
    ) -> Result<Tensor> {
        let home = self.positions.device().clone();
        let mut x = network.embed(tokens, &mut self)?;
        for (index, device) in devices.iter().enumerate() {
            (self.block, self.positions) = (Some(index), self.positions.to(device)?);
            x = network.block(index, &x.to(device)?, &mut self)?;
        }
        for (cache, count) in self.sequences {
            cache.into_iter().for_each(|cache| cache.advance(count));
        }
        x.to(&home)
    }

    /// For each token, its place in its sequence, as i32 of shape \[tokens\].
    pub fn positions(&self) -> Result<Tensor> {
        Ok(self.positions.clone())
    }

    /// Turns queries or keys of shape [batch, tokens, heads, head size] by their positions.
    pub fn rotate(&mut self, rope: &Rope, heads: &Tensor) -> Result<Tensor> {
        let is_known =
            |(it, [cos, _]): &(Rope, [Tensor; 2])| it == rope && cos.device() == heads.device();
        let known = self.rotations.iter().position(is_known);
        let at = known.unwrap_or(self.rotations.len());
        if known.is_none() {
            let reach =
                |(cache, count): &Sequence<'_>| cache.as_ref().map_or(*count, |it| it.capacity());
            let reach = self.sequences.iter().map(reach).max().unwrap_or_default();
            self.rotations.push((rope.clone(), rope.at(&self.positions, reach)?));
        }
        let (_, [cos, sin]) = &self.rotations[at];
        heads.rope(cos, sin)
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
            let (causal, [keys, values]) = match cache {
                Some(cache) => (cache.causal(), cache.store(layer, new.each_ref())?),
                None => (AttentionOptions::causal(), new),
            };
            let (keys, values) = (keys.transpose(1, 2)?, values.transpose(1, 2)?);
            let options = configure(causal);
            let result = query.scaled_dot_product_attention(&keys, &values, &options)?;
            mixed.push(result.transpose(1, 2)?.flatten(2, 3)?);
            start += *count as isize;
        }
        if mixed.len() == 1 { Ok(mixed.remove(0)) } else { Tensor::cat(&mixed, 1) }
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pass({} sequences)", self.sequences.len())
    }
}
