//! What a device remembers for the ops that are called next: their precision, and its random generator.

use super::Device;
use crate::{
    DType, MatmulPrecision, RngState,
    base::{atomically, lock},
};

impl Device {
    /// PyTorch's `set_float32_matmul_precision`. It holds for the products that are called from now
    /// on, whenever they run.
    pub fn set_matmul_precision(&self, precision: MatmulPrecision) {
        *lock(&self.0.precision) = precision;
    }

    /// What was last set.
    pub fn matmul_precision(&self) -> MatmulPrecision {
        *lock(&self.0.precision)
    }

    /// The dtype in which a model with weights of this one should keep its keys and values: bf16 if the
    /// [precision](Self::set_matmul_precision) allows that and this device gains by it, and otherwise f32.
    pub fn cache_dtype(&self, weights: DType) -> DType {
        let allows = self.matmul_precision().of([DType::F32, weights]) == MatmulPrecision::Medium;
        let target = self.target();
        let gains =
            target.has_fast_workgroups || (target.multiplies_bytes && weights.blocks().is_some());
        if allows && gains { DType::BF16 } else { DType::F32 }
    }

    /// Restarts the generator behind this device's random ops and initialisers.
    pub fn manual_seed(&self, seed: u64) {
        self.set_rng_state(RngState { seed, draws: 0 });
    }

    /// Where the generator stands.
    pub fn rng_state(&self) -> RngState {
        atomically(|| *lock(&self.0.random))
    }

    /// Puts the generator back to where it stood.
    pub fn set_rng_state(&self, state: RngState) {
        atomically(|| *lock(&self.0.random) = state);
    }

    /// Runs `draw` with the generator at `state`, and then puts it back. No other thread draws
    /// meanwhile, so `draw` should only call ops.
    pub fn with_rng_state<T>(&self, state: RngState, draw: impl FnOnce() -> T) -> T {
        atomically(|| {
            let before = std::mem::replace(&mut *lock(&self.0.random), state);
            let drawn = draw();
            self.set_rng_state(before);
            drawn
        })
    }

    pub(crate) fn next_random_key(&self) -> u64 {
        atomically(|| lock(&self.0.random).next_u64())
    }
}
