//! The weights of a model, with its adapter worked into them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Change, apply::place_of};
use crate::{
    DType, Result, Tensor,
    formats::{SafeTensors, Sink},
    models::{LanguageModel, config::refusal_of, multimodal, weights::Adaptable},
};

/// A model as plain weights. Each is computed only when it is written, and dropped afterwards.
pub struct Merged {
    pub(in crate::models) model: LanguageModel,
    pub(in crate::models) config: Value,
    pub(in crate::models) weights: BTreeMap<String, Tensor>,
}

impl LanguageModel {
    /// Works its adapter into its weights, if it has one. They keep their dtypes unless `dtype` names
    /// one. Quantised weights become f16.
    pub fn merged(&self, dtype: Option<DType>) -> Result<Merged> {
        let refuse = |problem: &str| refusal_of(&self.blueprint.name, problem);
        if self.layout.is_foreign {
            return Err(refuse(
                "it has weights in a form that transformers lacks; export its 16-bit safetensors",
            ));
        }
        let stored = |it: &Tensor| {
            dtype.unwrap_or(if matches!(it.dtype(), DType::Quantised(_)) {
                DType::F16
            } else {
                it.dtype()
            })
        };
        let (mut config, mut weights) = (self.blueprint.json.clone(), self.weights().clone());
        let (mut changed, mut is_untied) = (BTreeMap::new(), false);
        if let Some(adapter) = &self.adapter {
            if self.has_invocation() {
                return Err(adapter.refusal(
                    "an activated LoRA changes only some tokens, so it cannot be merged",
                ));
            }
            if self
                .layout
                .mixtures
                .iter()
                .any(|it| adapter.tensors.keys().any(|name| name.contains(&format!("{it}."))))
            {
                return Err(adapter
                    .refusal("it changes the experts of a mixture, and those cannot be merged"));
            }
            let ends = [&self.layout.embedding, &self.layout.head];
            // It may have brought an end of its own.
            let own =
                ends.map(|it| place_of(&format!("{it}.weight"), &weights).map(|it| &weights[&it]));
            is_untied = adapter.is_built_in
                && matches!(own, [Some(first), Some(second)] if !first.is(second));
            let layers = self.rebuilt(weights.clone(), None)?.1;
            let changes = layers.iter().map(|it| adapter.change(it)).collect::<Result<Vec<_>>>()?;
            is_untied |= layers
                .iter()
                .zip(&changes)
                .any(|(it, change)| change.is_some() && ends.contains(&&it.name));
            for (layer, change) in layers.iter().zip(changes) {
                let [weight, bias] = ["weight", "bias"].map(|it| format!("{}.{it}", layer.name));
                let place = place_of(&weight, &weights).unwrap_or(weight);
                let as_stored =
                    |it: Tensor| if layer.is_transposed { it.transpose(0, 1) } else { Ok(it) };
                let Some(change) = change else {
                    // A tied end needs a tensor of its own once the other has changed.
                    if is_untied && ends.contains(&&layer.name) {
                        changed.insert(
                            place,
                            as_stored(layer.weight.clone())?.to_dtype(stored(&layer.weight))?,
                        );
                    }
                    continue;
                };
                changed.insert(
                    place,
                    as_stored(change.merged_weight(layer)?)?.to_dtype(stored(&layer.weight))?,
                );
                match place_of(&bias, &weights) {
                    Some(place) => {
                        let (old, zeros) = (
                            &weights[&place],
                            Tensor::zeros(
                                [1, layer.shape()[1]],
                                DType::F32,
                                layer.weight.device(),
                            )?,
                        );
                        changed.insert(
                            place,
                            change
                                .linear(&zeros, &layer.weight, Some(old))?
                                .squeeze(0)?
                                .to_dtype(stored(old))?,
                        );
                    }
                    None if change.adds_bias() => {
                        return Err(adapter.refusal(format!(
                            "it adds a bias to {}, which has no place for one",
                            layer.name
                        )));
                    }
                    None => {}
                }
            }
        }
        weights.extend(self.set_aside.iter().map(|(name, it)| (name.clone(), it.clone())));
        for weight in weights.values_mut().filter(|it| it.dtype().is_float()) {
            *weight = weight.to_dtype(stored(weight))?;
        }
        weights.extend(changed);

        let largest = weights.values().max_by_key(|it| it.numel()).map(Tensor::dtype);
        let name = match largest {
            Some(DType::F16) => "float16",
            Some(DType::BF16) => "bfloat16",
            _ => "float32",
        };
        describe(&mut config, name, is_untied);
        Ok(Merged { model: self.clone(), config, weights })
    }
}

/// Has a config.json say how its weights are now stored.
pub(in crate::models) fn describe(config: &mut Value, dtype: &str, is_untied: bool) {
    let change = |part: &mut Value| {
        for key in ["dtype", "torch_dtype"] {
            part.get_mut(key).into_iter().for_each(|it| *it = json!(dtype));
        }
        if is_untied {
            part["tie_word_embeddings"] = json!(false);
        }
    };
    change(config);
    change(multimodal::text_config_mut(config));
    config.sort_all_objects();
}

impl Change {
    /// The changed weight in f32, as [outputs, inputs].
    fn merged_weight(&self, layer: &Adaptable) -> Result<Tensor> {
        let (weight, inputs) = (layer.weight.to_dtype(DType::F32)?, layer.shape()[1]);
        match self {
            Self::LowRank(change) => change.added_to(&weight),
            // Each row of the result is what the layer makes of one input alone.
            _ if layer.is_embedding => self
                .embedding(&Tensor::arange(inputs, weight.device())?, weight.transpose(0, 1)?)?
                .transpose(0, 1),
            _ => self
                .linear(&Tensor::eye(inputs, DType::F32, weight.device())?, &weight, None)?
                .transpose(0, 1),
        }
    }
}

impl Merged {
    /// The text of its config.json.
    pub fn config(&self) -> String {
        format!("{:#}\n", self.config)
    }

    /// Hands its model.safetensors to `sink`.
    pub async fn write_safetensors(self, sink: &mut Sink<'_>) -> Result<()> {
        let (names, tensors): (Vec<_>, Vec<_>) = self.weights.into_iter().unzip();
        let named = names.iter().map(String::as_str).zip(tensors).collect();
        SafeTensors::write_and_drop(named, &[("format".into(), "pt".into())].into(), sink).await
    }
}
