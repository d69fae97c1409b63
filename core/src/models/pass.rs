//! One forward pass, and what its tokens attend to.

use std::fmt;

use super::{
    KvCache, Rope,
    architecture::Network,
    pool::{PAGE, Visit},
};
use crate::{AttentionOptions, Device, Error, Result, Tensor, autograd::checkpoint};

/// Where the tokens before those of a pass are.
pub(super) enum Past<'a> {
    /// There are none, as in training.
    None,
    Cache(&'a mut KvCache),
    /// The tensors of a pool.
    Pages(&'a mut KvCache, &'a Visit),
}

/// All that an [`Architecture`](super::Architecture) needs of the tokens' positions and of the tokens
/// before them.
///
/// Several sequences may lie end to end along the dimension of tokens. They then share every
/// product with a weight, and attend apart.
pub struct Pass<'a> {
    past: Past<'a>,
    /// They are on the host, so that only the rows of a table that they name are paged in.
    positions: Tensor,
    /// The block that is running, until it has attended.
    block: Option<usize>,
    /// The cosines and sines at the positions. Blocks with equal ropes share them.
    rotations: Vec<(Rope, [Tensor; 2])>,
}

impl<'a> Pass<'a> {
    /// For so many tokens of one sequence. Without a cache they are its first.
    pub(super) fn new(
        cache: Option<&'a mut KvCache>,
        count: usize,
        device: &Device,
    ) -> Result<Self> {
        let positions = (cache.as_ref().map_or(0, |it| it.len() as i32)..).take(count).collect();
        Ok(Self::at(
            cache.map_or(Past::None, Past::Cache),
            Tensor::from_vec(positions, count, device)?,
        ))
    }

    pub(super) fn at(past: Past<'a>, positions: Tensor) -> Self {
        Self { past, positions, block: None, rotations: Vec::new() }
    }

    /// From tokens [batch, count] to [batch, count, width]. A cache has room for them, and counts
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
            x = self.through(network, index, &x, device)?;
        }
        if let Past::Cache(cache) = self.past {
            cache.advance(self.positions.numel());
        }
        x.to(&home)
    }

    /// The same for tokens that start their sequences, with so many rows at a time. All go through a block before any goes on, and
    /// the backward pass computes the block again.
    pub(super) fn run_in_parts(
        network: &dyn Network,
        tokens: &Tensor,
        rows: usize,
        devices: &[Device],
    ) -> Result<Tensor> {
        let mut pass = Self::new(None, tokens.size(1)?, tokens.device())?;
        let mut parts = network.embed(tokens, &mut pass)?.split(rows, 0)?;
        for (index, device) in devices.iter().enumerate() {
            for x in &mut parts {
                [*x] = checkpoint(|| Ok([pass.through(network, index, x, device)?]))?;
            }
        }
        Tensor::cat(&parts, 0)?.to(tokens.device())
    }

    fn through(
        &mut self,
        network: &dyn Network,
        block: usize,
        x: &Tensor,
        device: &Device,
    ) -> Result<Tensor> {
        (self.block, self.positions) = (Some(block), self.positions.to(device)?);
        network.block(block, &x.to(device)?, self)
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
            let reach = match &self.past {
                Past::None => self.positions.numel(),
                Past::Cache(cache) => cache.capacity(),
                Past::Pages(_, visit) => visit.table.shape()[1] * PAGE,
            };
            self.rotations.push((rope.clone(), rope.at(&self.positions, reach)?));
        }
        let (_, [cos, sin]) = &self.rotations[at];
        heads.rope(cos, sin)
    }

    /// Causal attention to the new keys and values and to those before, once in a block. It takes the
    /// queries, keys and values as [batch, tokens, heads, head size], and gives [batch, tokens,
    /// heads * head size]. `configure` may add a scale, a window, a soft cap or sinks.
    pub fn attend(
        &mut self,
        heads: [&Tensor; 3],
        configure: impl Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
        let misplaced = || Error::invalid("attend", "only a block may attend, and only once");
        let layer = self.block.take().ok_or_else(misplaced)?;
        let ([query, key, value], device) = (heads, heads[0].device());
        let (causal, [keys, values]) = match &mut self.past {
            Past::None => (AttentionOptions::causal(), [key.clone(), value.clone()]),
            Past::Cache(cache) => (cache.causal(), cache.store(layer, [key, value])?),
            Past::Pages(pool, visit) => {
                let stored = pool.store_at(layer, &visit.rows.to(device)?, [key, value])?;
                return attend_to_pages(
                    query,
                    stored,
                    visit,
                    &configure(AttentionOptions::default()),
                );
            }
        };
        let (query, keys, values) =
            (query.transpose(1, 2)?, keys.transpose(1, 2)?, values.transpose(1, 2)?);
        query
            .scaled_dot_product_attention(&keys, &values, &configure(causal))?
            .transpose(1, 2)?
            .flatten(2, 3)
    }
}

/// Neighbouring sequences with equally many new tokens are one batch.
fn attend_to_pages(
    query: &Tensor,
    stored: [Tensor; 2],
    visit: &Visit,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let [keys, values] = stored.map(|it| it.squeeze(0)?.unflatten(0, (-1, PAGE)));
    let (keys, values, device) = (keys?, values?, query.device());
    let (table, positions) = (visit.table.to(device)?, visit.positions.to(device)?);
    let (mut first_sequence, mut first_token, mut mixed) = (0, 0, Vec::new());
    for batch in visit.counts.chunk_by(|a, b| a == b) {
        let (sequences, tokens) = (batch.len(), batch.len() * batch[0]);
        let own = |all: &Tensor| all.narrow(0, first_token, tokens)?.unflatten(0, (sequences, -1));
        let (query, table) = (
            own(&query.squeeze(0)?)?.transpose(1, 2)?,
            table.narrow(0, first_sequence, sequences)?,
        );
        let result = query.paged_attention(
            &keys,
            &values,
            &table,
            &own(&positions)?.select(1, 0)?,
            options,
        )?;
        mixed.push(result.transpose(1, 2)?.reshape((1, tokens, -1))?);
        (first_sequence, first_token) =
            (first_sequence + sequences as isize, first_token + tokens as isize);
    }
    if mixed.len() == 1 { Ok(mixed.remove(0)) } else { Tensor::cat(&mixed, 1) }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pass({} tokens)", self.positions.numel())
    }
}
