//! The settings that all these families have, and the way to those of one alone.

use std::num::NonZeroU32;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Error, Result,
    models::{Rope, RopeConfig, Weights, config::is_set},
    nn::{Activation, RmsNorm},
    require,
};

// Two of the `layer_types`.
pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// A config.json.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Config {
    pub json: Value,
    pub vocabulary: usize,
    pub context: usize,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub eps: f32,
    pub activation: Activation,
    pub rope: RopeConfig,
}

fn read<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T, String> {
    T::deserialize(&json[key]).map_err(|error| match json.get(key) {
        Some(_) => format!("{key}: {error}"),
        None => format!("missing field `{key}`"),
    })
}

impl TryFrom<Value> for Config {
    type Error = String;

    fn try_from(json: Value) -> Result<Self, String> {
        let size = |key| read::<NonZeroU32>(&json, key).map(|it| it.get() as usize);
        let size_or = |key, usual| if json[key].is_null() { Ok(usual) } else { size(key) };
        let (width, heads) = (size("hidden_size")?, size("num_attention_heads")?);
        // These are read later, and checked before the weights are downloaded.
        size_or("intermediate_size", 1)?;
        read::<Option<usize>>(&json, "sliding_window")?;
        Ok(Self {
            vocabulary: size("vocab_size")?,
            context: read::<Option<usize>>(&json, "max_position_embeddings")?.unwrap_or(2048),
            layers: size("num_hidden_layers")?,
            width,
            heads,
            key_heads: size_or("num_key_value_heads", heads)?,
            head_size: size_or("head_dim", width / heads)?,
            eps: read::<Option<f32>>(&json, "rms_norm_eps")?.unwrap_or(1e-6),
            activation: read::<Option<_>>(&json, "hidden_act")?.unwrap_or(Activation::Silu),
            rope: RopeConfig::deserialize(&json).map_err(|it| it.to_string())?,
            json,
        })
    }
}

impl Config {
    /// Adds the keys of `defaults`, which is JSON, that a config leaves out. A `null` stays, since it means "none".
    pub fn fill(json: &mut Value, defaults: &str) {
        let defaults: Value = defaults.parse().expect("the defaults are JSON");
        for (key, value) in defaults.as_object().into_iter().flatten() {
            let is_given = match key.as_str() {
                "rope_parameters" => is_set(&json[key]) || is_set(&json["rope_scaling"]),
                _ => json.get(key).is_some(),
            };
            if !is_given {
                json[key] = value.clone();
            }
        }
    }

    /// Has an older name of a setting prevail, if the config has it.
    pub fn alias(json: &mut Value, alias: &str, key: &str) {
        if !json[alias].is_null() {
            json[key] = json[alias].clone();
        }
    }

    pub fn is(&self, model_type: &str) -> bool {
        self.json["model_type"] == model_type
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        read(&self.json, key).map_err(|problem| Error::invalid("config.json", problem))
    }

    /// A positive one.
    pub fn size(&self, key: &str) -> Result<usize> {
        Ok(self.get::<NonZeroU32>(key)?.get() as usize)
    }

    /// Without the key it is false.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get::<Option<bool>>(key)?.unwrap_or(false))
    }

    /// The `sliding_window`, if a layer slides.
    pub fn window_if(&self, slides: bool) -> Result<Option<usize>> {
        Ok(self.get::<Option<usize>>("sliding_window")?.filter(|_| slides))
    }

    /// Whether a layer has the type `other`, where the rest have full attention. Without `layer_types`, it is as `usual`.
    pub fn has_type(&self, layer: usize, other: &str, usual: bool) -> Result<bool> {
        let types = &self.json["layer_types"];
        require!(
            types.is_null() || types[layer] == FULL || types[layer] == other,
            "config.json",
            "layer_types must have {FULL} or {other} for each of the {} layers, and has {} for layer {layer}",
            self.layers,
            types[layer]
        );
        Ok(if types.is_null() { usual } else { types[layer] == other })
    }

    /// Whether a layer is not the last of each `period`.
    pub fn is_within(&self, layer: usize, period: &str) -> Result<bool> {
        Ok(!(layer + 1).is_multiple_of(self.size(period)?))
    }

    pub fn usual_rope(&self) -> Result<Rope> {
        Rope::new(&self.rope, self.head_size, self.context)
    }

    /// One of the model's width.
    pub fn norm(&self, weights: &Weights<'_>, name: &str) -> Result<RmsNorm> {
        weights.at(name).rms_norm(self.width, self.eps)
    }

    /// Those before a block's two steps, by Llama's names.
    pub fn block_norms(&self, weights: &Weights<'_>) -> Result<[RmsNorm; 2]> {
        Ok([
            self.norm(weights, "input_layernorm")?,
            self.norm(weights, "post_attention_layernorm")?,
        ])
    }

    /// Those of each head's queries and keys.
    pub fn head_norms(&self, attention: &Weights<'_>) -> Result<[RmsNorm; 2]> {
        let norm = |name: &str| attention.at(name).rms_norm(self.head_size, self.eps);
        Ok([norm("q_norm")?, norm("k_norm")?])
    }
}
