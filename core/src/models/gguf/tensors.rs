//! The tensors of a GGUF file, with the names and layouts of transformers.

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::{GgufModel, OWN};
use crate::{BoxFuture, ByteSource, Device, Result, Tensor};

/// A layer's name in GGUF, in Llama, and in GPT-2. `#` is the number of a block.
const NAMES: [[&str; 3]; 16] = [
    ["token_embd", "model.embed_tokens", "transformer.wte"],
    ["position_embd", "", "transformer.wpe"],
    ["output_norm", "model.norm", "transformer.ln_f"],
    ["output", "lm_head", "lm_head"],
    ["attn_norm", "model.layers.#.input_layernorm", "transformer.h.#.ln_1"],
    ["attn_qkv", "", "transformer.h.#.attn.c_attn"],
    ["attn_q", "model.layers.#.self_attn.q_proj", ""],
    ["attn_k", "model.layers.#.self_attn.k_proj", ""],
    ["attn_v", "model.layers.#.self_attn.v_proj", ""],
    ["attn_q_norm", "model.layers.#.self_attn.q_norm", ""],
    ["attn_k_norm", "model.layers.#.self_attn.k_norm", ""],
    ["attn_output", "model.layers.#.self_attn.o_proj", "transformer.h.#.attn.c_proj"],
    ["ffn_norm", "model.layers.#.post_attention_layernorm", "transformer.h.#.ln_2"],
    ["ffn_gate", "model.layers.#.mlp.gate_proj", ""],
    ["ffn_up", "model.layers.#.mlp.up_proj", "transformer.h.#.mlp.c_fc"],
    ["ffn_down", "model.layers.#.mlp.down_proj", "transformer.h.#.mlp.c_proj"],
];

impl GgufModel {
    /// Whether the model that the metadata describes has this tensor. llama.cpp uses whatever biases
    /// there are, and refuses a file with a tensor that it does not use.
    fn uses(&self, block: &str, layer: &str, part: &str) -> bool {
        let kind = self.architecture.as_str();
        let is_in_block = layer.starts_with("attn_") || layer.starts_with("ffn_");
        let is_a_block =
            |it: usize| it.to_string() == block && it < self.size("block_count").unwrap_or(0);
        let is_placed =
            if is_in_block { block.parse().is_ok_and(is_a_block) } else { block.is_empty() };
        let is_known = match (layer, part) {
            ("attn_q_norm" | "attn_k_norm", "weight") => kind == "qwen3",
            (_, "weight") => true,
            (_, "bias") if kind == "gpt2" => is_in_block || layer == "output_norm",
            ("attn_q" | "attn_k" | "attn_v", "bias") => self.has("blk.0.attn_q.bias"),
            ("attn_output", "bias") => kind != "qwen2" && self.has("blk.0.attn_q.bias"),
            ("ffn_gate" | "ffn_up" | "ffn_down", "bias") => {
                kind == "llama" && self.has("blk.0.ffn_up.bias")
            }
            _ => false,
        };
        is_placed && is_known
    }

    pub(super) fn tensor(&self, name: &str, device: &Device) -> Result<(String, Tensor)> {
        if self.architecture == OWN {
            return Ok((name.into(), self.file.load(name, device)?));
        }
        let is_gpt2 = self.architecture == "gpt2";
        let (block, layer, part) = match name.split('.').collect::<Vec<_>>()[..] {
            ["blk", block, layer, part] => (block, layer, part),
            [layer, part] => ("", layer, part),
            _ => Default::default(),
        };
        let row = NAMES.iter().find(|row| row[0] == layer);
        let unknown =
            || self.refusal(format!("the tensor {name} is no part of a model that is supported"));
        let pattern = row.map(|row| row[1 + usize::from(is_gpt2)]).filter(|it| !it.is_empty());
        let renamed = format!("{}.{part}", pattern.ok_or_else(unknown)?.replace('#', block));
        if !self.uses(block, layer, part) {
            return Err(self.refusal(format!(
                "the tensor {name} ({renamed}) is not supported in this {} model",
                self.architecture
            )));
        }

        let tensor = self.file.load(name, device)?;
        let tensor = match layer {
            // GPT-2 has its weights as [inputs, outputs].
            _ if is_gpt2 && !block.is_empty() && tensor.ndim() == 2 => tensor.transpose(0, 1)?,
            "attn_q" | "attn_k" if self.architecture == "llama" && tensor.numel() > 0 => {
                let (file, start, shape, dtype) = self.file.locate(name)?;
                let (rows, head_rows) = (shape.first().copied().unwrap_or(1), self.head_size()?);
                let size = dtype.bytes(tensor.numel());
                if !(rows.is_multiple_of(head_rows)
                    && head_rows % 2 == 0
                    && size % rows as u64 == 0)
                {
                    return Err(self.refusal(format!("{name} is not made of heads of {head_rows}")));
                }
                let heads =
                    HalvedHeads { file, start, size, row_bytes: size / rows as u64, head_rows };
                Tensor::from_source(Arc::new(heads), 0, shape, dtype, device)?
            }
            _ => tensor,
        };
        Ok((renamed, tensor))
    }
}

/// In a GGUF Llama, the two rows that RoPE turns together are neighbours. This shows them half a head
/// apart, where transformers has them, so that one adapter fits both forms of a model.
struct HalvedHeads {
    file: Arc<dyn ByteSource>,
    start: u64,
    size: u64,
    row_bytes: u64,
    head_rows: usize,
}

impl ByteSource for HalvedHeads {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(async move {
            let head_bytes = self.row_bytes * self.head_rows as u64;
            let first = range.start / head_bytes * head_bytes;
            let stored = self.start + first..self.start + range.end.next_multiple_of(head_bytes);
            let stored = self.file.read_exact(stored).await?;
            let mut shown = Vec::with_capacity(stored.len());
            for head in stored.chunks(head_bytes as usize) {
                for half in [0, 1] {
                    let rows = head.chunks(self.row_bytes as usize).skip(half).step_by(2);
                    rows.for_each(|row| shown.extend_from_slice(row));
                }
            }
            shown.truncate((range.end - first) as usize);
            shown.drain(..(range.start - first) as usize);
            Ok(shown.into())
        })
    }
}
