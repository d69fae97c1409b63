//! One forward pass, and what its tokens attend to.

use super::KvCache;
use crate::{AttentionOptions, Result, Tensor};

/// Several sequences may lie end to end along the dimension of tokens. They then share every
/// product with a weight, and attend apart.
pub(super) struct Pass<'a> {
    /// Each with its number of new tokens. One without a cache starts afresh, as in training.
    pub sequences: Vec<(Option<&'a mut KvCache>, usize)>,
}

impl Pass<'_> {
    /// For each token, its place in its sequence.
    pub fn positions(&self) -> Vec<usize> {
        let range = |(cache, count): &(Option<&mut KvCache>, usize)| {
            (cache.as_ref().map_or(0, |it| it.len())..).take(*count)
        };
        self.sequences.iter().flat_map(range).collect()
    }

    /// Attends to the new keys and values, and to those before. It takes [batch, tokens, heads,
    /// head size], and gives [batch, tokens, heads * head size].
    pub fn attend(
        &mut self,
        layer: usize,
        heads: [&Tensor; 3],
        configure: impl Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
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
    pub fn finish(self) {
        for (cache, count) in self.sequences {
            cache.into_iter().for_each(|cache| cache.advance(count));
        }
    }
}
