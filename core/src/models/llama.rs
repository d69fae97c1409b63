//! Llama, and its relatives: Mistral adds a sliding window, Qwen2 biases, and Qwen3 a norm on each
//! head's queries and keys.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    language_model::{Architecture, Dimensions},
    layers::{Activation, Linear, Norm, Table},
    pass::Pass,
    rope::{Rope, RopeConfig, Rotation},
    weights::{Scope, Weights},
};
use crate::{Result, Tensor, base::require};

#[derive(Deserialize)]
pub(super) struct Config {
    model_type: String,
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<Activation>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
    #[serde(flatten)]
    rope: RopeConfig,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// Fills in keys that a family's config may leave out. A `null` stays, since it means "none".
pub(super) fn with_defaults(mut config: Value) -> Value {
    let defaults = match config["model_type"].as_str() {
        Some("mistral" | "ministral") => {
            [("max_position_embeddings", 131_072), ("num_key_value_heads", 8)]
        }
        Some("qwen2" | "qwen3") => {
            [("max_position_embeddings", 32_768), ("num_key_value_heads", 32)]
        }
        _ => return config,
    };
    for (key, value) in defaults.into_iter().chain([("sliding_window", 4096)]) {
        if config.get(key).is_none() {
            config[key] = json!(value);
        }
    }
    config
}

impl Config {
    fn width(&self) -> usize {
        self.hidden_size.get() as usize
    }

    fn heads(&self) -> usize {
        self.num_attention_heads.get() as usize
    }

    fn dimensions(&self) -> Dimensions {
        let usual_head_size =
            if self.model_type == "qwen3" { 128 } else { self.width() / self.heads() };
        Dimensions {
            vocabulary: self.vocab_size.get() as usize,
            context: self.max_position_embeddings.unwrap_or(2048),
            layers: self.num_hidden_layers.get() as usize,
            key_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads).get() as usize,
            head_size: self.head_dim.map_or(usual_head_size, |size| size.get() as usize),
        }
    }

    fn norm(&self, scope: &Scope<'_>, size: usize) -> Result<Norm> {
        Norm::load_rms(scope, size, self.rms_norm_eps.unwrap_or(1e-6))
    }

    fn window(&self, layer: usize) -> Option<usize> {
        let slides = match (self.model_type.as_str(), &self.layer_types) {
            ("llama", _) => false,
            ("qwen2" | "qwen3", _) if self.use_sliding_window != Some(true) => false,
            (_, Some(types)) => types[layer] == LayerType::SlidingAttention,
            ("qwen2" | "qwen3", None) => layer >= self.max_window_layers.unwrap_or(28),
            (_, None) => true,
        };
        self.sliding_window.filter(|_| slides)
    }
}

struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    head_norms: Option<(Norm, Norm)>,
    head_size: usize,
    layer: usize,
    window: Option<usize>,
}

impl Attention {
    fn load(scope: &Scope<'_>, config: &Config, layer: usize) -> Result<Self> {
        let Dimensions { key_heads, head_size, .. } = config.dimensions();
        let (width, queries, keys) =
            (config.width(), config.heads() * head_size, key_heads * head_size);
        let output_bias = config.attention_bias == Some(true)
            && matches!(config.model_type.as_str(), "llama" | "qwen3");
        let bias = output_bias || config.model_type == "qwen2";
        let head_norms = || -> Result<_> {
            Ok((
                config.norm(&scope.at("q_norm"), head_size)?,
                config.norm(&scope.at("k_norm"), head_size)?,
            ))
        };
        Ok(Self {
            query: Linear::load(&scope.at("q_proj"), width, queries, bias)?,
            key: Linear::load(&scope.at("k_proj"), width, keys, bias)?,
            value: Linear::load(&scope.at("v_proj"), width, keys, bias)?,
            output: Linear::load(&scope.at("o_proj"), queries, width, output_bias)?,
            head_norms: (config.model_type == "qwen3").then(head_norms).transpose()?,
            head_size,
            layer,
            window: config.window(layer),
        })
    }

    fn forward(&self, x: &Tensor, rotation: &Rotation, pass: &mut Pass<'_>) -> Result<Tensor> {
        let heads =
            |projection: &Linear| projection.forward(x)?.unflatten(-1, (-1, self.head_size));
        let (mut query, mut key, value) =
            (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        if let Some((query_norm, key_norm)) = &self.head_norms {
            (query, key) = (query_norm.forward(&query)?, key_norm.forward(&key)?);
        }
        let heads = [&rotation.apply(&query)?, &rotation.apply(&key)?, &value];
        let mixed = pass.attend(self.layer, heads, |options| options.window(self.window))?;
        self.output.forward(&mixed)
    }
}

struct FeedForward {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl FeedForward {
    fn load(scope: &Scope<'_>, config: &Config) -> Result<Self> {
        let (width, inner) = (config.width(), config.intermediate_size.get() as usize);
        let bias = config.mlp_bias == Some(true) && config.model_type == "llama";
        Ok(Self {
            gate: Linear::load(&scope.at("gate_proj"), width, inner, bias)?,
            up: Linear::load(&scope.at("up_proj"), width, inner, bias)?,
            down: Linear::load(&scope.at("down_proj"), inner, width, bias)?,
            activation: config.hidden_act.unwrap_or(Activation::Silu),
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self.activation.forward(&self.gate.forward(x)?)?;
        self.down.forward(&gate.mul(self.up.forward(x)?)?)
    }
}

struct Block {
    attention_norm: Norm,
    attention: Attention,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
}

impl Block {
    fn load(scope: &Scope<'_>, config: &Config, layer: usize) -> Result<Self> {
        Ok(Self {
            attention_norm: config.norm(&scope.at("input_layernorm"), config.width())?,
            attention: Attention::load(&scope.at("self_attn"), config, layer)?,
            feed_forward_norm: config
                .norm(&scope.at("post_attention_layernorm"), config.width())?,
            feed_forward: FeedForward::load(&scope.at("mlp"), config)?,
        })
    }

    fn forward(&self, x: &Tensor, rotation: &Rotation, pass: &mut Pass<'_>) -> Result<Tensor> {
        let x =
            x.add(self.attention.forward(&self.attention_norm.forward(x)?, rotation, pass)?)?;
        x.add(self.feed_forward.forward(&self.feed_forward_norm.forward(&x)?)?)
    }
}

pub(super) struct Llama {
    embedding: Table,
    rope: Rope,
    blocks: Vec<Block>,
    final_norm: Norm,
    head: Linear,
}

impl Llama {
    pub fn load(config: &Config, weights: &Weights) -> Result<(Self, Dimensions)> {
        let (dimensions, body) = (config.dimensions(), weights.body("model"));
        require!(
            config.layer_types.as_ref().is_none_or(|it| it.len() >= dimensions.layers),
            "config.json",
            "layer_types must have an entry for each of the {} layers",
            dimensions.layers
        );
        let (embedding, head) = Linear::load_embedding_and_head(
            [&body.at("embed_tokens"), &weights.root().at("lm_head")],
            &[dimensions.vocabulary, config.width()],
            config.tie_word_embeddings == Some(true),
        )?;
        let block = |layer| Block::load(&body.at("layers").at(layer), config, layer);
        let model = Self {
            embedding,
            blocks: (0..dimensions.layers).map(block).collect::<Result<_>>()?,
            rope: Rope::new(&config.rope, dimensions.head_size, dimensions.context)?,
            final_norm: config.norm(&body.at("norm"), config.width())?,
            head,
        };
        let context = model.rope.context;
        Ok((model, Dimensions { context, ..dimensions }))
    }
}

impl Architecture for Llama {
    fn hidden_states(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        let mut rotation = self.rope.at(&pass.positions(), tokens.device())?;
        let mut x = self.embedding.forward(tokens)?;
        for block in &self.blocks {
            x = block.attention_norm.fetch(&x)?;
            rotation.follow(&x)?;
            x = block.forward(&x, &rotation, pass)?;
        }
        Ok(x)
    }

    fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.final_norm.forward(hidden_states)?)
    }
}
