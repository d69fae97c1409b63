//! The tensors of a GGUF file, with the names and layouts of transformers.

use std::{borrow::Cow, collections::BTreeMap, ops::Range, sync::Arc};

use serde_json::Value;

use super::{GgufModel, OWN, config::ROPE_FACTORS};
use crate::{
    BoxFuture, ByteSource, DType, Device, Error, Result, Tensor,
    formats::GgufEntry,
    models::{config::Config, recoded::mapped, store::Store},
};

impl GgufModel {
    pub(super) fn tensors(&self, device: &Device) -> Result<BTreeMap<String, Tensor>> {
        if self.form.architecture == OWN {
            let tensors = self.file.names().map(|it| Ok((it.into(), self.file.load(it, device)?)));
            return tensors.collect::<Result<Vec<_>>>().map(crate::models::maps::gathered);
        }
        let (mut tensors, mut origins) = (BTreeMap::new(), BTreeMap::new());
        let is_in_config = |name: &str| ROPE_FACTORS.contains(&name) && self.form.has_rope_factors;
        // The last blocks of some files guess further tokens.
        let guessing = self.layers().unwrap_or(0)..self.size("block_count").unwrap_or(0);
        let guesses = |name: &str| {
            parts_of(name).0.and_then(|it| it.parse().ok()).is_some_and(|it| guessing.contains(&it))
        };
        for name in self.file.names().filter(|name| !is_in_config(name) && !guesses(name)) {
            let (renamed, tensor) = self.tensor(name, device)?;
            for (renamed, tensor) in (self.form.edit_tensor)(self, renamed, tensor)? {
                if let Some(other) = origins.insert(renamed.clone(), name) {
                    return Err(
                        self.refusal(format!("both {other} and {name} stand for {renamed}"))
                    );
                }
                tensors.insert(renamed, tensor);
            }
        }
        match self.first_unused(&tensors) {
            Some(renamed) => Err(self.unsupported(format!("{} ({renamed})", origins[&renamed]))),
            None => Ok(tensors),
        }
    }

    /// llama.cpp uses whatever biases there are, and refuses a file with a tensor that it does not
    /// use. If the model cannot be built at all, loading it says why.
    fn first_unused(&self, tensors: &BTreeMap<String, Tensor>) -> Option<String> {
        let json = self.config_with(Value::Null).ok()?;
        let Config::Language(family) = Config::parse(&json).ok()? else { return None };
        let store = Store::of(self.file.name(), tensors.clone(), None);
        (family.load)(&json, &store.root()).ok()?;
        store.unused().first().map(|name| name.to_string())
    }

    fn unsupported(&self, tensor: String) -> Error {
        let architecture = self.form.architecture;
        self.refusal(format!("the tensor {tensor} is not supported in this {architecture} model"))
    }

    fn tensor(&self, name: &str, device: &Device) -> Result<(String, Tensor)> {
        let (block, whole) = parts_of(name);
        let (layer, part) = whole.rsplit_once('.').unwrap_or_default();
        let of_layer = || Some(format!("{}.{part}", self.form.rename(layer, block)?));
        let renamed = self
            .form
            .rename(whole, block)
            .or_else(of_layer)
            .ok_or_else(|| self.unsupported(name.into()))?;
        let tensor = match ((self.form.change_values)(&renamed), self.file.entry(name)?) {
            (None, _) => self.file.load(name, device)?,
            (Some(change), GgufEntry { source, offset, shape, dtype: DType::F32, .. }) => {
                mapped(source, offset, shape, change, device)?
            }
            (Some(_), entry) => {
                return Err(self.refusal(format!("{name} is {}, and must be f32", entry.dtype)));
            }
        };
        let tensor = match layer {
            "shortconv.conv" | "ssm_conv1d" if tensor.ndim() == 2 => tensor.unsqueeze(1)?,
            _ if self.form.is_transposed && block.is_some() && tensor.ndim() == 2 => {
                tensor.transpose(0, 1)?
            }
            "attn_q" | "attn_k" if self.form.has_interleaved_heads && tensor.numel() > 0 => {
                let GgufEntry { source: file, offset: start, shape, dtype, .. } =
                    self.file.entry(name)?;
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

/// The number of a tensor's block, if it is in one, and the rest of its name.
fn parts_of(name: &str) -> (Option<&str>, &str) {
    name.strip_prefix("blk.")
        .and_then(|it| it.split_once('.'))
        .map_or((None, name), |(block, rest)| (Some(block), rest))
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

impl HalvedHeads {
    /// Where the file has the heads that a range touches.
    fn stored(&self, range: &Range<u64>) -> Range<u64> {
        let head_bytes = self.row_bytes * self.head_rows as u64;
        self.start + range.start / head_bytes * head_bytes
            ..self.start + range.end.next_multiple_of(head_bytes)
    }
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
            let (head_bytes, stored) =
                (self.row_bytes * self.head_rows as u64, self.stored(&range));
            let first = stored.start - self.start;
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

    fn will_read(&self, range: Range<u64>) {
        self.file.will_read(self.stored(&range));
    }
}
