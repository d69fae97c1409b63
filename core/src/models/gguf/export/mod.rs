//! Writes a model as the GGUF file that llama.cpp would have made of it.

mod settings;
mod vocabulary;

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{GgufForm, GgufModel, block_format_for};
use crate::{
    BlockFormat, DType, Device, Result, Tensor,
    formats::{Gguf, Sink},
    models::{
        Merged, Tokenizer, config::refusal_of, families::Family, multimodal, placement::block_of,
    },
};

/// The settings of a file, with the keys under the architecture's name.
struct Metadata {
    architecture: &'static str,
    all: Map<String, Value>,
}

impl Metadata {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.all.insert(format!("{}.{key}", self.architecture), value.into());
    }
}

impl Merged {
    /// Hands `sink` a standard GGUF file, with the tokenizer and its chat template. With a `format`, matrices are
    /// quantised as [`GgufModel::quantize`] says. What llama.cpp would compute otherwise is refused.
    pub async fn write_gguf(
        self,
        tokenizer: &Tokenizer,
        format: Option<BlockFormat>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let Self { model, config, mut weights } = self;
        let refuse = |problem: String| {
            refusal_of(
                &model.blueprint.name,
                format!("it cannot be written as GGUF, since {problem}; export it as a folder"),
            )
        };
        let config =
            (model.blueprint.family.complete)(multimodal::text_config(&config).into_owned());
        let (mut metadata, mut tensors) = settings::of(&config, &model).map_err(refuse)?;
        let forms = Family::all().into_iter().flat_map(|it| it.gguf.iter().copied());
        let form = forms
            .into_iter()
            .find(|it| it.architecture == metadata.architecture)
            .expect("each is read too");
        metadata.all.extend(vocabulary::of(tokenizer, &model).map_err(refuse)?);
        metadata.all.insert("general.architecture".into(), json!(form.architecture));
        metadata.all.insert("general.quantization_version".into(), json!(2));
        let header = read_back(&metadata.all, form).await?;
        vocabulary::check(tokenizer, &Tokenizer::load(&header).await?).map_err(refuse)?;

        for name in model.unused_weights()?.iter().chain(model.set_aside.keys()) {
            weights.remove(name);
        }
        let head_size = model.dimensions.head_size;
        for (name, tensor) in weights {
            let stored = form
                .name_in_file(&name)
                .ok_or_else(|| refuse(format!("it has a tensor {name}")))?;
            let is_plain = tensor.ndim() < 2 || stored.starts_with("position_embd");
            let tensor = as_stored(&form, [&name, &stored], tensor, head_size)?;
            let blocks = format.and_then(|it| block_format_for(&model, &name, &tensor, it));
            let dtype =
                if is_plain { DType::F32 } else { blocks.map_or(tensor.dtype(), DType::Quantised) };
            tensors.push((stored, tensor, dtype));
        }
        let (names, tensors): (Vec<_>, Vec<_>) =
            tensors.into_iter().map(|it| (it.0, (it.1, it.2))).unzip();
        let named = names.iter().zip(tensors).map(|(name, it)| (name.as_str(), it.0, it.1));
        Gguf::write_and_drop(named.collect(), &metadata.all, sink).await
    }
}

/// The reverse of what reading does to a tensor. It has its names in transformers and in the file.
fn as_stored(
    form: &GgufForm,
    [name, stored]: [&str; 2],
    tensor: Tensor,
    head_size: usize,
) -> Result<Tensor> {
    if let Some(change) = (form.change_values)(name) {
        // The families that are written only shift their values.
        return tensor.to_dtype(DType::F32)?.sub(change(0.0));
    }
    if form.is_transposed && block_of(name).is_some() && tensor.ndim() == 2 {
        return tensor.transpose(0, 1);
    }
    if form.has_interleaved_heads && (stored.contains(".attn_q.") || stored.contains(".attn_k.")) {
        return tensor.unflatten(0, (-1, 2, head_size / 2))?.transpose(1, 2)?.flatten(0, 2);
    }
    Ok(tensor)
}

/// A file with these settings and no tensors, as we would read it.
async fn read_back(metadata: &Map<String, Value>, form: GgufForm) -> Result<GgufModel> {
    let mut bytes = Vec::new();
    let mut keep = |piece: &[u8]| {
        bytes.extend_from_slice(piece);
        Ok(())
    };
    Gguf::write(&[], metadata, &mut keep).await?;
    Ok(GgufModel { file: Gguf::open(Arc::new(bytes)).await?, form, is_version_1: false })
}

/// A tensor of settings, such as RoPE's divisors.
fn listed(name: &str, values: Vec<f32>) -> Result<(String, Tensor, DType), String> {
    let tensor = Tensor::from_slice(&values, values.len(), &Device::cpu());
    Ok((name.into(), tensor.map_err(|it| it.to_string())?, DType::F32))
}
