//! Adds up the gradients that reach one tensor.

use crate::{
    Result, Tensor,
    base::sort_by_number,
    tensor::{Span, tape::Step},
};

#[derive(Default)]
pub(super) struct Sum {
    whole: Option<Tensor>,
    /// Kept apart, so that splitting a tensor n ways does not cost n whole gradients.
    parts: Vec<(Span, Tensor)>,
}

impl Sum {
    pub fn add(&mut self, step: &Step, grad: &Tensor) -> Result<()> {
        debug_assert_eq!(grad.shape(), &step.shape[..]);
        let grad = if crate::tensor::tape::is_recording() { grad.clone() } else { grad.detach() };
        let grad = if step.dtype.is_complex() { grad } else { grad.real()? };
        self.whole = Some(match self.whole.take() {
            Some(before) => before.add(grad)?,
            None => grad,
        });
        Ok(())
    }

    pub fn add_part(&mut self, span: Span, grad: Tensor) {
        self.parts.push((span, grad));
    }

    pub fn finish(mut self, step: &Step) -> Result<Tensor> {
        let mut parts = std::mem::take(&mut self.parts);
        sort_by_number(&mut parts, |(span, _)| (span.axis as u128) << 64 | span.start as u128);
        for apart in parts.chunk_by(|(before, _), (after, _)| before.ends_before(*after)) {
            self.add(step, &Tensor::from_parts(&step.shape, apart)?)?;
        }
        self.whole.expect("something was added").to_dtype(step.dtype)
    }
}
