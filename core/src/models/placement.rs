//! Which device holds which part of a language model.

use std::collections::BTreeMap;

use super::{LanguageModel, cache::CHUNK};
use crate::{ByteSize, DType, Device, DeviceKind, Result, Tensor, require};

/// The block that a weight, or an adapter's tensor, belongs to.
pub(super) fn block_of(name: &str) -> Option<usize> {
    name.split('.').skip_while(|it| !["layers", "h", "blocks"].contains(it)).nth(1)?.parse().ok()
}

/// The bytes that it has for weights and caches.
fn room(device: &Device) -> u64 {
    let stats = device.stats();
    room_in(stats.budget.unwrap_or(u64::MAX).saturating_sub(stats.allocated))
}

pub(super) fn room_in(free: u64) -> u64 {
    let for_activations = (free / 8).min(ByteSize::mib(512).0);
    free - for_activations
}

/// For each part, its device. Each device but the last is filled before the next gets any block.
fn filling(parts: &[u64], mut rooms: Vec<u64>) -> Vec<usize> {
    let (last, mut first) = (rooms.len() - 1, 0);
    let place = |(part, &bytes): (usize, &u64)| {
        let at = (first..last).find(|&it| rooms[it] >= bytes).unwrap_or(last);
        rooms[at] = rooms[at].saturating_sub(bytes);
        first = if part == 0 { 0 } else { at };
        at
    };
    parts.iter().enumerate().map(place).collect()
}

/// For each part, its device, so that all are about equally full, and each has a block if there are enough.
fn sharing(parts: &[u64], rooms: &[u64]) -> Vec<usize> {
    let shares = |sizes: &[u64], along: f64| {
        let (total, mut before) = (sizes.iter().map(|&it| it as f64).sum::<f64>().max(1.0), 0.0);
        let share = |&size: &u64| {
            before += size as f64;
            (before - (1.0 - along) * size as f64) / total
        };
        sizes.iter().map(share).collect::<Vec<_>>()
    };
    let ends = shares(rooms, 1.0);
    let place = |middle: f64| ends.iter().position(|&end| middle < end).unwrap_or(rooms.len() - 1);
    let mut places: Vec<_> = shares(parts, 0.5).into_iter().map(place).collect();
    places.iter_mut().take(2).for_each(|it| *it = 0);
    for at in 2..places.len() {
        let leaves_none_out = rooms.len().saturating_sub(places.len() - at);
        places[at] = places[at]
            .max(leaves_none_out)
            .clamp(places[at - 1], places[at - 1] + 1)
            .min(rooms.len() - 1);
    }
    places
}

impl LanguageModel {
    /// The same model with its blocks spread over devices, in their order. No weight is copied.
    ///
    /// GPUs get shares in proportion to what is free of their budgets, and each pages if it must. If
    /// the CPU follows them, they take only what fits, with a cache of `tokens`, and it computes the
    /// rest. The embedding and the head stay together, on the new model's [`device`](Self::device).
    pub fn split(&self, devices: &[Device], tokens: usize) -> Result<Self> {
        self.split_by(devices, tokens, |weight| weight.dtype().bytes(weight.numel()))
    }

    /// A [`split`](Self::split) with room for each weight in f32, its gradient and Adam's two averages.
    pub fn split_for_training(&self, devices: &[Device]) -> Result<Self> {
        self.split_by(devices, 0, |weight| 4 * DType::F32.bytes(weight.numel()))
    }

    fn split_by(
        &self,
        devices: &[Device],
        tokens: usize,
        cost: fn(&Tensor) -> u64,
    ) -> Result<Self> {
        require!(!devices.is_empty(), "split", "the list of devices is empty");
        let (size, mut parts) = (&self.dimensions, vec![0; 1 + self.dimensions.layers]);
        for (name, weight) in self.weights() {
            let part = block_of(name).filter(|&it| it < size.layers).map_or(0, |it| it + 1);
            parts[part] += cost(weight);
        }
        let plan = &self.architecture.plan;
        for part in plan.parts.iter().filter(|_| tokens > 0) {
            let in_window = tokens.min(plan.window.unwrap_or(0).saturating_add(CHUNK));
            let rows = [tokens, in_window]
                .get(part.lane as usize)
                .map_or(1, |&it| (it as u64).saturating_mul(2));
            let cache = DType::F32.bytes(part.shape.iter().product()).saturating_mul(rows);
            parts[1 + part.block] = parts[1 + part.block].saturating_add(cache);
        }

        let rooms: Vec<_> = devices.iter().map(room).collect();
        let is_cpu = |at: usize| devices[at].info().kind == DeviceKind::Cpu;
        let overflows = is_cpu(devices.len() - 1) && !is_cpu(0);
        let places = if overflows { filling(&parts, rooms) } else { sharing(&parts, &rooms) };
        let blocks = places[1..].iter().map(|&at| devices[at].clone()).collect();
        let moved =
            Self { device: devices[places[0]].clone(), block_devices: blocks, ..self.clone() };
        let mut adapter = self.adapter.as_deref().cloned();
        if let Some(adapter) = &mut adapter {
            adapter.tensors = moved.placed(&adapter.tensors)?;
        }
        Ok(Self {
            identity: self.identity.clone(),
            ..moved.rebuilt(moved.placed(self.weights())?, adapter)?.0
        })
    }

    /// Whether the two differ only in their devices.
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) fn is_split_of(&self, other: &Self) -> bool {
        std::sync::Arc::ptr_eq(&self.identity, &other.identity)
    }

    /// The device of each of its blocks.
    pub fn block_devices(&self) -> &[Device] {
        &self.block_devices
    }

    /// Each tensor on the device of its part of the model.
    pub(super) fn placed(
        &self,
        named: &BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let mut placed = BTreeMap::new();
        for (name, tensor) in named {
            let block = block_of(name).and_then(|block| self.block_devices.get(block));
            placed.insert(name.clone(), tensor.to(block.unwrap_or(self.device()))?);
        }
        Ok(placed)
    }
}
