//! Training a language model further.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    LanguageModel,
    adapter::{self, Adapter},
    pass::Pass,
    placement::block_of,
};
use crate::{
    ClassOptions, DType, Reduction, Result, Tensor,
    autograd::checkpoint,
    base::require,
    formats::{SafeTensors, Sink},
    nn::{Module, Parameter, Visitor},
};

/// The trainable side of a language model: all of its weights, or a LoRA adapter. They are f32.
///
/// ```
/// use coracle::{Result, Tensor, models::*, nn::Module, optim::*};
///
/// async fn train(model: &LanguageModel, tokens: &Tensor, targets: &Tensor) -> Result<LanguageModel> {
///     let tuning = Finetuning::lora(model, 8)?;
///     let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(2e-4))?;
///     tuning.loss(tokens, targets)?.div(targets.numel() as f64)?.backward()?;
///     optimizer.step_and_zero_grad().await?;
///     tuning.model()
/// }
/// ```
pub struct Finetuning {
    base: LanguageModel,
    parameters: BTreeMap<String, Parameter>,
    /// Without its tensors, which are the parameters.
    adapter: Option<Adapter>,
    /// The embedding and the projection onto the vocabulary are both trained, and apart.
    is_untied: bool,
}

const HEAD: &str = "lm_head.weight";

/// A chunk of the loss has about so many logits.
const CHUNK_LOGITS: usize = 1 << 23;
/// Each chunk reads the whole projection onto the vocabulary. So it has a token for each of that
/// one's inputs, which makes the two equally large, up to so many.
const MAX_TOKENS_FOR_REUSE: usize = 512;

fn parameters(tensors: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Parameter>> {
    let floats = tensors.into_iter().filter(|(_, tensor)| tensor.dtype().is_float());
    floats.map(|(name, it)| Ok((name, Parameter::new(it.to_dtype(DType::F32)?)?))).collect()
}

fn is_embedding(name: &str) -> bool {
    name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight")
}

fn check_is_plain(model: &LanguageModel) -> Result<()> {
    require!(model.adapter.is_none(), "finetune", "the model has an adapter already");
    Ok(())
}

impl Finetuning {
    /// Trains every weight.
    pub async fn full(model: &LanguageModel) -> Result<Self> {
        check_is_plain(model)?;
        let (mut weights, json) = (model.weights().clone(), &model.blueprint.json);
        let embedding =
            weights.keys().find(|name| is_embedding(name)).map(|name| weights[name].clone());
        let is_tied = json["tie_word_embeddings"].as_bool().unwrap_or(json["model_type"] == "gpt2");
        let mut is_untied = false;
        // Some checkpoints hold a tied weight twice.
        if let (Some(embedding), Some(head), true) = (embedding, weights.get(HEAD), is_tied) {
            is_untied = embedding.ne(head)?.any((), false)?.item::<bool>().await?;
            weights.retain(|name, _| is_untied || name != HEAD);
        }
        Ok(Self { base: model.clone(), parameters: parameters(weights)?, adapter: None, is_untied })
    }

    /// Trains an adapter of this rank on every linear layer of the blocks, with `alpha` twice the
    /// rank. Its first values come from the device's generator.
    pub fn lora(model: &LanguageModel, rank: usize) -> Result<Self> {
        check_is_plain(model)?;
        require!(rank > 0, "finetune", "the rank of an adapter must be positive");
        let (_, layers) = model.rebuilt(model.weights().clone(), None)?;
        let mut adapter = Adapter::new(&layers, rank, model.device())?;
        let parameters = parameters(model.placed(&std::mem::take(&mut adapter.tensors))?)?;
        Ok(Self { base: model.clone(), parameters, adapter: Some(adapter), is_untied: false })
    }

    fn with_values(&self, tensors: BTreeMap<String, Tensor>) -> Result<LanguageModel> {
        let (weights, adapter) = match &self.adapter {
            Some(adapter) => {
                (self.base.weights().clone(), Some(Adapter { tensors, ..adapter.clone() }))
            }
            None => (tensors, None),
        };
        Ok(self.base.rebuilt(weights, adapter)?.0)
    }

    /// The model as it is now. While that is held, the next step cannot work in place.
    pub fn model(&self) -> Result<LanguageModel> {
        self.with_values(self.state_dict())
    }

    /// The sum of the cross-entropies with which `tokens` [batch, count] predict `targets`, of the
    /// same shape. A target of -100 counts for nothing.
    ///
    /// Many tokens go a chunk at a time, forwards and backwards, so their logits are never whole.
    pub fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        require!(
            tokens.ndim() == 2 && tokens.shape() == targets.shape(),
            "loss",
            "{tokens:?} and {targets:?} must both have the shape [batch, count]"
        );
        self.base.check_context(tokens.size(1)?)?;
        let values = self.parameters.iter().map(|(name, it)| (name.clone(), it.tensor()));
        let model = self.with_values(values.collect())?;
        let hidden =
            model.hidden_states(tokens, Pass { sequences: vec![(None, tokens.size(1)?)] })?;
        let (hidden, targets) = (hidden.flatten(0, 1)?, targets.flatten(0, 1)?);
        let options = ClassOptions::default().reduction(Reduction::Sum);
        let loss = |hidden: &Tensor, targets: &Tensor| {
            model.architecture.logits(hidden)?.cross_entropy_with(targets, &options)
        };
        let chunk =
            (CHUNK_LOGITS / model.vocabulary_len()).max(hidden.size(1)?.min(MAX_TOKENS_FOR_REUSE));
        if targets.numel() <= chunk {
            return loss(&hidden, &targets);
        }
        let mut losses = Vec::new();
        for (hidden, targets) in hidden.split(chunk, 0)?.iter().zip(targets.split(chunk, 0)?) {
            losses.extend(checkpoint(|| Ok([loss(&hidden.with_prompt_gradient(), &targets)?]))?);
        }
        Tensor::stack(&losses, 0)?.sum((), false)
    }

    /// The names of its config and of its weights in a folder for transformers or PEFT.
    pub fn file_names(&self) -> [&'static str; 2] {
        match self.adapter {
            Some(_) => [adapter::CONFIG, adapter::WEIGHTS],
            None => ["config.json", "model.safetensors"],
        }
    }

    /// The text of its config. An adapter's names `base` as the model that it belongs to.
    pub fn config(&self, base: &str) -> String {
        let mut config = self.base.blueprint.json.clone();
        if let Some(adapter) = &self.adapter {
            let adapter = Adapter { tensors: self.state_dict(), ..adapter.clone() };
            return format!("{:#}\n", adapter.config(base, config["model_type"] == "gpt2"));
        }
        for key in ["dtype", "torch_dtype"] {
            config.get_mut(key).into_iter().for_each(|dtype| *dtype = json!("float32"));
        }
        if self.is_untied {
            config["tie_word_embeddings"] = json!(false);
        }
        format!("{config:#}\n")
    }

    /// Hands the file of its weights to `sink`.
    pub async fn write_weights(&self, sink: &mut Sink<'_>) -> Result<()> {
        let tensors = self.state_dict();
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        SafeTensors::write(&named, &[("format".into(), "pt".into())].into(), sink).await
    }
}

impl Module for Finetuning {
    /// In the order of their use, so that a backward pass finishes them in the reverse.
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let mut named: Vec<_> = self.parameters.iter().collect();
        named.sort_by_key(|(name, _)| match block_of(name) {
            Some(block) => (block as u64).saturating_add(1),
            None if is_embedding(name) || name.ends_with("wpe.weight") => 0,
            None => u64::MAX,
        });
        named.into_iter().for_each(|(name, parameter)| visitor.child(name, parameter));
    }
}
