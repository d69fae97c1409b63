//! LoRA on the stacked weights of experts, which PEFT reaches through `target_parameters`.

use std::collections::BTreeMap;

use super::{
    Adapter,
    kind::{Kind, LORA},
    name_of,
};
use crate::{
    Result, Tensor,
    models::ExpertSizes,
    nn::{LowRank, Parameter, StackedLinear},
};

const STACKS: [&str; 2] = ["gate_up_proj", "down_proj"];

impl Adapter {
    /// Takes out its tensors for these layers of experts, under the names of their stacks. PEFT wraps the layer once
    /// for each stack, and the name of a tensor says only how deep that is.
    pub(super) fn take_experts(&mut self, layers: &[String]) -> BTreeMap<String, Tensor> {
        let mut taken = BTreeMap::new();
        for layer in layers.iter().filter(|_| self.settings.kind == Kind::Lora) {
            let stacks = STACKS.iter().rev().map(|it| format!("{layer}.{it}"));
            for (stack, depth) in
                stacks.filter(|it| self.settings.targets_parameter(it)).zip(["", "base_layer."])
            {
                for part in LORA {
                    let tensor = self.tensors.remove(&name_of(layer, &format!("{depth}{part}")));
                    taken.extend(tensor.map(|it| (name_of(&stack, part), it)));
                }
            }
        }
        taken
    }

    /// `is_transposed` says that transformers has these experts as [inputs, outputs].
    pub fn expert_changes(
        &self,
        layer: &str,
        sizes: ExpertSizes,
        is_transposed: bool,
    ) -> Result<[Option<LowRank>; 2]> {
        let ExpertSizes { count, width, inner, .. } = sizes;
        let change = |stack: &str, outputs: usize, inputs: usize| -> Result<_> {
            let name = format!("{layer}.{stack}");
            let ((rank, scale), [a, b]) = (
                self.settings.rank_and_scale_of(&name),
                LORA.map(|it| self.tensors.get(&name_of(&name, it))),
            );
            if a.is_none() && b.is_none() {
                return Ok(None);
            }
            // Before version 0.19, PEFT took all stacks to be transposed, so that the two matrices changed roles.
            let are_swapped = if inputs == outputs {
                !is_transposed && self.is_older_than(19)
            } else {
                a.is_some_and(|it| it.shape().last() == Some(&outputs))
            };
            let [columns, rows] = if are_swapped { [outputs, inputs] } else { [inputs, outputs] };
            let fitting = a.zip(b).filter(|(a, b)| {
                a.shape() == [count * rank, columns] && b.shape() == [rows, rank * count]
            });
            let (a, b) = fitting.ok_or_else(|| {
                self.refusal(format!("its matrices for {name} are not of rank {rank} for {count} experts; check that the adapter was trained for this model"))
            })?;
            let (a, b) = (
                a.unflatten(0, [count, rank])?,
                b.unflatten(1, [rank, count])?.permute([2, 0, 1])?,
            );
            let [down, up] = match are_swapped {
                true => {
                    [b, a].map(|it| StackedLinear::transposed(vec![Parameter::constant(it)], None))
                }
                false => [a, b].map(|it| StackedLinear::new(vec![Parameter::constant(it)], None)),
            };
            Ok(Some(LowRank { down: down?, up: up?, scale }))
        };
        Ok([change(STACKS[0], 2 * inner, width)?, change(STACKS[1], width, inner)?])
    }

    /// Whether a PEFT before this minor version wrote it.
    fn is_older_than(&self, minor: u32) -> bool {
        let version = self.settings.json["peft_version"].as_str().unwrap_or("0.0");
        version
            .strip_prefix("0.")
            .and_then(|it| it.split('.').next()?.parse::<u32>().ok())
            .is_some_and(|it| it < minor)
    }
}
