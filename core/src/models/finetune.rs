//! Training a language model further.

use std::collections::BTreeMap;

use super::{
    LanguageModel, Lora, Pass,
    adapter::{self, Adapter},
    cache::Lane,
    placement::block_of,
    store::{Store, is_weight_of},
};
use crate::{
    ClassOptions, DType, Reduction, Result, Tensor,
    autograd::checkpoint,
    formats::{SafeTensors, Sink},
    nn::{Module, Parameter, Visitor},
    require,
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
    /// Its layers hold the parameters, and so follow each step. Its `weights` stay those of the base.
    live: LanguageModel,
    parameters: BTreeMap<String, Parameter>,
    /// Without its tensors, which are the parameters.
    adapter: Option<Adapter>,
    /// The embedding and the projection onto the vocabulary are both trained, and apart.
    is_untied: bool,
}

/// A chunk of the loss has about so many logits.
const CHUNK_LOGITS: usize = 1 << 23;
/// Each chunk reads the whole projection onto the vocabulary. So it has a token for each of that
/// one's inputs, which makes the two equally large, up to so many.
const MAX_TOKENS_FOR_REUSE: usize = 512;

fn parameters(tensors: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Parameter>> {
    let floats = tensors.into_iter().filter(|(_, tensor)| tensor.dtype().is_float());
    floats.map(|(name, it)| Ok((name, Parameter::new(it.to_dtype(DType::F32)?)?))).collect()
}

fn check_is_plain(model: &LanguageModel) -> Result<()> {
    require!(model.adapter.is_none(), "finetune", "the model has an adapter already");
    Ok(())
}

impl Finetuning {
    /// Builds the model on `weights`, with the parameters in place of the tensors of their names.
    fn new(
        base: &LanguageModel,
        weights: BTreeMap<String, Tensor>,
        parameters: BTreeMap<String, Parameter>,
        adapter: Option<Adapter>,
    ) -> Result<Self> {
        let store = Store::of(&base.blueprint.name, weights, adapter.clone());
        let architecture = base.blueprint.build(&store.training(parameters.clone()))?;
        let live = LanguageModel { architecture, ..base.clone() };
        Ok(Self { live, parameters, adapter, is_untied: false })
    }

    /// Trains every weight.
    pub async fn full(model: &LanguageModel) -> Result<Self> {
        check_is_plain(model)?;
        let (mut weights, layout) = (model.weights().clone(), &model.layout);
        require!(
            !layout.is_foreign,
            "finetune",
            "the model's file has weights in a form that transformers lacks; train a LoRA adapter, or use its 16-bit safetensors"
        );
        let [embedding, head] = [&layout.embedding, &layout.head]
            .map(|layer| model.weights().iter().find(|(name, _)| is_weight_of(name, layer)));
        let mut is_untied = false;
        // Some checkpoints hold a tied weight twice.
        if let (Some((_, embedding)), Some((name, head)), true) = (embedding, head, layout.is_tied)
        {
            is_untied = embedding.ne(head)?.any((), false)?.item::<bool>().await?;
            weights.retain(|it, _| is_untied || it != name);
        }
        let parameters = parameters(weights.clone())?;
        Ok(Self { is_untied, ..Self::new(model, weights, parameters, None)? })
    }

    /// Trains an adapter of this rank on every linear layer of the blocks, with `alpha` twice the
    /// rank. Its first values come from the device's generator.
    pub fn lora(model: &LanguageModel, rank: usize) -> Result<Self> {
        Self::lora_with(model, &Lora::new(rank))
    }

    /// The same with other settings. [`eval`](Module::eval) turns its dropout off.
    pub fn lora_with(model: &LanguageModel, lora: &Lora) -> Result<Self> {
        check_is_plain(model)?;
        let (_, layers) = model.rebuilt(model.weights().clone(), None)?;
        let mut adapter = Adapter::new(&layers, lora, model.device())?;
        let parameters = parameters(model.placed(&std::mem::take(&mut adapter.tensors))?)?;
        require!(!parameters.is_empty(), "finetune", "the model's blocks have no linear layer");
        Self::new(model, model.weights().clone(), parameters, Some(adapter))
    }

    /// The model as it is now. While that is held, the next step cannot work in place.
    pub fn model(&self) -> Result<LanguageModel> {
        let tensors = self.state_dict();
        let (weights, adapter) = match &self.adapter {
            Some(adapter) => {
                (self.live.weights().clone(), Some(Adapter { tensors, ..adapter.clone() }))
            }
            None => (tensors, None),
        };
        Ok(self.live.rebuilt(weights, adapter)?.0)
    }

    /// The sum of the cross-entropies with which `tokens` [batch, count] predict `targets`, of the
    /// same shape. A target of -100 counts for nothing.
    ///
    /// Many tokens go a chunk at a time, forwards and backwards, so their logits are never whole.
    pub fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.check(tokens, targets)?;
        self.loss_of(&self.live.hidden_states(tokens, None)?, targets)
    }

    /// The same [`loss`](Self::loss), for a model that is paged. Its blocks take `rows` sequences at a time, and all go through
    /// one block before any goes on. So a weight comes in once for the whole batch, and only each block's input is stored.
    pub fn loss_in_parts(&self, tokens: &Tensor, targets: &Tensor, rows: usize) -> Result<Tensor> {
        self.check(tokens, targets)?;
        require!(rows > 0, "loss", "a part must have at least one sequence");
        if tokens.size(0)? <= rows {
            return self.loss(tokens, targets);
        }
        // Parts would each bring in a block that does not stay on the device.
        let rows = if self.has_room_for_a_block() { rows } else { tokens.size(0)? };
        self.loss_of(&Pass::run_in_parts(&self.live, tokens, rows)?, targets)
    }

    /// The same [`loss`](Self::loss), where a row holds several sequences end to end. `positions` has each token's place in
    /// its own sequence. They attend apart, so each has the loss that it would have alone.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn packed_loss(
        &self,
        tokens: &Tensor,
        targets: &Tensor,
        positions: &Tensor,
    ) -> Result<Tensor> {
        self.check(tokens, targets)?;
        self.check(tokens, positions)?;
        require!(
            self.can_pack(),
            "loss",
            "a model with recurrent layers cannot keep packed sequences apart"
        );
        self.loss_of(&Pass::run_packed(&self.live, tokens, positions)?, targets)
    }

    /// Whether it has a `packed_loss`. A model with recurrent layers has none.
    pub fn can_pack(&self) -> bool {
        !self.live.architecture.plan.has(Lane::State)
    }

    /// Whether the weights of one and their gradients leave half of the budget.
    fn has_room_for_a_block(&self) -> bool {
        let bytes = |(name, it): (&String, &Tensor)| {
            if block_of(name) == Some(0) { it.dtype().bytes(it.numel()) } else { 0 }
        };
        let [frozen, trained] =
            [self.live.weights(), &self.state_dict()].map(|it| it.iter().map(bytes).sum::<u64>());
        self.live
            .block_devices()
            .iter()
            .all(|it| it.stats().budget.is_none_or(|it| frozen.max(2 * trained) <= it / 2))
    }

    fn check(&self, tokens: &Tensor, targets: &Tensor) -> Result<()> {
        require!(
            tokens.ndim() == 2 && tokens.shape() == targets.shape(),
            "loss",
            "{tokens:?} and {targets:?} must both have the shape [batch, count]"
        );
        self.live.check_context(tokens.size(1)?)
    }

    fn loss_of(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let model = &self.live;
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
            losses.extend(checkpoint(|| Ok([loss(&hidden.with_early_gradient(), &targets)?]))?);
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
        let mut config = self.live.blueprint.json.clone();
        match &self.adapter {
            Some(adapter) => {
                config = Adapter { tensors: self.state_dict(), ..adapter.clone() }
                    .config(base, &self.live.layout)
            }
            None => adapter::describe(&mut config, "float32", self.is_untied),
        }
        // A resumed run compares it with the file, whatever features serde_json was built with.
        config.sort_all_objects();
        format!("{config:#}\n")
    }

    /// Hands the file of its weights to `sink`.
    pub async fn write_weights(&self, sink: &mut Sink<'_>) -> Result<()> {
        let tensors = self.state_dict();
        let others = self.live.set_aside.iter().filter(|_| self.adapter.is_none());
        let named: Vec<_> =
            tensors.iter().chain(others).map(|(name, tensor)| (name.as_str(), tensor)).collect();
        SafeTensors::write(&named, &[("format".into(), "pt".into())].into(), sink).await
    }
}

impl Module for Finetuning {
    /// In the order of their use, so that a backward pass finishes them in the reverse.
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let mut named: Vec<_> = self.parameters.iter().collect();
        named.sort_by_cached_key(|(name, _)| match block_of(name) {
            Some(block) => block as u128 + 1,
            None if self.live.layout.is_table(name) => 0,
            None => u128::MAX,
        });
        named.into_iter().for_each(|(name, parameter)| visitor.child(name, parameter));
        self.adapter.iter().flat_map(|it| &it.dropout).for_each(|it| visitor.child("", &it.0));
    }
}
