//! The decode step, which takes one token for each sequence. It is compiled, so a warm one is a replay.

use std::{
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{KvCache, Pass, architecture::Network};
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

    /// The logits [sequences, vocabulary] after `tokens` [1, sequences]. The caches have room for them,
    /// and are on their device. If it fails, they are of no more use.
    pub async fn decode(&self, tokens: Tensor, caches: &mut [&mut KvCache]) -> Result<Tensor> {
        let places = caches.iter().flat_map(|it| it.places());
        let places: Vec<_> = places.map(|it| Scalar::from(it as i32)).collect();
        let lengths = caches.iter().map(|it| it.len() as i32).collect();
        let positions = Tensor::from_vec(lengths, caches.len(), tokens.device())?;
        let mut inputs = vec![tokens, positions];
        inputs.extend(caches.iter_mut().flat_map(|it| it.take_tensors()));

        let known = self.idle().pop();
        let mut step = known.unwrap_or_else(|| {
            let network = self.network.clone();
            let step: Boxed = compile(Box::new(move |inputs: &[Tensor]| trace(&*network, inputs)));
            step.keeping(MAX_TRACES)
        });
        let results = step.call_with(inputs, &places).await;
        self.idle().push(step);

        let mut results = results?.into_iter();
        let logits = results.next().expect("the logits come first");
        let layers = results.len() / caches.len();
        for cache in caches {
            cache.put_tensors(results.by_ref().take(layers));
            cache.advance(1);
        }
        Ok(logits)
    }
}

/// From the tokens, their positions, the caches' tensors and their places to the logits and the
/// caches' new tensors.
fn trace(network: &dyn Network, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (tokens, positions, layers) = (&inputs[0], &inputs[1], network.dimensions().layers);
    let (stored, places) = inputs[2..].split_at(layers * positions.numel());
    let caches = stored.chunks(layers).zip(places.as_chunks().0);
    let mut caches: Vec<_> = caches.map(|(tensors, at)| KvCache::traced(tensors, at)).collect();

    let pass = Pass::at(caches.iter_mut().map(|it| (Some(it), 1)).collect(), positions.clone());
    let devices: Vec<Device> = vec![tokens.device().clone(); layers];
    let logits = network.logits(&pass.run(network, tokens, &devices)?.select(0, 0)?)?;
    Ok([logits].into_iter().chain(caches.iter_mut().flat_map(KvCache::take_tensors)).collect())
}
