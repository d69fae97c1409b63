//! The encoder of BERT, DistilBERT, RoBERTa, XLM-RoBERTa and MPNet.

mod config;

pub(super) use self::config::{Config, Kind, TYPES};
use super::{Adapted, Weights};
use crate::{
    AttentionOptions, DType, Result, Tensor,
    nn::{Activation, Embedding, Layer, LayerNorm, Linear, Parameter},
    require,
};

fn norm(config: &Config, weights: &Weights<'_>) -> Result<LayerNorm> {
    weights.layer_norm(config.width(), config.layer_norm_eps.unwrap_or(1e-12))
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
        let (width, inner, names) =
            (config.width(), config.intermediate_size.get() as usize, config.kind.names());
        let [query, key, value, output, attention_norm] = names.attention.map(|it| weights.at(it));
        let [up, down, feed_forward_norm] = names.feed_forward.map(|it| weights.at(it));
        Ok(Self {
            query: query.linear(width, width, true)?,
            key: key.linear(width, width, true)?,
            value: value.linear(width, width, true)?,
            heads: config.num_attention_heads.get() as usize,
            attention_output: output.linear(width, width, true)?,
            attention_norm: norm(config, &attention_norm)?,
            up: up.linear(width, inner, true)?,
            activation: config.hidden_act.unwrap_or(Activation::Gelu),
            down: down.linear(inner, width, true)?,
            feed_forward_norm: norm(config, &feed_forward_norm)?,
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

/// Texts of one length. Each is [batch, count].
pub(super) struct Batch {
    pub tokens: Tensor,
    /// It is false for padding.
    pub is_real: Tensor,
    /// Which text of a pair each token is in. Without it, all are in the first.
    pub segments: Option<Tensor>,
}

pub(super) struct Bert {
    words: Adapted<Embedding>,
    positions: Parameter,
    padding: Option<usize>,
    segments: Option<Parameter>,
    /// [buckets of distances, heads]
    distance_bias: Option<Parameter>,
    norm: LayerNorm,
    blocks: Vec<Block>,
}

/// MPNet's row of biases for a query and a key. Each distance below 8 has its own, and each doubling from there to 128 has two.
fn bucket(query: usize, key: usize) -> i32 {
    let distance = query.abs_diff(key).min(128) as u32;
    let own = if distance < 8 { distance } else { (2 + distance.pow(2).ilog2()).min(15) };
    own as i32 + if key > query { 16 } else { 0 }
}

impl Bert {
    pub fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        let (width, heads, names) =
            (config.width(), config.num_attention_heads.get() as usize, config.kind.names());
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
        let body = weights.body(names.body);
        let embeddings = body.at("embeddings");
        let table = |name: &str, rows| embeddings.at(name).parameter("weight", &[rows, width]);
        let segments = || table("token_type_embeddings", config.type_vocab_size.unwrap_or(2));
        let buckets = config.relative_attention_num_buckets.unwrap_or(32);
        let distance_bias =
            || body.parameter("encoder.relative_attention_bias.weight", &[buckets, heads]);
        let block = |layer| Block::load(&body.at(names.blocks).at(layer), config);
        Ok(Self {
            words: embeddings
                .at("word_embeddings")
                .embedding(config.vocab_size.get() as usize, width)?,
            positions: table("position_embeddings", config.positions())?,
            padding: config.padding(),
            segments: matches!(config.kind, Kind::Bert | Kind::Roberta)
                .then(segments)
                .transpose()?,
            distance_bias: (config.kind == Kind::MpNet).then(distance_bias).transpose()?,
            norm: norm(config, &embeddings.at("LayerNorm"))?,
            blocks: (0..config.num_hidden_layers.get()).map(block).collect::<Result<_>>()?,
        })
    }

    /// [batch, count, width]
    pub fn hidden_states(&self, Batch { tokens, is_real, segments }: &Batch) -> Result<Tensor> {
        let (mut x, count) = (self.words.forward(tokens)?, tokens.size(1)?);
        if let Some(table) = self.segments.as_ref().map(Parameter::tensor) {
            x = x.add(
                segments.as_ref().map_or_else(|| table.select(0, 0), |it| it.embedding(&table))?,
            )?;
        }
        let positions = match self.padding {
            None => self.positions.tensor().narrow(0, 0, count)?,
            Some(padding) => {
                let counts =
                    tokens.ne(padding as i32)?.logical_and(is_real)?.to_dtype(DType::I32)?;
                counts
                    .cumsum(1)?
                    .mul(&counts)?
                    .add(padding as i32)?
                    .embedding(&self.positions.tensor())?
            }
        };
        let x = self.norm.forward(&x.add(positions)?)?;

        let mut mask = is_real.unsqueeze(1)?.unsqueeze(1)?;
        if let Some(table) = &self.distance_bias {
            let buckets = (0..count * count).map(|at| bucket(at / count, at % count)).collect();
            let bias = Tensor::from_vec(buckets, [count, count], x.device())?
                .embedding(&table.tensor())?;
            mask =
                mask.where_cond(bias.to_dtype(DType::F32)?.permute([2, 0, 1])?, f32::NEG_INFINITY)?;
        }
        let options = AttentionOptions::default().mask(&mask);
        self.blocks.iter().try_fold(x, |x, block| block.forward(&x, &options))
    }
}
