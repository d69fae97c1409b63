//! Tiny models as GGUF files, in llama.cpp's conventions.

use std::{f64::consts::TAU, path::Path};

use coracle::{DType, Device, Tensor, formats::Gguf};
use coracle_native::{Wait, write_atomically_with};
use serde_json::{Map, Value, json};

use crate::{
    harness::Outcome,
    tiny::{Tiny, byte_tokens},
};

/// The contents of a file, which a test may change before it is written.
#[derive(Clone)]
pub struct GgufFile {
    /// Its header's keys.
    pub metadata: Map<String, Value>,
    /// Each is stored in its own dtype.
    pub tensors: Vec<(String, Tensor)>,
}

/// Replacements, in order, that lead from the names of transformers to those of GGUF.
const RENAMES: &str = "model.layers=blk transformer.h=blk model.embed_tokens=token_embd transformer.wte=token_embd \
    transformer.wpe=position_embd model.norm=output_norm transformer.ln_f=output_norm lm_head=output \
    input_layernorm=attn_norm ln_1=attn_norm post_attention_layernorm=ffn_norm ln_2=ffn_norm \
    self_attn.o_proj=attn_output attn.c_proj=attn_output attn.c_attn=attn_qkv self_attn.=attn_ \
    mlp.c_fc=ffn_up mlp.c_proj=ffn_down mlp.=ffn_ _proj=";

/// A key under the architecture's name, and the keys of a config.json that may have its value.
const SETTINGS: [(&str, &str); 12] = [
    ("context_length", "max_position_embeddings n_positions"),
    ("embedding_length", "hidden_size n_embd"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers n_layer"),
    ("attention.head_count", "num_attention_heads n_head"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("rope.freq_base", "rope_parameters/rope_theta"),
    ("rope.scaling.factor", "rope_parameters/factor"),
    ("rope.scaling.original_context_length", "rope_parameters/original_max_position_embeddings"),
];

impl GgufFile {
    /// A model with a config.json like this, its tokenizer of single bytes, and no tensors yet.
    pub fn with_config(config: &Value) -> Self {
        let kind = config["model_type"].as_str().unwrap_or_default();
        let mut file = Self { metadata: Map::new(), tensors: Vec::new() };
        file.set("general.architecture", kind);
        for (key, sources) in SETTINGS {
            let found = sources.split(' ').find_map(|it| config.pointer(&format!("/{it}")));
            found
                .filter(|it| !it.is_null())
                .inspect(|&value| file.set(&format!("{kind}.{key}"), value.clone()));
        }
        match config["rope_parameters"]["rope_type"].as_str() {
            Some(scaling @ ("linear" | "yarn")) => {
                file.set(&format!("{kind}.rope.scaling.type"), scaling)
            }
            _ => drop(file.metadata.remove(&format!("{kind}.rope.scaling.factor"))),
        }
        config["n_embd"].as_u64().inspect(|&width| file.set("gpt2.feed_forward_length", 4 * width));
        file.set("tokenizer.ggml.model", "gpt2");
        file.set("tokenizer.ggml.pre", "gpt-2");
        file.set("tokenizer.ggml.tokens", byte_tokens().map(String::from).collect::<Vec<_>>());
        file.set("tokenizer.chat_template", crate::tiny::TEMPLATE);
        file
    }

    /// The same model as a tiny one.
    pub fn of(tiny: &Tiny) -> Outcome<Self> {
        let (config, mut file) = (&tiny.config, Self::with_config(&tiny.config));
        for name in tiny.shapes.keys() {
            let renames = RENAMES.split(' ').filter_map(|it| it.split_once('='));
            let new = renames.fold(name.clone(), |name, (from, to)| name.replace(from, to));
            let mut tensor = tiny.weight(name)?;
            if config["model_type"] == "gpt2" && new.starts_with("blk") {
                tensor = tensor.transpose(0, -1)?;
            } else if config["model_type"] == "llama"
                && (new.contains("_q.") || new.contains("_k."))
            {
                let half = config["head_dim"].as_i64().ok_or("it has no head_dim")? / 2;
                tensor = tensor.unflatten(0, [-1, 2, half])?.transpose(1, 2)?.flatten(0, 2)?;
            }
            file.tensors.push((new, tensor));
        }
        if config["rope_parameters"]["rope_type"] == "llama3" {
            file.tensors.push(("rope_freqs.weight".into(), llama3_divisors(config)?));
        }
        Ok(file)
    }

    /// Sets a key.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(key.into(), value.into());
    }

    /// Writes it as one file.
    pub fn write(&self, path: &Path) -> Outcome {
        let tensors: Vec<(&str, _, DType)> =
            self.tensors.iter().map(|(name, it)| (&name[..], it, it.dtype())).collect();
        Ok(write_atomically_with(path, |sink| Gguf::write(&tensors, &self.metadata, sink).wait())?)
    }

    /// Writes it as `<stem>-00001-of-00003.gguf` and so on.
    pub fn write_in_three(&self, stem: &Path) -> Outcome {
        for (number, tensors) in self.tensors.chunks(self.tensors.len().div_ceil(3)).enumerate() {
            let metadata = if number == 0 { self.metadata.clone() } else { Map::new() };
            let mut part = Self { metadata, tensors: tensors.into() };
            part.set("split.no", number);
            part.set("split.count", json!(3));
            part.set("split.tensors.count", self.tensors.len());
            part.write(format!("{}-{:05}-of-00003.gguf", stem.display(), number + 1).as_ref())?;
        }
        Ok(())
    }
}

/// What Llama 3's scaling divides each frequency by.
fn llama3_divisors(config: &Value) -> Outcome<Tensor> {
    let keys = [
        "rope_theta",
        "factor",
        "low_freq_factor",
        "high_freq_factor",
        "original_max_position_embeddings",
    ];
    let [theta, factor, low, high, context] =
        keys.map(|it| config["rope_parameters"][it].as_f64().unwrap());
    let pairs = config["head_dim"].as_u64().ok_or("it has no head_dim")? / 2;
    let divisor = |pair| {
        let turns = context * theta.powf(-(pair as f64) / pairs as f64) / TAU;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok(Tensor::from_vec((0..pairs).map(divisor).collect(), pairs as usize, &Device::cpu())?)
}
