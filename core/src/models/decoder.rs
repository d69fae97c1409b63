//! The decode step, which takes one token for each sequence. It is compiled, so a warm one is a replay.

use std::{
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{
    KvCache, Pass,
    architecture::Network,
    cache::{Lane, Plan},
    mixture::{ExpertUse, Mixture},
    pool::Visit,
};
use crate::{Compiled, Device, Result, Scalar, Shareable, Tensor, compile};

/// Each size of cache and of batch has one. A server goes through all sizes of batch, but a paged program is large.
const MAX_TRACES: usize = 32;

pub(super) trait Function: FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Shareable {}
impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Shareable> Function for F {}

pub(super) type Boxed = Compiled<Box<dyn Function>>;

/// The positions that a step is good for, where the shapes of its inputs do not say.
type Reach = Option<usize>;

/// A network, with the decode steps that were compiled for it. All its generators share them.
pub(super) struct Decoder {
    network: Arc<dyn Network>,
    pub plan: Arc<Plan>,
    pub mixture: Option<Mixture>,
    /// Those that no call is using, each with its reach. Several threads may decode at once.
    idle: Mutex<Vec<(Reach, Boxed)>>,
}

impl Deref for Decoder {
    type Target = dyn Network;

    fn deref(&self) -> &Self::Target {
        &*self.network
    }
}

impl Decoder {
    pub fn new(network: Arc<dyn Network>, mixture: Option<Mixture>) -> Result<Self> {
        Ok(Self { plan: Arc::new(network.plan()?), network, mixture, idle: Mutex::default() })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Reach, Boxed)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The logits [1, vocabulary] after `token` [1, 1]. The cache has room for it, and is on its device.
    /// If it fails, the cache is of no more use.
    pub async fn decode(&self, token: Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let places: Vec<_> = cache.places().into_iter().map(|it| Scalar::from(it as i32)).collect();
        let reach = (!self.plan.has(Lane::Whole)).then(|| cache.reach(1).next_power_of_two());
        let position = Tensor::from_vec(vec![cache.len() as i32], 1, token.device())?;
        let logits = self.call([token, position], cache, Vec::new(), &places, reach).await?;
        cache.passed(1);
        Ok(logits)
    }

    /// The same for `tokens` [1, sequences] in a pool.
    pub async fn decode_pages(
        &self,
        tokens: Tensor,
        pool: &mut KvCache,
        visit: Visit,
    ) -> Result<Tensor> {
        let last = visit.rows.into_iter().chain(visit.tables).flatten().collect();
        self.call([tokens, visit.positions], pool, last, &[], None).await
    }

    async fn call(
        &self,
        first: [Tensor; 2],
        cache: &mut KvCache,
        last: Vec<Tensor>,
        scalars: &[Scalar],
        reach: Reach,
    ) -> Result<Tensor> {
        let inputs = first.into_iter().chain(cache.take_tensors()).chain(last).collect();
        let known = {
            let mut idle = self.idle();
            idle.iter().rposition(|it| it.0 == reach).map(|at| idle.remove(at).1)
        };
        let mut step = known.unwrap_or_else(|| {
            let (network, plan) = (self.network.clone(), self.plan.clone());
            let step: Boxed =
                compile(Box::new(move |inputs: &[Tensor]| trace(&*network, &plan, reach, inputs)));
            step.keeping(MAX_TRACES)
        });
        let results = step.call_with(inputs, scalars).await;
        self.idle().push((reach, step));

        let mut results = results?.into_iter();
        let logits = results.next().expect("the logits come first");
        cache.put_tensors(results);
        Ok(logits)
    }
}

/// From the tokens, their positions and the cache's tensors to the logits and the cache's new tensors. The last
/// inputs are the places of a lone cache, or the rows and the tables of a visit.
fn trace(
    network: &dyn Network,
    plan: &Arc<Plan>,
    reach: Reach,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let (tokens, positions, (stored, last)) =
        (&inputs[0], inputs[1].clone(), inputs[2..].split_at(plan.parts.len()));
    let devices: Vec<Device> = vec![tokens.device().clone(); plan.blocks.len()];
    let is_alone = last.iter().all(|it| it.ndim() == 0);
    let mut cache = KvCache::traced(plan, stored, if is_alone { last } else { &[] });
    let hidden = if is_alone {
        let reach = reach.unwrap_or(cache.reach(1));
        Pass::traced(&mut cache, positions, reach).run(network, tokens, &devices)?
    } else {
        let mut last = last.iter().cloned();
        let mut next = |lane| plan.has(lane).then(|| last.next()).flatten();
        let (rows, tables) = (Lane::ALL.map(&mut next), [Lane::Whole, Lane::Window].map(next));
        let visit =
            Visit { counts: vec![1; positions.numel()], positions, rows, tables, are_long: None };
        Pass::visiting(&mut cache, &visit, ExpertUse::default()).run(network, tokens, &devices)?
    };
    Ok([network.logits(&hidden.select(0, 0)?)?].into_iter().chain(cache.take_tensors()).collect())
}
