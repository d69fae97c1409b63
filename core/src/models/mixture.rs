//! Whether a model's experts stay on its devices, or are paged by use.

use std::sync::OnceLock;

use super::{KvCache, LanguageModel, placement::room_in, store::Store};
use crate::{Device, DeviceKind, nn::Experts};

/// How a pass gets at the experts.
#[derive(Clone, Default)]
pub(super) struct ExpertUse {
    pub is_paged: bool,
    /// It computes an expert that is not resident, for at most so many tokens.
    pub helper: Option<(Device, usize)>,
}

/// What decides that.
pub(super) struct Mixture {
    layers: Vec<Experts>,
    /// The bytes of all weights, on each device.
    loads: Vec<(Device, u64)>,
    is_mapped: OnceLock<bool>,
}

impl Mixture {
    /// That of a model which was built on this store.
    pub fn of(store: &Store) -> Option<Self> {
        let (layers, mut loads) = (store.experts.take(), Vec::<(Device, u64)>::new());
        for weight in store.loaded().filter(|_| !layers.is_empty()) {
            let bytes = weight.dtype().bytes(weight.numel());
            match loads.iter_mut().find(|it| it.0 == *weight.device()) {
                Some(load) => load.1 += bytes,
                None => loads.push((weight.device().clone(), bytes)),
            }
        }
        (!layers.is_empty()).then_some(Self { layers, loads, is_mapped: OnceLock::new() })
    }

    fn is_paged(&self, cache: Option<&KvCache>) -> bool {
        self.loads.iter().any(|(device, weights)| {
            let own = cache.iter().flat_map(|it| it.tensors()).filter(|it| it.device() == device);
            let bytes = weights + own.map(|it| it.dtype().bytes(it.numel())).sum::<u64>();
            // The CPU would have to copy experts that lie apart into one tensor.
            let needs_copy =
                || !*self.is_mapped.get_or_init(|| self.layers.iter().all(Experts::is_mapped));
            device.stats().budget.is_some_and(|it| bytes > room_in(it))
                || (device.info().kind == DeviceKind::Cpu && needs_copy())
        })
    }
}

impl LanguageModel {
    /// The same model, with another device that computes those experts which are paged by use and not resident, if at most
    /// `tokens` go to one. That pays where the CPU reads weights faster than they cross the bus. The experts that are chosen
    /// most still come to the model's own device.
    #[must_use]
    pub fn with_expert_helper(self, helper: &Device, tokens: usize) -> Self {
        Self { expert_helper: Some((helper.clone(), tokens)), ..self }
    }

    /// If it is a mixture of experts: the bytes of all of those, and the share of them that a token takes.
    pub fn expert_bytes(&self) -> Option<(u64, f64)> {
        let bytes =
            |name: &String| self.weights().get(name).map_or(0, |it| it.dtype().bytes(it.numel()));
        self.architecture.mixture.as_ref()?;
        Some((self.layout.of_experts.iter().map(bytes).sum(), self.layout.chosen_share))
    }

    pub(super) fn expert_use(&self, cache: Option<&KvCache>) -> ExpertUse {
        let is_paged = self.architecture.mixture.as_ref().is_some_and(|it| it.is_paged(cache));
        ExpertUse { is_paged, helper: self.expert_helper.clone() }
    }

    /// Whether its decode step is compiled, for which it must be on one device, and read nothing back.
    pub(super) fn replays(&self, cache: &KvCache) -> bool {
        self.block_devices.iter().all(|it| *it == self.device)
            && !self.expert_use(Some(cache)).is_paged
    }
}
