//! An embedding, a stack of blocks and a head.

use std::marker::PhantomData;

use serde_json::Value;

use super::{Config, Mixer, Step, step};
use crate::{
    Result, Shareable, Tensor,
    models::{Adapted, Architecture, Dimensions, GgufForm, Pass, Remembered, Rope, Weights},
    nn::{Layer, Linear, RmsNorm},
};

/// What sets a family apart. The constants are those of [`Architecture`].
pub trait Recipe: Shareable + 'static {
    const MODEL_TYPES: &'static [&'static str];
    const WINDOWED_TYPES: &'static [&'static str] = &[];
    const HONOURED_KEYS: &'static [&'static str] = &[];
    const GGUF: &'static [GgufForm];

    /// Gives a config the defaults and aliases that it has in transformers.
    fn complete(config: &mut Value);

    /// `weights` are those of the block.
    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer>;

    /// `weights` are those of the whole model.
    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        Ends::load(config, weights, config.norm(&weights.body("model"), "norm")?)
    }
}

/// All before and after the blocks.
pub struct Ends {
    pub embed: Step,
    pub norm: RmsNorm,
    pub head: Adapted<Linear>,
    /// The logits are divided by this.
    pub divisor: Option<f64>,
    /// They are then brought smoothly within plus and minus this.
    pub cap: Option<f64>,
}

impl Ends {
    pub fn load(config: &Config, weights: &Weights<'_>, norm: RmsNorm) -> Result<Self> {
        let (embedding, head) = weights.body("model").at("embed_tokens").embedding_and_head(
            &weights.at("lm_head"),
            [config.vocabulary, config.width],
            config.flag("tie_word_embeddings")?,
        )?;
        let embed = step(move |tokens, pass| pass.look_up(&embedding, tokens));
        Ok(Self { embed, norm, head, divisor: None, cap: None })
    }

    /// With the embeddings multiplied by this.
    pub fn scaled(self, factor: f64) -> Self {
        let plain = self.embed;
        Self { embed: step(move |tokens, pass| plain(tokens, pass)?.mul(factor)), ..self }
    }
}

/// The part of a [`Model`] that is the same code for all.
struct Stack {
    ends: Ends,
    blocks: Vec<Mixer>,
    dimensions: Dimensions,
}

type LoadBlock = fn(&Config, &Weights<'_>, usize) -> Result<Mixer>;

impl Stack {
    fn load(config: &Config, weights: &Weights<'_>, ends: Ends, block: LoadBlock) -> Result<Self> {
        let (all, mut blocks) = (weights.body("model").at("layers"), Vec::new());
        for layer in 0..config.layers {
            blocks.push(block(config, &all.at(layer), layer)?);
        }
        let context = blocks
            .iter()
            .flat_map(|it| &it.rope)
            .map(Rope::context)
            .min()
            .unwrap_or(config.context);
        let &Config { vocabulary, layers, key_heads, head_size, .. } = config;
        Ok(Self {
            ends,
            blocks,
            dimensions: Dimensions { vocabulary, context, layers, key_heads, head_size },
        })
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let Ends { norm, head, divisor, cap, .. } = &self.ends;
        let logits =
            divisor.iter().try_fold(head.forward(&norm.forward(x)?)?, |it, by| it.div(*by))?;
        cap.iter().try_fold(logits, |it, &cap| it.div(cap)?.tanh()?.mul(cap))
    }
}

/// The architecture that a recipe makes.
pub struct Model<R>(Stack, PhantomData<R>);

impl<R: Recipe> Architecture for Model<R> {
    type Config = Config;
    const MODEL_TYPES: &'static [&'static str] = R::MODEL_TYPES;
    const WINDOWED_TYPES: &'static [&'static str] = R::WINDOWED_TYPES;
    const HONOURED_KEYS: &'static [&'static str] = R::HONOURED_KEYS;
    const GGUF: &'static [GgufForm] = R::GGUF;

    fn complete_config(mut config: Value) -> Value {
        R::complete(&mut config);
        config
    }

    fn load(config: &Config, weights: &Weights<'_>) -> Result<Self> {
        Ok(Self(Stack::load(config, weights, R::ends(config, weights)?, R::block)?, PhantomData))
    }

    fn dimensions(&self) -> Dimensions {
        self.0.dimensions
    }

    fn remembers(&self, block: usize) -> Remembered {
        self.0.blocks[block].remembers.clone()
    }

    fn rope_switch(&self) -> Option<usize> {
        self.0.blocks.iter().find_map(|it| it.rope.as_ref()?.switch())
    }

    fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        (self.0.ends.embed)(tokens, pass)
    }

    fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
        (self.0.blocks[index].forward)(x, pass)
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        self.0.logits(x)
    }

    fn features(&self, x: &Tensor) -> Result<Tensor> {
        self.0.ends.norm.forward(x)
    }
}
