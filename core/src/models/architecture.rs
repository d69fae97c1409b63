//! What a family of language models has to say about itself.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{GgufForm, Pass, Weights, cache::Plan};
use crate::{ErrorKind, Result, Shareable, Tensor};

/// A family of language models: an embedding, a stack of blocks and a head, made of [`nn`](crate::nn)
/// layers. Once it is [registered](super::register), [`LanguageModel`](super::LanguageModel) loads
/// it, and it generates, pages, spreads over devices, runs quantised, takes adapters and trains.
///
/// The decode step is [compiled](crate::compile) with no state. So `embed`, `block` and `logits` must be
/// pure functions of their tensors, whose layers come from [`Weights`], and cannot read a tensor.
///
/// `examples/olmo` in the repository is a whole one.
pub trait Architecture: Shareable + Sized + 'static {
    /// The settings of config.json. An adapter may change `vocab_size` and `num_hidden_layers`.
    type Config: DeserializeOwned;

    /// The values of `model_type` in config.json that mean this family.
    const MODEL_TYPES: &'static [&'static str];

    /// Those of the model types that act on a `sliding_window`. If any other has one in its config,
    /// its context is limited to that length, with a warning.
    const WINDOWED_TYPES: &'static [&'static str] = &[];

    /// Keys of config.json that it acts on, and that are refused otherwise: `num_kv_shared_layers` and `per_layer_config`.
    const HONOURED_KEYS: &'static [&'static str] = &[];

    /// How GGUF files store it. Copies that coracle quantises need none.
    const GGUF: &'static [GgufForm] = &[];

    /// Edits config.json before it is read, for defaults and aliases that serde cannot express.
    fn complete_config(config: Value) -> Value {
        config
    }

    /// Takes its layers from a checkpoint, which reads no weight. It is called again for each
    /// adapter, split and fine-tuning, and must call [`Weights::embedding_and_head`].
    fn load(config: &Self::Config, weights: &Weights<'_>) -> Result<Self>;

    /// Its sizes.
    fn dimensions(&self) -> Dimensions;

    /// What a block keeps of earlier tokens. Unless this says otherwise, that is all keys and values, of the
    /// [`dimensions`](Self::dimensions).
    fn remembers(&self, _block: usize) -> Remembered {
        let Dimensions { key_heads, head_size, .. } = self.dimensions();
        Remembered::Keys { heads: key_heads, size: head_size, window: None }
    }

    /// The [`switch`](super::Rope::switch) of its ropes, if they have one.
    fn rope_switch(&self) -> Option<usize> {
        None
    }

    /// From tokens [batch, count] to hidden states [batch, count, width].
    fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor>;

    /// The hidden states after the block of this number. Only the methods of [`Pass`] may mix tokens, since
    /// several sequences can lie end to end.
    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor>;

    /// From some of the last block's hidden states [.., width] to logits [.., vocabulary].
    fn logits(&self, x: &Tensor) -> Result<Tensor>;

    /// The same hidden states as the head takes them, after any last norm. With this the family gives
    /// [embeddings](super::EmbeddingModel) too.
    fn features(&self, _x: &Tensor) -> Result<Tensor> {
        Err(ErrorKind::Model("models of this family generate text, and give no embeddings".into())
            .into())
    }
}

/// What a block keeps of the tokens before.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remembered {
    /// Its keys and values, for [`Pass::attend`].
    Keys {
        /// The heads of each.
        heads: usize,
        /// The elements of a head.
        size: usize,
        /// It attends to so many tokens, and the cache keeps little more.
        window: Option<usize>,
    },
    /// Nothing of its own. [`Pass::attend_again`] gives it the keys of this earlier block.
    KeysOf(usize),
    /// For [`Pass::recur`]: tensors of f32 with these shapes for each sequence, which start as zeros.
    State(Vec<Vec<usize>>),
}

/// The sizes of a language model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    /// The number of logits.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The heads of keys, and of values, in a block.
    pub key_heads: usize,
    /// The elements of a head.
    pub head_size: usize,
}

/// A loaded [`Architecture`], whatever its type.
pub(super) trait Network: Shareable {
    fn dimensions(&self) -> Dimensions;
    fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor>;
    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor>;
    fn logits(&self, x: &Tensor) -> Result<Tensor>;
    fn features(&self, x: &Tensor) -> Result<Tensor>;
    fn plan(&self) -> Result<Plan>;
}

impl<A: Architecture> Network for A {
    fn dimensions(&self) -> Dimensions {
        Architecture::dimensions(self)
    }

    fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        Architecture::embed(self, tokens, pass)
    }

    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        Architecture::block(self, index, x, pass)
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        Architecture::logits(self, x)
    }

    fn features(&self, x: &Tensor) -> Result<Tensor> {
        Architecture::features(self, x)
    }

    fn plan(&self) -> Result<Plan> {
        let blocks = (0..Architecture::dimensions(self).layers).map(|it| self.remembers(it));
        Plan::new(blocks.collect(), self.rope_switch())
    }
}
