//! Fits an adapter from a folder to a model.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};

use super::{
    Adapter, PREFIX, base,
    kind::{Kind, ROWS, SHARED, factors},
    name_of,
};
use crate::{
    Result, Tensor,
    formats::{Files, read_json},
    models::{
        LanguageModel,
        config::Warnings,
        generation::{self, token_ids},
        multimodal,
        placement::block_of,
        store::Layout,
        weights::Adaptable,
    },
};

/// The modules in which PEFT wraps a layer. They show in the names of tensors.
const WRAPPERS: [&str; 4] =
    [".base_layer.", ".modules_to_save.", ".token_adapter.", ".ln_tuning_layers."];
/// Some versions of PEFT store a layer's old weights beside those that they trained. VeLoRA's and
/// MonteCLoRA's own tensors serve only in training.
const UNUSED: [&str; 3] = [".original_module.", ".lora_velora_embed", ".lora_monteclora_sampler."];

/// Where a checkpoint has the tensor of this name. One that was saved without a head lacks the first
/// part of every name.
pub(super) fn place_of(name: &str, weights: &BTreeMap<String, Tensor>) -> Option<String> {
    let mut candidates = [name].into_iter().chain(name.split_once('.').map(|it| it.1));
    candidates.find(|it| weights.contains_key(*it)).map(Into::into)
}

impl LanguageModel {
    /// The same model with a LoRA adapter, from a folder such as PEFT and `coracle finetune` write.
    /// It takes the place of an earlier one. End tokens that the folder lists are added.
    ///
    /// An adapter that names another model as its base gives a [warning](Self::warnings).
    pub async fn with_adapter(&self, files: &dyn Files) -> Result<Self> {
        let adapter = Adapter::open(files, &self.device).await?;
        let mut model = self.clone();
        let base = adapter.settings.json["base_model_name_or_path"].as_str().unwrap_or_default();
        if !base::may_mean(base, &self.known_as) {
            let doubt = format!(
                "it was trained for {base:?}, and is applied to {:?}; unless those are one model, \
                 the replies will be wrong",
                self.known_as
            );
            model.warnings.add(files.name(), doubt);
        }
        // A browser that is offline may have cached the adapter without asking for these.
        match (files.open("tokenizer.json").await, files.open(generation::FILE).await) {
            (Err(error), _) | (_, Err(error)) => {
                let doubt = format!("its own tokenizer or end tokens may be left out: {error}");
                model.warnings.add(files.name(), doubt);
            }
            _ => {
                let settings: Value = read_json(files, generation::FILE).await?.unwrap_or_default();
                model = model.with_end_tokens(&token_ids(&settings["eos_token_id"]));
                let stops = generation::StopStrings::read(files, &settings["stop_strings"]).await?;
                let generation = Arc::make_mut(&mut model.generation);
                generation.stop_strings = stops.or(generation.stop_strings.take());
            }
        }
        model.fitted(adapter).await
    }

    /// With the adapter that lies beside the model's own files, which transformers applies too.
    pub(in crate::models) async fn with_own_adapter(self, files: &dyn Files) -> Result<Self> {
        let adapter = Adapter::open(files, &self.device).await?;
        self.fitted(adapter).await
    }

    async fn fitted(mut self, mut adapter: Adapter) -> Result<Self> {
        if let Some(earlier) = self.adapter.as_ref().filter(|it| it.is_built_in) {
            let problem = format!("{} has changed the model's weights; load it anew", earlier.name);
            return Err(adapter.refusal(problem));
        }
        let (mut json, mut weights) = (self.blueprint.json.clone(), self.weights().clone());
        let blocks = adapter.settings.stacked_blocks(self.dimensions.layers);
        if let Some(blocks) = blocks.map_err(|problem| adapter.refusal(problem))? {
            weights = restacked(&weights, multimodal::text_config_mut(&mut json), &blocks);
            self.block_devices = blocks.iter().map(|&it| self.block_devices[it].clone()).collect();
            (self.dimensions.layers, adapter.is_built_in) = (blocks.len(), true);
        }
        // PEFT has written its version since that change.
        if adapter.settings.has("use_cayley_neumann") && !adapter.settings.has("peft_version") {
            let doubt = "it is from before PEFT 0.18, which changed what use_cayley_neumann computes; \
                         it is applied as PEFT now would, so train it again";
            self.warnings.add(&adapter.name, doubt.to_owned());
        }
        let layout = self.layout.clone();
        adapter.keep_to_text(&layout);
        let of_experts = self.placed(&adapter.take_experts(&layout.mixtures))?;
        adapter.keep_tied_originals(&layout);
        adapter.unwrap_names();
        let saved: BTreeSet<_> = crate::models::maps::gathered(adapter.tensors.keys().cloned());
        if let Some(rows) = adapter.hand_over_weights(&mut weights, &layout)? {
            (self.dimensions.vocabulary, multimodal::text_config_mut(&mut json)["vocab_size"]) =
                (rows, json!(rows));
        }
        self.blueprint = Arc::new(self.blueprint.with_json(json)?);

        let weights = self.placed(&weights)?;
        let layers = self.rebuilt(weights.clone(), None)?.1;
        adapter.tensors = self.placed(&adapter.tensors)?;
        let tied_head = adapter.tie_factors(&layers, &layout)?;
        adapter.keep_to_targets(&layers, tied_head, &mut self.warnings)?;
        for layer in &layers {
            let shares_rows = layout.is_tied && layer.name == layout.head;
            let is_saved = saved.contains(&name_of(&layer.name, "weight"));
            adapter.prepare(layer, shares_rows.then_some(&layout.embedding[..]), is_saved).await?;
        }
        adapter.tensors.extend(of_experts);
        Ok(self.rebuilt(weights, Some(adapter))?.0)
    }
}

/// The weights of a model made of these blocks, which may repeat. It changes the config to match.
fn restacked(
    weights: &BTreeMap<String, Tensor>,
    json: &mut Value,
    blocks: &[usize],
) -> BTreeMap<String, Tensor> {
    let mut stacked = BTreeMap::new();
    for (name, tensor) in weights {
        let Some(old) = block_of(name) else {
            stacked.insert(name.clone(), tensor.clone());
            continue;
        };
        for new in (0..blocks.len()).filter(|&it| blocks[it] == old) {
            let name = name.replacen(&format!(".{old}."), &format!(".{new}."), 1);
            stacked.insert(name, tensor.clone());
        }
    }
    json["num_hidden_layers"] = json!(blocks.len());
    if json["layer_types"].is_array() {
        json["layer_types"] = blocks.iter().map(|&it| json["layer_types"][it].clone()).collect();
    }
    stacked
}

impl Adapter {
    /// Names its tensors as the model does, whether or not either is of a multimodal checkpoint. Those for other senses go.
    fn keep_to_text(&mut self, layout: &Layout) {
        let is_multimodal = |name: &str| name.starts_with(multimodal::BODY);
        for (whole, tensor) in std::mem::take(&mut self.tensors) {
            let Some(name) = whole.strip_prefix(PREFIX) else {
                self.tensors.insert(whole, tensor);
                continue;
            };
            if !multimodal::is_beside_text(name) {
                let name = multimodal::text_name(name).unwrap_or(name.into());
                let other = multimodal::other_name(&name)
                    .filter(|_| is_multimodal(&name) != is_multimodal(&layout.embedding));
                self.tensors.insert(format!("{PREFIX}{}", other.unwrap_or(name)), tensor);
            }
        }
    }

    /// Beside its copy of one end of a tied model, LN tuning saves the original, which the other end uses.
    fn keep_tied_originals(&mut self, Layout { embedding, head, is_tied, .. }: &Layout) {
        if self.settings.kind != Kind::Norms || !is_tied {
            return;
        }
        for (own, other) in [(embedding, head), (head, embedding)] {
            let original = self.tensors.remove(&name_of(own, "base_layer.weight"));
            if !self.tensors.contains_key(&name_of(other, "ln_tuning_layers.weight")) {
                self.tensors.extend(original.map(|it| (name_of(other, "weight"), it)));
            }
        }
    }

    fn unwrap_names(&mut self) {
        let plain = |name: String| WRAPPERS.iter().fold(name, |name, it| name.replace(it, "."));
        let named = std::mem::take(&mut self.tensors).into_iter();
        let trained = named.filter(|(name, _)| !UNUSED.iter().any(|it| name.contains(it)));
        self.tensors.extend(trained.map(|(name, tensor)| (plain(name), tensor)));
    }

    /// Moves the whole weights and biases that it has into the model. Gives the size of the
    /// vocabulary if it brings an embedding or a head, which may have been resized.
    fn hand_over_weights(
        &mut self,
        weights: &mut BTreeMap<String, Tensor>,
        layout: &Layout,
    ) -> Result<Option<usize>> {
        let (embedding, head) = (&layout.embedding[..], &layout.head[..]);
        let ends = [embedding, head].map(|layer| format!("{layer}.weight"));
        let places = ends.each_ref().map(|it| place_of(it, weights).unwrap_or(it.clone()));
        for name in weights.keys().filter_map(|it| it.strip_suffix(".weight")).chain([head]) {
            let end = format!(".{name}.weight");
            if self.settings.always_saves_whole(name)
                && !self.tensors.keys().any(|it| it.ends_with(&end))
            {
                return Err(
                    self.refusal(format!("it lacks {name}, which is in its modules_to_save"))
                );
            }
        }

        let mut new_ends = ends.each_ref().map(|it| self.tensors.remove(&format!("{PREFIX}{it}")));
        if layout.is_tied {
            // A copy leaves the other of the two as it was, and any other change reaches both.
            let is_copy = [embedding, head]
                .map(|layer| self.settings.kind == Kind::Norms || self.settings.saves_whole(layer));
            let old = places.iter().find_map(|it| weights.get(it).cloned());
            for (own, other) in [(0, 1), (1, 0)] {
                if new_ends[own].is_some() && new_ends[other].is_none() {
                    let kept = weights.get(&places[other]).cloned().or(old.clone());
                    new_ends[other] = if is_copy[own] { kept } else { new_ends[own].clone() };
                }
            }
        }
        let vocabulary = new_ends.iter().flatten().find_map(|it| it.shape().first().copied());
        let mut new: Vec<_> =
            places.into_iter().zip(new_ends).filter_map(|(name, it)| Some((name, it?))).collect();

        for (name, tensor) in std::mem::take(&mut self.tensors) {
            match name.strip_prefix(PREFIX).and_then(|it| place_of(it, weights)) {
                Some(place) if weights[&place].shape() != tensor.shape() => {
                    let problem = format!(
                        "{name} has the shape {:?}, and the model's {:?}; check that the adapter \
                         was trained for this model",
                        tensor.shape(),
                        weights[&place].shape()
                    );
                    return Err(self.refusal(problem));
                }
                Some(place) => new.push((place, tensor)),
                None => drop(self.tensors.insert(name, tensor)),
            }
        }
        self.is_built_in |= !new.is_empty();
        weights.extend(new);
        Ok(vocabulary)
    }

    /// With `ensure_weight_tying`, a tied head has the matrices of its embedding, though it is not
    /// among the targets. Gives the name of such a head.
    fn tie_factors<'a>(
        &mut self,
        layers: &[Adaptable],
        layout: &'a Layout,
    ) -> Result<Option<&'a str>> {
        let named = |name: &str| layers.iter().find(|it| it.name == name);
        let (Some(embedding), Some(head)) = (named(&layout.embedding), named(&layout.head)) else {
            return Ok(None);
        };
        let is_asked = self.settings.ties_targets() && self.settings.targets(&embedding.name);
        let own = factors(embedding).map(|it| self.part(embedding, it));
        let (true, [Some(down), Some(up)]) = (is_asked && layout.is_tied, own) else {
            return Ok(None);
        };
        for (part, tensor) in factors(head).into_iter().zip([up, down]) {
            self.tensors.entry(name_of(&head.name, part)).or_insert(tensor.transpose(0, -1)?);
        }
        Ok(Some(&layout.head))
    }

    /// Every tensor must belong to a layer. As in PEFT, only the layers that the config names change.
    fn keep_to_targets(
        &mut self,
        layers: &[Adaptable],
        tied_head: Option<&str>,
        warnings: &mut Warnings,
    ) -> Result<()> {
        let mut left = std::mem::take(&mut self.tensors);
        if self.settings.kind == Kind::Vera {
            self.tensors.extend(SHARED.into_iter().filter_map(|it| left.remove_entry(it)));
        }
        let (mut passed_over, mut lacking) = (None, None);
        for layer in layers {
            let mut take = |part: &str| left.remove_entry(&name_of(&layer.name, part));
            let parts: Vec<_> =
                self.settings.parts(layer).into_iter().filter_map(&mut take).collect();
            let is_target = self.settings.targets(&layer.name) || tied_head == Some(&layer.name);
            match (is_target, parts.is_empty()) {
                (true, false) => self.tensors.extend(parts),
                (true, true) => lacking = lacking.or(Some(&layer.name)),
                (false, false) => passed_over = passed_over.or(Some(&layer.name)),
                (false, true) => self.tensors.extend(take(ROWS)),
            }
        }
        if let Some(name) = left.keys().next() {
            return Err(self.refusal(format!(
                "{name} belongs to no linear layer, embedding or weight of this model, or is not \
                 what its peft_type {} and its settings, such as use_dora, call for",
                self.settings.json["peft_type"]
            )));
        }
        if let Some(layer) = passed_over {
            let doubt = format!(
                "its tensors for layers such as {layer} are not used, since its target_modules, \
                 exclude_modules or layers_to_transform leave them out"
            );
            warnings.add(&self.name, doubt);
        }
        if let Some(layer) = lacking.filter(|_| self.settings.has("target_modules")) {
            let doubt = format!("it has no tensors for some target_modules, such as {layer}");
            warnings.add(&self.name, doubt);
        }
        Ok(())
    }
}
