//! The decode step, which takes one token for each sequence. It is compiled, so a warm one is a replay.

use std::{
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{KvCache, Pass, architecture::Network, pass::Past, pool::Visit};
use crate::{Compiled, Device, Result, Scalar, Shareable, Tensor, compile};

/// Each size of cache and of batch has one. Caches only grow, and a paged program is large.
const MAX_TRACES: usize = 8;

pub(super) trait Function: FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Shareable {}
impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Shareable> Function for F {}

pub(super) type Boxed = Compiled<Box<dyn Function>>;

/// A network, with the decode steps that were compiled for it. All its generators share them.
pub(super) struct Decoder {
    network: Arc<dyn Network>,
    /// Those that no call is using. Several threads may decode at once.
    idle: Mutex<Vec<Boxed>>,
}

impl Deref for Decoder {
    type Target = dyn Network;

    fn deref(&self) -> &Self::Target {
        &*self.network
    }
}

impl Decoder {
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { network, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Boxed>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The logits [1, vocabulary] after `token` [1, 1]. The cache has room for it, and is on its device.
    /// If it fails, the cache is of no more use.
    pub async fn decode(&self, token: Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let places = cache.places().map(|it| Scalar::from(it as i32));
        let position = Tensor::from_vec(vec![cache.len() as i32], 1, token.device())?;
        let logits = self.call([token, position], cache, Vec::new(), &places).await?;
        cache.advance(1);
        Ok(logits)
    }

    /// The same for `tokens` [1, sequences] in a pool.
    pub async fn decode_pages(
        &self,
        tokens: Tensor,
        pool: &mut KvCache,
        visit: Visit,
    ) -> Result<Tensor> {
        self.call([tokens, visit.positions], pool, vec![visit.rows, visit.table], &[]).await
    }

    async fn call(
        &self,
        first: [Tensor; 2],
        cache: &mut KvCache,
        last: Vec<Tensor>,
        scalars: &[Scalar],
    ) -> Result<Tensor> {
        let inputs = first.into_iter().chain(cache.take_tensors()).chain(last).collect();
        let known = self.idle().pop();
        let mut step = known.unwrap_or_else(|| {
            let network = self.network.clone();
            let step: Boxed = compile(Box::new(move |inputs: &[Tensor]| trace(&*network, inputs)));
            step.keeping(MAX_TRACES)
        });
        let results = step.call_with(inputs, scalars).await;
        self.idle().push(step);

        let mut results = results?.into_iter();
        let logits = results.next().expect("the logits come first");
        cache.put_tensors(results);
        Ok(logits)
    }
}

/// From the tokens, their positions and the cache's tensors to the logits and the cache's new tensors. The last two
/// inputs are the places of a lone cache, or the rows and the table of a visit.
fn trace(network: &dyn Network, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (tokens, positions) = (&inputs[0], &inputs[1]);
    let (stored, last @ [rows, table]) =
        inputs[2..].split_last_chunk().expect("two inputs follow the cache");
    let is_alone = table.ndim() == 0;
    let mut cache = KvCache::traced(stored, is_alone.then_some(last));
    let visit = Visit {
        positions: positions.clone(),
        rows: rows.clone(),
        table: table.clone(),
        counts: vec![1; positions.numel()],
    };
    let past = if is_alone { Past::Cache(&mut cache) } else { Past::Pages(&mut cache, &visit) };
    let devices: Vec<Device> = vec![tokens.device().clone(); stored.len()];
    let hidden = Pass::at(past, positions.clone()).run(network, tokens, &devices)?;
    Ok([network.logits(&hidden.select(0, 0)?)?].into_iter().chain(cache.take_tensors()).collect())
}
