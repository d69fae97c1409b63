//! Llama, and its relatives: Mistral adds a sliding window, Qwen2 biases, and Qwen3 a norm on each
//! head's queries and keys.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Result, Tensor,
    models::{
        Adapted, Architecture, Dimensions, GgufForm, GgufModel, Pass, Rope, RopeConfig, Weights,
    },
    nn::{Activation, Embedding, Layer, Linear, RmsNorm},
    require,
};

struct Attention {
    query: Adapted<Linear>,
    key: Adapted<Linear>,
    value: Adapted<Linear>,
    output: Adapted<Linear>,
    head_norms: Option<(RmsNorm, RmsNorm)>,
    head_size: usize,
    window: Option<usize>,
}

impl Attention {
    fn load(weights: &Weights<'_>, config: &Config, layer: usize) -> Result<Self> {
        let Dimensions { key_heads, head_size, .. } = config.dimensions();
        let (width, queries, keys) =
            (config.width(), config.heads() * head_size, key_heads * head_size);
        let output_bias = config.attention_bias == Some(true)
            && matches!(config.model_type.as_str(), "llama" | "qwen3");
        let bias = output_bias || config.model_type == "qwen2";
        let head_norms = || -> Result<_> {
            Ok((
                config.norm(&weights.at("q_norm"), head_size)?,
                config.norm(&weights.at("k_norm"), head_size)?,
            ))
        };
        Ok(Self {
            query: weights.at("q_proj").linear(width, queries, bias)?,
            key: weights.at("k_proj").linear(width, keys, bias)?,
            value: weights.at("v_proj").linear(width, keys, bias)?,
            output: weights.at("o_proj").linear(queries, width, output_bias)?,
            head_norms: (config.model_type == "qwen3").then(head_norms).transpose()?,
            head_size,
            window: config.window(layer),
        })
    }

    fn forward(&self, x: &Tensor, rope: &Rope, pass: &mut Pass<'_>) -> Result<Tensor> {
        let heads = |projection: &Adapted<Linear>| {
            projection.forward(x)?.unflatten(-1, (-1, self.head_size))
        };
        let (mut query, mut key, value) =
            (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        if let Some((query_norm, key_norm)) = &self.head_norms {
            (query, key) = (query_norm.forward(&query)?, key_norm.forward(&key)?);
        }
        let heads = [&pass.rotate(rope, &query)?, &pass.rotate(rope, &key)?, &value];
        let mixed = pass.attend(heads, |options| options.window(self.window))?;
        self.output.forward(&mixed)
    }
}

struct FeedForward {
    gate: Adapted<Linear>,
    up: Adapted<Linear>,
    down: Adapted<Linear>,
    activation: Activation,
}

impl FeedForward {
    fn load(weights: &Weights<'_>, config: &Config) -> Result<Self> {
        let (width, inner) = (config.width(), config.intermediate_size.get() as usize);
        let bias = config.mlp_bias == Some(true) && config.model_type == "llama";
        Ok(Self {
            gate: weights.at("gate_proj").linear(width, inner, bias)?,
            up: weights.at("up_proj").linear(width, inner, bias)?,
            down: weights.at("down_proj").linear(inner, width, bias)?,
            activation: config.hidden_act.unwrap_or(Activation::Silu),
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self.activation.forward(&self.gate.forward(x)?)?;
        self.down.forward(&gate.mul(self.up.forward(x)?)?)
    }
}

struct Block {
    attention_norm: RmsNorm,
    attention: Attention,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

impl Block {
    fn load(weights: &Weights<'_>, config: &Config, layer: usize) -> Result<Self> {
        Ok(Self {
            attention_norm: config.norm(&weights.at("input_layernorm"), config.width())?,
            attention: Attention::load(&weights.at("self_attn"), config, layer)?,
            feed_forward_norm: config
                .norm(&weights.at("post_attention_layernorm"), config.width())?,
            feed_forward: FeedForward::load(&weights.at("mlp"), config)?,
        })
    }

    fn forward(&self, x: &Tensor, rope: &Rope, pass: &mut Pass<'_>) -> Result<Tensor> {
        let x = x.add(self.attention.forward(&self.attention_norm.forward(x)?, rope, pass)?)?;
        x.add(self.feed_forward.forward(&self.feed_forward_norm.forward(&x)?)?)
    }
}

pub(super) struct Llama {
    embedding: Adapted<Embedding>,
    rope: Rope,
    blocks: Vec<Block>,
    final_norm: RmsNorm,
    head: Adapted<Linear>,
    dimensions: Dimensions,
}

impl Architecture for Llama {
    type Config = Config;
    const MODEL_TYPES: &[&str] = &["llama", "mistral", "ministral", "qwen2", "qwen3"];
    const WINDOWED_TYPES: &[&str] = &["mistral", "ministral", "qwen2", "qwen3"];
    const GGUF: &[GgufForm] = &[
        GgufForm::new("llama").interleaved_heads().rope_factors().config(window_from_gguf),
        GgufForm::new("qwen2"),
        GgufForm::new("qwen3"),
    ];

    fn complete_config(config: Value) -> Value {
        with_defaults(config)
    }

    fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        let (dimensions, body) = (config.dimensions(), weights.body("model"));
        require!(
            config.layer_types.as_ref().is_none_or(|it| it.len() >= dimensions.layers),
            "config.json",
            "layer_types must have an entry for each of the {} layers",
            dimensions.layers
        );
        let (embedding, head) = body.at("embed_tokens").embedding_and_head(
            &weights.at("lm_head"),
            [dimensions.vocabulary, config.width()],
            config.tie_word_embeddings == Some(true),
        )?;
        let block = |layer| Block::load(&body.at("layers").at(layer), config, layer);
        Ok(Self {
            embedding,
            blocks: (0..dimensions.layers).map(block).collect::<Result<_>>()?,
            rope: Rope::new(&config.rope, dimensions.head_size, dimensions.context)?,
            final_norm: config.norm(&body.at("norm"), config.width())?,
            head,
            dimensions,
        })
    }

    fn dimensions(&self) -> Dimensions {
        Dimensions { context: self.rope.context(), ..self.dimensions }
    }

    fn embed(&self, tokens: &Tensor, _: &mut Pass<'_>) -> Result<Tensor> {
        self.embedding.forward(tokens)
    }

    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        self.blocks[index].forward(x, &self.rope, pass)
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.final_norm.forward(x)?)
    }
}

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
fn with_defaults(mut config: Value) -> Value {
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

    fn norm(&self, weights: &Weights<'_>, size: usize) -> Result<RmsNorm> {
        weights.rms_norm(size, self.rms_norm_eps.unwrap_or(1e-6))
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

fn window_from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["sliding_window"] = json!(file.size("attention.sliding_window").ok());
    Ok(())
}
