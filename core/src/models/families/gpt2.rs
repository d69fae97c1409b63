//! GPT-2.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Result, Tensor,
    models::{Adapted, Architecture, Dimensions, GgufForm, GgufModel, Pass, Weights},
    nn::{Activation, Embedding, Layer, LayerNorm, Linear, TransposedLinear},
    require,
};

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

impl Config {
    fn width(&self) -> usize {
        self.n_embd.get() as usize
    }

    fn head_size(&self) -> usize {
        self.width() / self.n_head.get() as usize
    }

    fn norm(&self, weights: &Weights<'_>) -> Result<LayerNorm> {
        weights.layer_norm(self.width(), self.layer_norm_epsilon.unwrap_or(1e-5))
    }

    fn attention_scale(&self, layer: usize) -> f32 {
        let by_size = if self.scale_attn_weights == Some(false) { 1 } else { self.head_size() };
        let by_layer =
            if self.scale_attn_by_inverse_layer_idx == Some(true) { layer + 1 } else { 1 };
        1.0 / (by_size as f32).sqrt() / by_layer as f32
    }
}

struct Block {
    attention_norm: LayerNorm,
    query_key_value: Adapted<TransposedLinear>,
    head_size: usize,
    scale: f32,
    attention_output: Adapted<TransposedLinear>,
    feed_forward_norm: LayerNorm,
    up: Adapted<TransposedLinear>,
    activation: Activation,
    down: Adapted<TransposedLinear>,
}

impl Block {
    fn load(weights: &Weights<'_>, config: &Config, layer: usize) -> Result<Self> {
        let (width, inner) = (config.width(), config.n_inner.unwrap_or(4 * config.width()));
        let linear =
            |name: &str, inputs, outputs| weights.at(name).transposed_linear(inputs, outputs, true);
        Ok(Self {
            attention_norm: config.norm(&weights.at("ln_1"))?,
            query_key_value: linear("attn.c_attn", width, 3 * width)?,
            head_size: config.head_size(),
            scale: config.attention_scale(layer),
            attention_output: linear("attn.c_proj", width, width)?,
            feed_forward_norm: config.norm(&weights.at("ln_2"))?,
            up: linear("mlp.c_fc", width, inner)?,
            activation: config.activation_function.unwrap_or(Activation::GeluTanh),
            down: linear("mlp.c_proj", inner, width)?,
        })
    }

    fn forward(&self, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        let projected = self.query_key_value.forward(&self.attention_norm.forward(x)?)?;
        let heads = projected.unflatten(-1, (3, -1, self.head_size))?;
        let heads = [&heads.select(2, 0)?, &heads.select(2, 1)?, &heads.select(2, 2)?];
        let mixed = pass.attend(heads, |options| options.scale(self.scale))?;
        let x = x.add(self.attention_output.forward(&mixed)?)?;

        let inner = self.up.forward(&self.feed_forward_norm.forward(&x)?)?;
        x.add(self.down.forward(&self.activation.forward(&inner)?)?)
    }
}

pub(super) struct Gpt2 {
    token_embedding: Adapted<Embedding>,
    position_embedding: Adapted<Embedding>,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    head: Adapted<Linear>,
    dimensions: Dimensions,
}

impl Architecture for Gpt2 {
    type Config = Config;
    const MODEL_TYPES: &[&str] = &["gpt2"];
    const GGUF: &[GgufForm] =
        &[GgufForm::new("gpt2").names(&GGUF_NAMES).transposed().config(gguf_config)];

    /// transformers also takes the names that other families have for its sizes, and those prevail.
    fn complete_config(mut config: Value) -> Value {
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

    fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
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
        let (token_embedding, head) = body.at("wte").embedding_and_head(
            &weights.at("lm_head"),
            [dimensions.vocabulary, width],
            config.tie_word_embeddings != Some(false),
        )?;
        let block = |layer| Block::load(&body.at("h").at(layer), config, layer);
        Ok(Self {
            position_embedding: body.at("wpe").embedding(dimensions.context, width)?,
            blocks: (0..dimensions.layers).map(block).collect::<Result<_>>()?,
            final_norm: config.norm(&body.at("ln_f"))?,
            head,
            token_embedding,
            dimensions,
        })
    }

    fn dimensions(&self) -> Dimensions {
        self.dimensions
    }

    fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        let x = self.token_embedding.forward(tokens)?;
        x.add(self.position_embedding.forward(&pass.positions()?)?)
    }

    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        self.blocks[index].forward(x, pass)
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.features(x)?)
    }

    fn features(&self, x: &Tensor) -> Result<Tensor> {
        self.final_norm.forward(x)
    }
}

const GGUF_NAMES: [(&str, &str); 9] = [
    ("token_embd", "transformer.wte"),
    ("position_embd", "transformer.wpe"),
    ("output_norm", "transformer.ln_f"),
    ("attn_norm", "transformer.h.#.ln_1"),
    ("attn_qkv", "transformer.h.#.attn.c_attn"),
    ("attn_output", "transformer.h.#.attn.c_proj"),
    ("ffn_norm", "transformer.h.#.ln_2"),
    ("ffn_up", "transformer.h.#.mlp.c_fc"),
    ("ffn_down", "transformer.h.#.mlp.c_proj"),
];

fn gguf_config(file: &GgufModel, config: &mut Value) -> Result<()> {
    *config = json!({
        "model_type": "gpt2",
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": file.setting("attention.layer_norm_epsilon"),
    });
    Ok(())
}
