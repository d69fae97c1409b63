//! The ways in which a block mixes tokens: attention, and recurrence.

use super::{Pass, Past};
use crate::{
    AttentionOptions, DType, Error, Result, Tensor,
    models::{
        Remembered,
        cache::Lane,
        pool::{PAGE, Visit},
    },
    require,
};

/// Takes a batch's inputs and states, and gives its result and its new states.
type Recurrence<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<(Tensor, Vec<Tensor>)>;

fn misplaced(op: &'static str) -> Error {
    Error::invalid(
        op,
        "only a block may do so, only once, and as its architecture's `remembers` says",
    )
}

/// Neighbouring sequences of a visit with equally many new tokens.
struct Batch {
    first_sequence: isize,
    sequences: usize,
    first_token: isize,
    tokens: usize,
}

impl Batch {
    /// Runs `work` on each, and lays their results [sequences, count, ..] end to end as [1, tokens, ..].
    fn each(visit: &Visit, work: &mut dyn FnMut(&Self) -> Result<Tensor>) -> Result<Tensor> {
        let (mut first_sequence, mut first_token, mut results) = (0, 0, Vec::new());
        for counts in visit.counts.chunk_by(|a, b| a == b) {
            let (sequences, tokens) = (counts.len(), counts.len() * counts[0]);
            results.push(
                work(&Self { first_sequence, sequences, first_token, tokens })?
                    .flatten(0, 1)?
                    .unsqueeze(0)?,
            );
            (first_sequence, first_token) =
                (first_sequence + sequences as isize, first_token + tokens as isize);
        }
        if results.len() == 1 { Ok(results.remove(0)) } else { Tensor::cat(&results, 1) }
    }

    /// From [tokens, ..] to [sequences, count, ..].
    fn own_tokens(&self, all: &Tensor) -> Result<Tensor> {
        all.narrow(0, self.first_token, self.tokens)?.unflatten(0, (self.sequences, -1))
    }

    fn own_sequences(&self, all: &Tensor) -> Result<Tensor> {
        all.narrow(0, self.first_sequence, self.sequences)
    }
}

impl Pass<'_> {
    /// Causal attention to the new keys and values and to those before, once in a block. It takes the
    /// queries, keys and values as [batch, tokens, heads, head size], and gives [batch, tokens,
    /// heads * head size]. `configure` may add a scale, a soft cap or sinks, and a window if the block
    /// [remembers](crate::models::Architecture::remembers) all keys.
    pub fn attend(
        &mut self,
        heads: [&Tensor; 3],
        configure: impl Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
        let block =
            self.block.take().filter(|&it| matches!(self.plan.blocks[it], Remembered::Keys { .. }));
        let (block, [query, key, value]) = (block.ok_or_else(|| misplaced("attend"))?, heads);
        let part = self.plan.parts_of(block).start;
        match &mut self.past {
            Past::None(seen) if self.plan.blocks.contains(&Remembered::KeysOf(block)) => {
                seen.push((block, [key.clone(), value.clone()]))
            }
            Past::None(_) => {}
            Past::Cache(cache) => cache.store(part, [key, value])?,
            Past::Pages(pool, visit) => {
                let rows = visit.rows[self.plan.parts[part].lane as usize]
                    .as_ref()
                    .expect("each lane has rows");
                pool.store_at(part, &rows.to(query.device())?, [key, value])?;
            }
        }
        self.attend_to(block, query, Some([key.clone(), value.clone()]), &configure)
    }

    /// The same for a block that has only queries, and takes [the keys of another](Remembered::KeysOf).
    pub fn attend_again(
        &mut self,
        query: &Tensor,
        configure: impl Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
        let Some(&Remembered::KeysOf(owner)) = self.block.take().map(|it| &self.plan.blocks[it])
        else {
            return Err(misplaced("attend_again"));
        };
        let seen = if let Past::None(seen) = &self.past {
            seen.iter().find(|it| it.0 == owner)
        } else {
            None
        };
        self.attend_to(owner, query, seen.map(|it| it.1.clone()), &configure)
    }

    /// `new` has the keys and values of this pass, which are all if there is no cache.
    fn attend_to(
        &self,
        owner: usize,
        query: &Tensor,
        new: Option<[Tensor; 2]>,
        configure: &dyn Fn(AttentionOptions) -> AttentionOptions,
    ) -> Result<Tensor> {
        let Remembered::Keys { window, .. } = self.plan.blocks[owner] else {
            unreachable!("the plan is checked")
        };
        let (part, device) = (self.plan.parts_of(owner).start, query.device());
        let lane = self.plan.parts[part].lane;
        let (causal, [keys, values]) = match &self.past {
            Past::None(_) => {
                (AttentionOptions::causal(), new.ok_or_else(|| misplaced("attend_again"))?)
            }
            Past::Cache(cache) => (cache.causal(lane), cache.keys(part)?),
            Past::Pages(pool, _) => (AttentionOptions::default(), pool.keys(part)?),
        };
        let (options, keys, values) =
            (configure(causal.window(window)), keys.to(device)?, values.to(device)?);
        // A page does no training of language models, which keeps its download small.
        if let Some(mask) = self.packing.as_ref().filter(|_| cfg!(not(target_arch = "wasm32"))) {
            let rows =
                |it: &Tensor| it.squeeze(0)?.unflatten(0, (mask.size(0)?, -1))?.transpose(1, 2);
            let options = options.mask(&mask.to(device)?);
            let result = rows(query)?.scaled_dot_product_attention(
                &rows(&keys)?,
                &rows(&values)?,
                &options,
            )?;
            return result.transpose(1, 2)?.flatten(2, 3)?.flatten(0, 1)?.unsqueeze(0);
        }
        let Past::Pages(_, visit) = &self.past else {
            let (query, keys, values) =
                (query.transpose(1, 2)?, keys.transpose(1, 2)?, values.transpose(1, 2)?);
            return query
                .scaled_dot_product_attention(&keys, &values, &options)?
                .transpose(1, 2)?
                .flatten(2, 3);
        };
        let [keys, values] = [keys, values].map(|it| it.squeeze(0)?.unflatten(0, (-1, PAGE)));
        let (keys, values) = (keys?, values?);
        let table =
            visit.tables[lane as usize].as_ref().expect("each lane has a table").to(device)?;
        Batch::each(visit, &mut |batch| {
            let (query, table) = (
                batch.own_tokens(&query.squeeze(0)?)?.transpose(1, 2)?,
                batch.own_sequences(&table)?,
            );
            let positions = batch.own_tokens(&self.positions)?.select(1, 0)?;
            query
                .paged_attention(&keys, &values, &table, &positions, &options)?
                .transpose(1, 2)?
                .flatten(2, 3)
        })
    }

    /// Runs a recurrence, once in a block that remembers a [state](Remembered::State).
    ///
    /// `step` gets `inputs` as [sequences, tokens, ..], and the states [sequences, ..] from before those tokens. It gives a
    /// result [sequences, tokens, ..] and the states after them. It is called for each run of sequences of one length.
    pub fn recur(
        &mut self,
        inputs: &[Tensor],
        step: impl Fn(&[Tensor], &[Tensor]) -> Result<(Tensor, Vec<Tensor>)>,
    ) -> Result<Tensor> {
        self.recur_by(inputs, &step)
    }

    fn recur_by(&mut self, inputs: &[Tensor], step: Recurrence<'_>) -> Result<Tensor> {
        let block = self.block.take().map(|it| (it, &self.plan.blocks[it]));
        let (Some((block, Remembered::State(shapes))), [first, ..]) = (block, inputs) else {
            return Err(misplaced("recur"));
        };
        let step = |inputs: &[Tensor], states: &[Tensor]| {
            let (result, new) = step(inputs, states)?;
            let fits = new.iter().map(Tensor::shape).eq(states.iter().map(Tensor::shape));
            require!(fits, "recur", "the new states {new:?} are not like the old {states:?}");
            Ok((result, new.iter().map(|it| it.to_dtype(DType::F32)).collect::<Result<Vec<_>>>()?))
        };
        match &mut self.past {
            Past::None(_) => {
                let zeros = |it: &Vec<usize>| {
                    Tensor::zeros([&first.shape()[..1], it].concat(), DType::F32, first.device())
                };
                Ok(step(inputs, &shapes.iter().map(zeros).collect::<Result<Vec<_>>>()?)?.0)
            }
            Past::Cache(cache) => {
                let (result, new) = step(inputs, cache.states(block))?;
                cache.states(block).clone_from_slice(&new);
                Ok(result)
            }
            Past::Pages(pool, visit) => Batch::each(visit, &mut |batch| {
                let rows = visit.rows[Lane::State as usize].as_ref().expect("each lane has rows");
                let (rows, stored) =
                    (batch.own_sequences(&rows.to(first.device())?)?, pool.states(block));
                // A sequence that starts has the slot of one that left.
                let goes_on = batch.own_tokens(&self.positions)?.narrow(1, 0, 1)?.gt(0)?;
                let own = |all: &Tensor| {
                    let states = all.index_select(0, &rows)?;
                    goes_on
                        .where_cond(states.reshape((batch.sequences, -1))?, 0)?
                        .reshape(states.shape())
                };
                let inputs = inputs
                    .iter()
                    .map(|it| batch.own_tokens(&it.squeeze(0)?))
                    .collect::<Result<Vec<_>>>()?;
                let (result, new) =
                    step(&inputs, &stored.iter().map(own).collect::<Result<Vec<_>>>()?)?;
                for (all, new) in stored.iter_mut().zip(new) {
                    *all = all.with_rows(&rows, &new)?;
                }
                Ok(result)
            }),
        }
    }
}
