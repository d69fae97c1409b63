//! Random data for benchmarks, so that they need no download.

use std::{collections::BTreeMap, sync::Arc};

use crate::Wait;
use coracle::{BlockFormat, BoxFuture, ByteSource, Device, Result, Tensor, bf16, formats::Files};
use serde_json::json;

/// Small values with no short period.
pub fn noise(count: usize) -> impl Iterator<Item = f32> {
    let mixed = (0..count as u32)
        .map(|at| at.wrapping_mul(0x9e37_79b9))
        .map(|it| (it ^ (it >> 15)).wrapping_mul(0x85eb_ca6b));
    mixed.map(|bits| bits.cast_signed() as f32 * (0.05 / i32::MAX as f32))
}

pub fn bf16_noise(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::from_vec(noise(shape.iter().product()).map(bf16::from_f32).collect(), shape, device)
}

/// A model with the layers of SmolLM2-135M.
#[derive(Clone, Copy)]
pub struct SyntheticModel {
    format: Option<BlockFormat>,
    vocabulary: usize,
    head_size: usize,
}

const LAYERS: usize = 30;

impl SyntheticModel {
    /// Its full size, in bf16 or quantised.
    pub fn new(format: Option<BlockFormat>) -> Self {
        Self { format, vocabulary: 49_152, head_size: 64 }
    }

    /// The same dispatches with next to no work in them.
    pub fn narrow() -> Self {
        Self { format: None, vocabulary: 64, head_size: 4 }
    }

    fn tensors(&self, device: &Device) -> Result<BTreeMap<String, Tensor>> {
        let [width, keys, inner] = [9, 3, 24].map(|heads| heads * self.head_size);
        let mut tensors = BTreeMap::new();
        for (name, shape) in [
            ("embed_tokens", &[self.vocabulary, width][..]),
            ("norm", &[width]),
            ("layers.#.input_layernorm", &[width]),
            ("layers.#.post_attention_layernorm", &[width]),
            ("layers.#.self_attn.q_proj", &[width, width]),
            ("layers.#.self_attn.k_proj", &[keys, width]),
            ("layers.#.self_attn.v_proj", &[keys, width]),
            ("layers.#.self_attn.o_proj", &[width, width]),
            ("layers.#.mlp.gate_proj", &[inner, width]),
            ("layers.#.mlp.up_proj", &[inner, width]),
            ("layers.#.mlp.down_proj", &[width, inner]),
        ] {
            let mut weight = bf16_noise(shape, &Device::cpu())?;
            if let (Some(format), [_, _]) = (self.format, shape) {
                weight = weight.quantize(format).wait()?;
            }
            for layer in 0..if name.contains('#') { LAYERS } else { 1 } {
                // Each layer gets bytes of its own, so that none finds them in a cache.
                let bytes = Arc::new(weight.to_bytes().wait()?);
                let name = format!("model.{}.weight", name.replace('#', &layer.to_string()));
                tensors.insert(name, Tensor::from_source(bytes, 0, shape, weight.dtype(), device)?);
            }
        }
        Ok(tensors)
    }
}

impl Files for SyntheticModel {
    fn name(&self) -> &str {
        "the synthetic model"
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        let config = json!({
            "model_type": "llama", "vocab_size": self.vocabulary, "hidden_size": 9 * self.head_size,
            "intermediate_size": 24 * self.head_size, "num_hidden_layers": LAYERS,
            "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
            "tie_word_embeddings": true,
        });
        let found = (file == "config.json").then(|| Arc::new(config.to_string().into_bytes()) as _);
        Box::pin(std::future::ready(Ok(found)))
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        Some(self.tensors(device))
    }
}
