//! Mixed precision: products in 16 bits, from weights that stay f32.

use std::cell::{Cell, RefCell};

use super::{Tensor, WeakTensor};
use crate::{
    DType, Result,
    base::{IS_NATIVE, require},
};

/// A layer's input is cast again after at most so many other casts: those of a few weights, and of an adapter's.
const REMEMBERED_CASTS: usize = 8;

thread_local! {
    static IS_EXACT: Cell<bool> = const { Cell::new(false) };
    static NARROW: Cell<Option<DType>> = const { Cell::new(None) };
    /// The latest casts, each after the id of the node that it is all of. Layers with one input then save one copy of it.
    static CASTS: RefCell<Vec<(u64, WeakTensor)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` so that on this thread matrix products, convolutions and attention take their f32 operands as
/// `dtype`, which is f16 or bf16, and give that. Losses and softmax give f32. With f32 it is off.
///
/// The casts are recorded, so parameters and their gradients stay f32. Call `backward` outside, and
/// with f16 use a [`GradScaler`](crate::optim::GradScaler).
pub fn autocast<T>(dtype: DType, work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Restore(Option<DType>);
    impl Drop for Restore {
        fn drop(&mut self) {
            NARROW.set(self.0);
            CASTS.take();
        }
    }
    let is_known = matches!(dtype, DType::F16 | DType::BF16 | DType::F32);
    require!(is_known, "autocast", "it takes f16, bf16 or f32, not {dtype}");
    let _restore = Restore(NARROW.replace((dtype != DType::F32).then_some(dtype)));
    work()
}

/// Runs `work` with products in full f32, whatever the device's precision and any [`autocast`].
#[cfg(feature = "linalg")]
pub(crate) fn exactly<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_EXACT.set(self.0);
        }
    }
    let _restore = Restore(IS_EXACT.replace(true));
    autocast(DType::F32, work)
}

pub(super) fn is_exact() -> bool {
    cfg!(feature = "linalg") && IS_EXACT.get()
}

/// The dtype of a product that would otherwise have `dtype`.
pub(crate) fn of_product(dtype: DType) -> DType {
    NARROW.get().filter(|_| dtype.widened() == DType::F32).unwrap_or(dtype)
}

impl Tensor {
    /// As the operand of a product.
    pub(super) fn as_factor(&self) -> Result<Self> {
        let dtype = if self.dtype() == DType::F32 { of_product(DType::F32) } else { self.dtype() };
        if !IS_NATIVE || dtype == self.dtype() || !self.0.view.layout.covers(self.node().len) {
            return self.to_dtype(dtype);
        }
        let source = self.node().id;
        let known = CASTS.with_borrow(|all| {
            all.iter().filter(|it| it.0 == source).find_map(|it| it.1.upgrade())
        });
        let cast = known
            .filter(|it| it.dtype() == dtype)
            .map_or_else(|| self.detach().to_dtype(dtype), Ok)?;
        CASTS.with_borrow_mut(|all| {
            all.insert(0, (source, cast.downgrade()));
            all.truncate(REMEMBERED_CASTS);
        });
        Ok(cast.reshaped(self.shape())?.record_stateless(&[self], |grad, _| grad.widened()))
    }

    /// As the operand of an op that needs the range of f32.
    pub(super) fn as_wide_operand(&self) -> Result<Self> {
        if NARROW.get().is_some() { self.widened() } else { Ok(self.clone()) }
    }
}
