//! BERT's encoder.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::{Adapted, Weights};
use crate::{
    AttentionOptions, Result, Tensor,
    nn::{Activation, Embedding, Layer, LayerNorm, Linear, Parameter},
    require,
};

#[derive(Deserialize)]
pub(super) struct Config {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    max_position_embeddings: Option<usize>,
    type_vocab_size: Option<usize>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<Activation>,
    position_embedding_type: Option<String>,
    is_decoder: Option<bool>,
}

impl Config {
    pub fn width(&self) -> usize {
        self.hidden_size.get() as usize
    }

    pub fn context(&self) -> usize {
        self.max_position_embeddings.unwrap_or(512)
    }

    fn norm(&self, weights: &Weights<'_>) -> Result<LayerNorm> {
        weights.at("LayerNorm").layer_norm(self.width(), self.layer_norm_eps.unwrap_or(1e-12))
    }
}

struct Block {
    query: Adapted<Linear>,
    key: Adapted<Linear>,
    value: Adapted<Linear>,
    heads: usize,
    attention_output: Adapted<Linear>,
    attention_norm: LayerNorm,
    up: Adapted<Linear>,
    activation: Activation,
    down: Adapted<Linear>,
    feed_forward_norm: LayerNorm,
}

impl Block {
    fn load(weights: &Weights<'_>, config: &Config) -> Result<Self> {
        let (width, inner) = (config.width(), config.intermediate_size.get() as usize);
        let square = |name: &str| weights.at(name).linear(width, width, true);
        Ok(Self {
            query: square("attention.self.query")?,
            key: square("attention.self.key")?,
            value: square("attention.self.value")?,
            heads: config.num_attention_heads.get() as usize,
            attention_output: square("attention.output.dense")?,
            attention_norm: config.norm(&weights.at("attention.output"))?,
            up: weights.at("intermediate.dense").linear(width, inner, true)?,
            activation: config.hidden_act.unwrap_or(Activation::Gelu),
            down: weights.at("output.dense").linear(inner, width, true)?,
            feed_forward_norm: config.norm(&weights.at("output"))?,
        })
    }

    fn forward(&self, x: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
        let heads = |projection: &Adapted<Linear>| {
            projection.forward(x)?.unflatten(-1, (self.heads, -1))?.transpose(1, 2)
        };
        let (query, key, value) = (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        let mixed = query.scaled_dot_product_attention(&key, &value, options)?;
        let mixed = self.attention_output.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)?;
        let x = self.attention_norm.forward(&x.add(mixed)?)?;

        let inner = self.activation.forward(&self.up.forward(&x)?)?;
        self.feed_forward_norm.forward(&x.add(self.down.forward(&inner)?)?)
    }
}

pub(super) struct Bert {
    words: Adapted<Embedding>,
    positions: Parameter,
    segments: Parameter,
    norm: LayerNorm,
    blocks: Vec<Block>,
}

impl Bert {
    pub fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        let (width, heads) = (config.width(), config.num_attention_heads.get() as usize);
        require!(
            width.is_multiple_of(heads),
            "config.json",
            "num_attention_heads {heads} does not divide hidden_size {width}"
        );
        require!(
            config.position_embedding_type.as_deref().is_none_or(|it| it == "absolute"),
            "config.json",
            "only a position_embedding_type of absolute is supported"
        );
        require!(config.is_decoder != Some(true), "config.json", "is_decoder is not supported");
        let body = weights.body("bert");
        let embeddings = body.at("embeddings");
        let table = |name: &str, rows| embeddings.at(name).parameter("weight", &[rows, width]);
        let block = |layer| Block::load(&body.at("encoder.layer").at(layer), config);
        Ok(Self {
            words: embeddings
                .at("word_embeddings")
                .embedding(config.vocab_size.get() as usize, width)?,
            positions: table("position_embeddings", config.context())?,
            segments: table("token_type_embeddings", config.type_vocab_size.unwrap_or(2))?,
            norm: config.norm(&embeddings)?,
            blocks: (0..config.num_hidden_layers.get()).map(block).collect::<Result<_>>()?,
        })
    }

    /// From tokens [batch, count] to [batch, count, width]. `is_real` is false for padding.
    pub fn hidden_states(&self, tokens: &Tensor, is_real: &Tensor) -> Result<Tensor> {
        let x = self.words.forward(tokens)?;
        let x = x.add(self.segments.tensor().select(0, 0)?)?;
        let positions = self.positions.tensor().narrow(0, 0, tokens.size(1)?)?;
        let x = self.norm.forward(&x.add(positions)?)?;
        let options = AttentionOptions::default().mask(&is_real.unsqueeze(1)?.unsqueeze(1)?);
        self.blocks.iter().try_fold(x, |x, block| block.forward(&x, &options))
    }
}
