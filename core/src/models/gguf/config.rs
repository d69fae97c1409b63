//! The config.json that a GGUF file's metadata stands for.

use serde_json::{Value, json};

use super::GgufModel;
use crate::{DType, Device, Result};

/// Llama 3 stores its RoPE scaling as a divisor for each frequency.
pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";

impl GgufModel {
    /// A key under the architecture's name.
    fn setting(&self, key: &str) -> &Value {
        self.get(&format!("{}.{key}", self.architecture))
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        let size =
            self.setting(key).as_u64().and_then(|it| u32::try_from(it).ok()).filter(|&it| it > 0);
        let lacking =
            || self.refusal(format!("its {}.{key} is no positive number", self.architecture));
        Ok(size.ok_or_else(lacking)? as usize)
    }

    pub(super) fn head_size(&self) -> Result<usize> {
        let usual = |_| Ok(self.size("embedding_length")? / self.size("attention.head_count")?);
        self.size("attention.key_length").or_else(usual)
    }

    fn has(&self, tensor: &str) -> bool {
        self.file.names().any(|name| name == tensor)
    }

    pub(super) async fn config(&self) -> Result<Value> {
        let (_, _, embedding, _) = self.file.locate("token_embd.weight")?;
        let mut config = match self.architecture.as_str() {
            "gpt2" => json!({
                "n_embd": self.size("embedding_length")?,
                "n_inner": self.size("feed_forward_length")?,
                "n_layer": self.size("block_count")?,
                "n_head": self.size("attention.head_count")?,
                "n_positions": self.size("context_length")?,
                "layer_norm_epsilon": self.setting("attention.layer_norm_epsilon"),
            }),
            _ => self.llama_config().await?,
        };
        config["model_type"] = json!(self.architecture);
        if self.architecture == "llama" && self.size("attention.sliding_window").is_ok() {
            config["model_type"] = json!("mistral");
            config["sliding_window"] = self.setting("attention.sliding_window").clone();
        }
        config["vocab_size"] = json!(embedding.first());
        config["tie_word_embeddings"] = json!(!self.has("output.weight"));
        config["eos_token_id"] = json!(self.end_tokens());
        // What the file leaves out takes its default, in transformers too.
        config.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        Ok(config)
    }

    async fn llama_config(&self) -> Result<Value> {
        if self.size("expert_count").is_ok() {
            return Err(self.refusal("it is a mixture of experts, which is not supported"));
        }
        let (heads, head_size) = (self.size("attention.head_count")?, self.head_size()?);
        let rotated = self.size("rope.dimension_count").unwrap_or(head_size);
        let key_heads = Some(self.setting("attention.head_count_kv")).filter(|it| !it.is_null());
        Ok(json!({
            "hidden_size": self.size("embedding_length")?,
            "intermediate_size": self.size("feed_forward_length")?,
            "num_hidden_layers": self.size("block_count")?,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads.unwrap_or(&json!(heads)),
            "head_dim": head_size,
            "max_position_embeddings": self.size("context_length")?,
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "attention_bias": self.has("blk.0.attn_q.bias"),
            "mlp_bias": self.has("blk.0.ffn_up.bias"),
            "rope_theta": self.setting("rope.freq_base"),
            "partial_rotary_factor": rotated as f64 / head_size as f64,
            "rope_scaling": self.rope_scaling().await?,
        }))
    }

    async fn rope_scaling(&self) -> Result<Value> {
        if self.has(ROPE_FACTORS) {
            let factors = self.file.load(ROPE_FACTORS, &Device::cpu())?.to_dtype(DType::F32)?;
            let factors = factors.to_vec::<f32>().await?;
            return Ok(json!({
                "rope_type": "longrope", "short_factor": factors, "long_factor": factors,
                "factor": 1.0, "attention_factor": 1.0,
            }));
        }
        let factor =
            ["rope.scaling.factor", "rope.scale_linear"].map(|key| self.setting(key).as_f64());
        let kind = self.setting("rope.scaling.type").as_str().unwrap_or("linear");
        Ok(match factor[0].or(factor[1]).filter(|&it| it > 0.0 && kind != "none") {
            Some(factor) if kind == "yarn" => json!({
                "rope_type": kind, "factor": factor,
                "original_max_position_embeddings": self.size("rope.scaling.original_context_length").or_else(|_| self.size("context_length"))?,
            }),
            Some(factor) => json!({ "rope_type": kind, "factor": factor }),
            None => Value::Null,
        })
    }
}
