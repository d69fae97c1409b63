//! The config.json and generation_config.json that a GGUF file's metadata stands for.

use serde_json::{Value, json};

use super::GgufModel;
use crate::{DType, Device, Result, models::config::is_set};

/// Llama 3 stores its RoPE scaling as a divisor for each frequency, and Phi-3 as two.
pub(super) const ROPE_FACTORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// Keys for computations that most architectures lack, each with the number at which it is off.
const UNSUPPORTED: [(&str, f64); 18] = [
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("expert_gating_func", 1.0),
    ("expert_group_count", 1.0),
    ("expert_weights_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("logit_scale", 1.0),
    ("nextn_predict_layers", 0.0),
    ("realtime_delay_tokens", 0.0),
    ("residual_scale", 1.0),
    ("rope.scaling.alpha", 1.0),
    ("rope.scaling.yarn_beta_fast", 32.0),
    ("rope.scaling.yarn_beta_slow", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

/// `pooling_type` in a reranker.
const POOLS_TO_A_SCORE: u64 = 4;
/// The other values of `pooling_type`, with their names in sentence-transformers.
const POOLINGS: [(u64, &str); 3] = [(1, "mean"), (2, "cls"), (3, "lasttoken")];

/// The tokens that llama.cpp's penalty for repeating looks back on, unless the file says.
const PENALTY_WINDOW: i64 = 64;

impl GgufModel {
    /// The value of a key under the architecture's name, such as `rope.freq_base`, or `null`.
    pub fn setting(&self, key: &str) -> &Value {
        self.get(&format!("{}.{key}", self.form.architecture))
    }

    /// A [setting](Self::setting) that must be a positive number.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size =
            self.setting(key).as_u64().and_then(|it| u32::try_from(it).ok()).filter(|&it| it > 0);
        let lacking =
            || self.refusal(format!("its {}.{key} is no positive number", self.form.architecture));
        Ok(size.ok_or_else(lacking)? as usize)
    }

    /// The same, or the first such in a list that the form honours.
    fn first_size(&self, key: &str) -> Result<usize> {
        let listed = self.setting(key).as_array().filter(|_| self.form.honoured.contains(&key));
        let first = listed
            .into_iter()
            .flatten()
            .filter_map(|it| u32::try_from(it.as_u64()?).ok())
            .find(|&it| it > 0);
        first.map_or_else(|| self.size(key), |it| Ok(it as usize))
    }

    pub(super) fn layers(&self) -> Result<usize> {
        Ok(self.size("block_count")?.saturating_sub(self.size("nextn_predict_layers").unwrap_or(0)))
    }

    /// The `layer_types` of transformers, in a model with sliding windows. Unless the file says otherwise, the last block of
    /// each `period` has none.
    pub fn layer_types(&self, period: usize) -> Result<Value> {
        let (key, layers) =
            ("attention.sliding_window_pattern", self.layers()?.min(self.file.names().count()));
        let slides = |layer: usize| match self.setting(key) {
            Value::Array(_) => is_set(&self.setting(key)[layer]),
            _ => !(layer + 1).is_multiple_of(self.size(key).unwrap_or(period)),
        };
        Ok((0..layers)
            .map(|it| if slides(it) { "sliding_attention" } else { "full_attention" })
            .collect())
    }

    pub(super) fn head_size(&self) -> Result<usize> {
        let usual = |_| Ok(self.size("embedding_length")? / self.size("attention.head_count")?);
        self.size("attention.key_length").or_else(usual)
    }

    /// Whether the file has a tensor, by its name there.
    pub fn has(&self, tensor: &str) -> bool {
        self.file.names().any(|name| name == tensor)
    }

    fn check_settings(&self) -> Result<()> {
        let is_on = |(key, off): &(&str, f64)| {
            is_set(self.setting(key))
                && self.setting(key).as_f64() != Some(*off)
                && !self.form.honoured.contains(key)
        };
        let differs_from_keys =
            |key: &&str| self.size(key).is_ok_and(|size| Some(size) != self.head_size().ok());
        let unsupported = (UNSUPPORTED.into_iter().find(is_on).map(|it| it.0))
            .or((self.setting("attention.causal") == false).then_some("attention.causal"))
            .or(Some("attention.value_length").filter(differs_from_keys));
        if let Some(key) = unsupported {
            let (architecture, value) = (self.form.architecture, self.setting(key));
            return Err(
                self.refusal(format!("its {architecture}.{key} = {value} is not supported"))
            );
        }
        match self.setting("pooling_type") == POOLS_TO_A_SCORE {
            true => Err(crate::models::config::classifier_refusal(self, "pooling_type")),
            false => Ok(()),
        }
    }

    pub(super) fn generation_config(&self) -> Value {
        let sampling = |key: &str| self.get(&format!("general.sampling.{key}"));
        let mut config = json!({
            "eos_token_id": self.end_tokens(),
            "suppress_tokens": self.vocabulary("suppress_tokens"),
            "repetition_penalty": sampling("penalty_repeat"),
        });
        let window = sampling("penalty_last_n").as_i64().unwrap_or(PENALTY_WINDOW);
        if window >= 0 && !config["repetition_penalty"].is_null() {
            config["penalty_last_n"] = json!(window);
        }
        for key in ["top_k", "top_p", "min_p", "mirostat", "xtc_probability"] {
            config[key] = sampling(key).clone();
        }
        without_nulls(config)
    }

    pub(super) async fn config(&self) -> Result<Value> {
        self.check_settings()?;
        self.config_with(self.rope_scaling(self.head_size()?).await?)
    }

    /// All that the header alone gives.
    pub(super) fn config_with(&self, rope_scaling: Value) -> Result<Value> {
        // A file may hold a tokenizer alone.
        let vocabulary = match self.has("token_embd.weight") {
            true => self.file.entry("token_embd.weight")?.shape.first().copied(),
            false => self.get("tokenizer.ggml.tokens").as_array().map(Vec::len),
        };
        let mut config = self.usual_config(rope_scaling)?;
        config["vocab_size"] = json!(vocabulary);
        (self.form.edit_config)(self, &mut config)?;
        // An edit may have made a new config.
        config["vocab_size"] = json!(vocabulary);
        config["tie_word_embeddings"] = json!(!self.has("output.weight"));
        config["eos_token_id"] = json!(self.marked_end_tokens());
        if !self.is_version_1 {
            let pooling = POOLINGS.iter().find(|it| self.setting("pooling_type") == it.0);
            config["pooling_mode"] = json!(pooling.map(|it| it.1));
        }
        Ok(without_nulls(config))
    }

    fn usual_config(&self, rope_scaling: Value) -> Result<Value> {
        if self.size("expert_count").is_ok() && !self.form.honoured.contains(&"expert_count") {
            return Err(
                self.refusal("it is a mixture of experts (expert_count), which is not supported")
            );
        }
        let (heads, head_size) = (self.size("attention.head_count")?, self.head_size()?);
        let rotated = self.size("rope.dimension_count").unwrap_or(head_size);
        let may_rotate_part = self.form.honoured.contains(&"rope.dimension_count");
        if rotated != head_size && !may_rotate_part {
            return Err(self.refusal(format!(
                "its rope.dimension_count is {rotated}, and only whole heads of {head_size} can be rotated"
            )));
        }
        let key_heads = match self.setting("attention.head_count_kv") {
            Value::Null => heads,
            _ => self.first_size("attention.head_count_kv")?,
        };
        let inner = match self.setting("feed_forward_length") {
            Value::Null if self.size("expert_count").is_ok() => None,
            _ => Some(self.first_size("feed_forward_length")?),
        };
        Ok(json!({
            "model_type": self.form.architecture,
            "hidden_size": self.size("embedding_length")?,
            "intermediate_size": inner,
            "num_hidden_layers": self.layers()?,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "head_dim": head_size,
            "max_position_embeddings": self.size("context_length")?,
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "attention_bias": self.has("blk.0.attn_q.bias"),
            "mlp_bias": self.has("blk.0.ffn_up.bias"),
            "rope_theta": self.setting("rope.freq_base"),
            "rope_scaling": rope_scaling,
            // The product with the size of a head is rounded down.
            "partial_rotary_factor": may_rotate_part.then(|| (rotated as f64 / head_size as f64).next_up()),
            "num_local_experts": self.size("expert_count").ok(),
            "num_experts_per_tok": self.size("expert_used_count").ok(),
            "moe_intermediate_size": self.size("expert_feed_forward_length").ok(),
        }))
    }

    async fn rope_scaling(&self, head_size: usize) -> Result<Value> {
        let kind = self.setting("rope.scaling.type").as_str().unwrap_or("linear");
        let stored = |own: &'static str| [own, ROPE_FACTORS[0]].into_iter().find(|it| self.has(it));
        let lists = [stored(ROPE_FACTORS[1]), stored(ROPE_FACTORS[2])];
        let has_divisors = lists != [None; 2];
        if !matches!(
            (kind, has_divisors),
            ("none" | "linear", _) | ("yarn", false) | ("longrope", true)
        ) {
            let beside = lists[0].map_or(String::new(), |it| format!(" beside {it}"));
            return Err(
                self.refusal(format!("its rope.scaling.type {kind}{beside} is not supported"))
            );
        }
        let factor =
            ["rope.scaling.factor", "rope.scale_linear"].map(|key| self.setting(key).as_f64());
        let factor =
            factor[0].or(factor[1]).filter(|&it| it > 0.0 && kind != "none").unwrap_or(1.0);
        let amplitude = self.setting("rope.scaling.attn_factor").as_f64().unwrap_or(1.0);
        if kind == "yarn" {
            let trained = self.size("rope.scaling.original_context_length");
            let yarn = |key: &str| self.setting(&format!("rope.scaling.yarn_{key}"));
            let growth = |rate: f64| 1.0 + 0.1 * rate * factor.max(1.0).ln();
            return Ok(without_nulls(json!({
                "beta_fast": yarn("beta_fast"), "beta_slow": yarn("beta_slow"), "truncate": yarn("truncate"),
                "rope_type": kind, "factor": factor,
                "original_max_position_embeddings": trained.or_else(|_| self.size("context_length"))?,
                "attention_factor": amplitude * growth(1.0) / growth(yarn("log_multiplier").as_f64().unwrap_or(0.0)),
            })));
        }
        if !has_divisors && amplitude == 1.0 {
            return Ok(json!(
                (factor != 1.0).then(|| json!({ "rope_type": kind, "factor": factor }))
            ));
        }
        // The size is not checked against the weights yet.
        let mut divisors = lists.map(|_| vec![factor as f32; (head_size / 2).min(1 << 16)]);
        for (own, name) in
            divisors.iter_mut().zip(lists).filter_map(|(own, name)| Some((own, name?)))
        {
            *own = self
                .file
                .load(name, &Device::cpu())?
                .to_dtype(DType::F32)?
                .mul(factor)?
                .to_vec::<f32>()
                .await?;
        }
        Ok(json!({
            "rope_type": "longrope", "short_factor": divisors[0], "long_factor": divisors[1],
            "factor": 1.0, "attention_factor": amplitude,
        }))
    }
}

/// What the file leaves out takes its default, in transformers too.
fn without_nulls(mut config: Value) -> Value {
    config.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    config
}
