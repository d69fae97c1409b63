//! PiSSA and OLoRA start an adapter by moving a part of each weight into it. That part has a low
//! rank, so it is taken off by more components, and the model's weights stay as they are.

use super::{
    Adapter,
    subspace::{orthonormal, principal},
};
use crate::{DType, Device, MatmulPrecision, Result, Tensor, models::weights::Adaptable};

#[derive(Clone, Copy)]
pub(super) enum Start {
    /// PiSSA takes the largest terms of the weight's singular value decomposition.
    Principal,
    /// OLoRA takes the first terms of its QR decomposition, times the adapter's scale.
    FirstColumns,
}

impl Adapter {
    /// A layer's two matrices, with the components that take off what the start has moved.
    pub(super) async fn less_start(
        &self,
        start: Start,
        layer: &Adaptable,
        [down, up]: [Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], (rank, scale)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        let refuse = |problem: &str| {
            let start = &self.settings.json["init_lora_weights"];
            self.refusal(format!(
                "init_lora_weights = {start} cannot be worked out for {}, since {problem}; have \
                 PEFT convert it to plain LoRA, or merge it into the model",
                layer.name
            ))
        };
        if rank == 0 || rank > outputs.min(inputs) {
            return Err(refuse("its rank does not fit"));
        }
        let device = layer.weight.device();
        let weight = match device.matmul_precision() {
            MatmulPrecision::Auto | MatmulPrecision::Highest => {
                layer.weight.to_dtype(DType::F32)?
            }
            _ => layer.weight.to(&Device::cpu())?.to_dtype(DType::F32)?,
        };
        let turned = weight.transpose(0, 1)?;
        let undetermined = || refuse("its weight does not determine that part");
        // The part is the weight's projection on a few directions among its outputs, or its inputs.
        let on_outputs = |basis: Tensor| Result::<_>::Ok([basis.matmul(&weight)?, basis]);
        let on_inputs = |basis: Tensor| Result::<_>::Ok([basis.clone(), basis.matmul(&turned)?]);
        let ([moved_down, moved_up], share) = match start {
            // Singular values lie so close that a little rounding would change which are the largest.
            Start::Principal if matches!(layer.weight.dtype(), DType::Quantised(_)) => {
                return Err(refuse("its weight is quantised"));
            }
            Start::Principal if outputs <= inputs => (
                on_outputs(principal(&weight, rank).await?.ok_or_else(undetermined)?)?,
                1.0 / scale,
            ),
            Start::Principal => {
                (on_inputs(principal(&turned, rank).await?.ok_or_else(undetermined)?)?, 1.0 / scale)
            }
            Start::FirstColumns => {
                let basis = orthonormal(turned.narrow(0, 0, rank)?).await?;
                let found = basis.square()?.sum([0, 1], false)?.item::<f32>().await?;
                let is_whole = found > rank as f32 - 0.5;
                (on_outputs(is_whole.then_some(basis).ok_or_else(undetermined)?)?, 1.0)
            }
        };
        let joined = |own: Tensor, more: Tensor, dim| {
            Tensor::cat(&[own.to_dtype(DType::F32)?, more.to(device)?], dim)
        };
        Ok([joined(down, moved_down.mul(-share)?, 0)?, joined(up, moved_up.transpose(0, 1)?, 1)?])
    }
}
