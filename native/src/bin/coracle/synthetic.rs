//! Random data for benchmarks, so that they need no download.

use std::{collections::BTreeMap, sync::Arc};

use coracle::{
    BoxFuture, ByteSource, Device, Result, Tensor, bf16,
    formats::{Files, SafeTensors},
};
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

/// A model with the shape of SmolLM2-135M.
pub struct SyntheticModel(BTreeMap<&'static str, Arc<dyn ByteSource>>);

impl SyntheticModel {
    pub async fn new() -> Result<Self> {
        let (vocabulary, width, inner, layers, keys) = (49_152, 576, 1536, 30, 192);
        let config = json!({
            "model_type": "llama", "vocab_size": vocabulary, "hidden_size": width,
            "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": 9,
            "num_key_value_heads": 3, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        });
        let noise = |shape: &[usize]| bf16_noise(shape, &Device::cpu());
        let mut tensors = vec![
            ("model.embed_tokens.weight".to_owned(), noise(&[vocabulary, width])?),
            ("model.norm.weight".to_owned(), noise(&[width])?),
        ];
        for (name, shape) in [
            ("input_layernorm", &[width][..]),
            ("post_attention_layernorm", &[width]),
            ("self_attn.q_proj", &[width, width]),
            ("self_attn.k_proj", &[keys, width]),
            ("self_attn.v_proj", &[keys, width]),
            ("self_attn.o_proj", &[width, width]),
            ("mlp.gate_proj", &[inner, width]),
            ("mlp.up_proj", &[inner, width]),
            ("mlp.down_proj", &[width, inner]),
        ] {
            // Each layer still gets bytes of its own in the file.
            let tensor = noise(shape)?;
            tensors.extend(
                (0..layers)
                    .map(|layer| (format!("model.layers.{layer}.{name}.weight"), tensor.clone())),
            );
        }
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let weights = SafeTensors::serialize(&named, &BTreeMap::new()).await?;
        let files =
            [("config.json", config.to_string().into_bytes()), ("model.safetensors", weights)];
        Ok(Self(files.into_iter().map(|(name, bytes)| (name, Arc::new(bytes) as _)).collect()))
    }
}

impl Files for SyntheticModel {
    fn name(&self) -> &str {
        "synthetic 135M model"
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(std::future::ready(Ok(self.0.get(file).cloned())))
    }
}
