//! Custom ops that coracle itself defines. Each is made once on a thread, so that its programs are cached.

use std::{cell::RefCell, fmt::Debug};

use rustc_hash::FxHashMap;

use super::{CustomOp, Tensor};
use crate::{DeviceKind, Result};

/// The WGSL of a file in `shaders/wgsl/dense`, which a build for the CPU alone lacks.
macro_rules! dense_wgsl {
    ($name:ident) => {{
        #[cfg(feature = "gpu")]
        let text = coracle_shaders::dense::$name;
        #[cfg(not(feature = "gpu"))]
        let text = "";
        text
    }};
}
pub(crate) use dense_wgsl;

/// Applies the op that `key` stands for.
pub(crate) fn apply(
    key: &dyn Debug,
    inputs: &[&Tensor],
    make: &dyn Fn() -> CustomOp,
) -> Result<Tensor> {
    thread_local!(static OPS: RefCell<FxHashMap<String, CustomOp>> = RefCell::default());
    let op = OPS.with_borrow_mut(|all| all.entry(format!("{key:?}")).or_insert_with(make).clone());
    crate::autograd::no_grad(|| op.apply(inputs))
}

impl Tensor {
    pub(crate) fn is_on_cpu(&self) -> bool {
        self.device().info().kind == DeviceKind::Cpu
    }

    /// Whether the budget has room for an item of so many of its elements, which cannot be split.
    pub(crate) fn has_room_for(&self, elements: usize) -> bool {
        self.dtype().bytes(elements) <= self.device().target().max_whole_bytes
    }
}
