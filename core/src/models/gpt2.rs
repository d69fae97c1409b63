//! GPT-2.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::Value;

use super::{
    language_model::{Architecture, Dimensions},
    layers::{Activation, Linear, Norm, Table},
    pass::Pass,
    weights::{Scope, Weights},
};
use crate::{Result, Tensor, base::require};

#[derive(Deserialize)]
pub(super) struct Config {
    vocab_size: NonZeroU32,
    n_positions: usize,
    n_embd: NonZeroU32,
    n_layer: NonZeroU32,
    n_head: NonZeroU32,
    n_inner: Option<usize>,
    layer_norm_epsilon: Option<f32>,
    activation_function: Option<Activation>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

/// transformers also takes the names that other families have for its sizes, and those prevail.
pub(super) fn with_aliases(mut config: Value) -> Value {
    for (alias, key) in [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ] {
        if !config[alias].is_null() {
            config[key] = config[alias].take();
        }
    }
    config
}

impl Config {
    fn width(&self) -> usize {
        self.n_embd.get() as usize
    }

    fn head_size(&self) -> usize {
        self.width() / self.n_head.get() as usize
    }

    fn norm(&self, scope: &Scope<'_>) -> Result<Norm> {
        Norm::load_layer(scope, self.width(), self.layer_norm_epsilon.unwrap_or(1e-5))
    }

    fn attention_scale(&self, layer: usize) -> f32 {
        let by_size = if self.scale_attn_weights == Some(false) { 1 } else { self.head_size() };
        let by_layer =
            if self.scale_attn_by_inverse_layer_idx == Some(true) { layer + 1 } else { 1 };
        1.0 / (by_size as f32).sqrt() / by_layer as f32
    }
}

struct Block {
    attention_norm: Norm,
    query_key_value: Linear,
    head_size: usize,
    scale: f32,
    attention_output: Linear,
    feed_forward_norm: Norm,
    up: Linear,
    activation: Activation,
    down: Linear,
}

impl Block {
    fn load(scope: &Scope<'_>, config: &Config, layer: usize) -> Result<Self> {
        let (width, inner) = (config.width(), config.n_inner.unwrap_or(4 * config.width()));
        Ok(Self {
            attention_norm: config.norm(&scope.at("ln_1"))?,
            query_key_value: Linear::load_transposed(&scope.at("attn.c_attn"), width, 3 * width)?,
            head_size: config.head_size(),
            scale: config.attention_scale(layer),
            attention_output: Linear::load_transposed(&scope.at("attn.c_proj"), width, width)?,
            feed_forward_norm: config.norm(&scope.at("ln_2"))?,
            up: Linear::load_transposed(&scope.at("mlp.c_fc"), width, inner)?,
            activation: config.activation_function.unwrap_or(Activation::GeluNew),
            down: Linear::load_transposed(&scope.at("mlp.c_proj"), inner, width)?,
        })
    }

    fn forward(&self, x: &Tensor, layer: usize, pass: &mut Pass<'_>) -> Result<Tensor> {
        let projected = self.query_key_value.forward(&self.attention_norm.forward(x)?)?;
        let heads = projected.unflatten(-1, (3, -1, self.head_size))?;
        let heads = [&heads.select(2, 0)?, &heads.select(2, 1)?, &heads.select(2, 2)?];
        let mixed = pass.attend(layer, heads, |options| options.scale(self.scale))?;
        let x = x.add(self.attention_output.forward(&mixed)?)?;

        let inner = self.up.forward(&self.feed_forward_norm.forward(&x)?)?;
        x.add(self.down.forward(&self.activation.forward(&inner)?)?)
    }
}

pub(super) struct Gpt2 {
    token_embedding: Table,
    position_embedding: Table,
    blocks: Vec<Block>,
    final_norm: Norm,
    head: Linear,
}

impl Gpt2 {
    pub fn load(config: &Config, weights: &Weights) -> Result<(Self, Dimensions)> {
        let (width, heads) = (config.width(), config.n_head.get() as usize);
        require!(
            width.is_multiple_of(heads),
            "config.json",
            "n_head {heads} does not divide n_embd {width}"
        );
        let dimensions = Dimensions {
            vocabulary: config.vocab_size.get() as usize,
            context: config.n_positions,
            layers: config.n_layer.get() as usize,
            key_heads: heads,
            head_size: config.head_size(),
        };
        let body = weights.body("transformer");
        let (token_embedding, head) = Linear::load_embedding_and_head(
            [&body.at("wte"), &weights.root().at("lm_head")],
            &[dimensions.vocabulary, width],
            config.tie_word_embeddings != Some(false),
        )?;
        let block = |layer| Block::load(&body.at("h").at(layer), config, layer);
        let positions = body.get("wpe.weight", &[dimensions.context, width])?;
        let model = Self {
            position_embedding: Table::new(&body.at("wpe"), positions)?,
            blocks: (0..dimensions.layers).map(block).collect::<Result<_>>()?,
            final_norm: config.norm(&body.at("ln_f"))?,
            head,
            token_embedding,
        };
        Ok((model, dimensions))
    }
}

impl Architecture for Gpt2 {
    fn hidden_states(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        let positions = pass.positions().into_iter().map(|at| at as i32).collect();
        let positions = Tensor::from_vec(positions, tokens.size(1)?, tokens.device())?;
        let x = self.token_embedding.forward(tokens)?;
        let mut x = x.add(self.position_embedding.forward(&positions)?)?;
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward(&block.attention_norm.fetch(&x)?, layer, pass)?;
        }
        Ok(x)
    }

    fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.final_norm.forward(hidden_states)?)
    }
}
