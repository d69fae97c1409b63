//! OLMo 2. Unlike Llama it normalises what attention and the feed-forward layer give, and not what
//! they take. It also normalises its queries and keys, before they are cut into heads.

use std::num::NonZeroUsize;

use coracle::{
    Result, Tensor,
    models::{Adapted, Architecture, Dimensions, GgufForm, Pass, Rope, RopeConfig, Weights},
    nn::{Activation, Embedding, Layer, Linear, RmsNorm},
};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<Activation>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(flatten)]
    rope: RopeConfig,
}

impl Config {
    fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn eps(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-5)
    }
}

struct Block {
    query: Adapted<Linear>,
    key: Adapted<Linear>,
    value: Adapted<Linear>,
    query_norm: RmsNorm,
    key_norm: RmsNorm,
    output: Adapted<Linear>,
    attention_norm: RmsNorm,
    gate: Adapted<Linear>,
    up: Adapted<Linear>,
    down: Adapted<Linear>,
    feed_forward_norm: RmsNorm,
}

impl Block {
    fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let (bias, eps) = (config.attention_bias, config.eps());
        let queries = config.num_attention_heads.get() * config.head_size();
        let keys = config.key_heads() * config.head_size();
        let (attention, feed_forward) = (weights.at("self_attn"), weights.at("mlp"));
        Ok(Self {
            query: attention.at("q_proj").linear(width, queries, bias)?,
            key: attention.at("k_proj").linear(width, keys, bias)?,
            value: attention.at("v_proj").linear(width, keys, bias)?,
            query_norm: attention.at("q_norm").rms_norm(queries, eps)?,
            key_norm: attention.at("k_norm").rms_norm(keys, eps)?,
            output: attention.at("o_proj").linear(queries, width, bias)?,
            attention_norm: weights.at("post_attention_layernorm").rms_norm(width, eps)?,
            gate: feed_forward.at("gate_proj").linear(width, inner, false)?,
            up: feed_forward.at("up_proj").linear(width, inner, false)?,
            down: feed_forward.at("down_proj").linear(inner, width, false)?,
            feed_forward_norm: weights.at("post_feedforward_layernorm").rms_norm(width, eps)?,
        })
    }
}

pub struct Olmo2 {
    embedding: Adapted<Embedding>,
    rope: Rope,
    activation: Activation,
    blocks: Vec<Block>,
    final_norm: RmsNorm,
    head: Adapted<Linear>,
    dimensions: Dimensions,
}

impl Architecture for Olmo2 {
    type Config = Config;
    const MODEL_TYPES: &[&str] = &["olmo2"];
    const GGUF: &[GgufForm] = &[GgufForm::new("olmo2").names(&[
        ("post_attention_norm", "model.layers.#.post_attention_layernorm"),
        ("post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
    ])];

    fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        let body = weights.body("model");
        let (embedding, head) = body.at("embed_tokens").embedding_and_head(
            &weights.at("lm_head"),
            [config.vocab_size, config.hidden_size],
            config.tie_word_embeddings,
        )?;
        let block = |index| Block::load(config, &body.at("layers").at(index));
        let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
        let rope = Rope::new(&config.rope, config.head_size(), config.max_position_embeddings)?;
        let dimensions = Dimensions {
            vocabulary: config.vocab_size,
            context: rope.context(),
            layers: config.num_hidden_layers,
            key_heads: config.key_heads(),
            head_size: config.head_size(),
        };
        let activation = config.hidden_act.unwrap_or(Activation::Silu);
        let final_norm = body.at("norm").rms_norm(config.hidden_size, config.eps())?;
        Ok(Self { embedding, rope, activation, blocks, final_norm, head, dimensions })
    }

    fn dimensions(&self) -> Dimensions {
        self.dimensions
    }

    fn embed(&self, tokens: &Tensor, _: &mut Pass<'_>) -> Result<Tensor> {
        self.embedding.forward(tokens)
    }

    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        let block = &self.blocks[index];
        let heads = |it: Tensor| it.unflatten(-1, (-1, self.dimensions.head_size));
        let query = heads(block.query_norm.forward(&block.query.forward(x)?)?)?;
        let key = heads(block.key_norm.forward(&block.key.forward(x)?)?)?;
        let value = heads(block.value.forward(x)?)?;
        let (query, key) = (pass.rotate(&self.rope, &query)?, pass.rotate(&self.rope, &key)?);
        let mixed = pass.attend([&query, &key, &value], |options| options)?;
        let x = x.add(block.attention_norm.forward(&block.output.forward(&mixed)?)?)?;

        let gate = self.activation.forward(&block.gate.forward(&x)?)?;
        let inner = gate.mul(block.up.forward(&x)?)?;
        x.add(block.feed_forward_norm.forward(&block.down.forward(&inner)?)?)
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.final_norm.forward(x)?)
    }
}
