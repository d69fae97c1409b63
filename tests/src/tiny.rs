//! Tiny language models. `python/tiny_models.py` had transformers build each one, and recorded its
//! config, the names and shapes of its weights, and its logits. The weights follow from their names.

use std::{collections::BTreeMap, fs, path::Path};

use coracle::{DType, Device, Tensor, formats::SafeTensors};
use coracle_native::Wait;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{array::Array, harness::Outcome};

pub(crate) const TEMPLATE: &str = "{% for message in messages %}{{ message.role[0] | upper }}:\
                                   {{ message.content }}\n{% endfor %}{% if add_generation_prompt %}A:{% endif %}";

/// A model's description, which a test may change before it is written.
#[derive(Clone)]
pub struct Tiny {
    /// Which variant it is.
    pub name: String,
    /// Its config.json.
    pub config: Value,
    /// The shape of each weight.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// How the weights are stored.
    pub dtype: DType,
    /// Into how many files they are cut.
    pub files: usize,
    /// An input.
    pub tokens: Vec<i32>,
    /// The first logits that transformers gives after each of `tokens`.
    pub logits: Vec<Vec<f64>>,
}

impl Tiny {
    /// Every recorded model.
    pub fn all() -> Vec<Self> {
        let lines = include_str!("../python/tiny_models.jsonl").lines();
        lines.map(|line| Self::parse(line).expect("the record is valid")).collect()
    }

    /// Those of the other families, from `python/families.py`.
    pub fn families() -> Vec<Self> {
        let lines = include_str!("../python/families.jsonl").lines();
        lines.map(|line| Self::parse(line).expect("the record is valid")).collect()
    }

    /// One of any of these.
    pub fn named(name: &str) -> Self {
        let all = Self::all().into_iter().chain(Self::families());
        all.chain([Self::olmo(), Self::cross_encoder()])
            .find(|it| it.name == name)
            .expect("it is recorded")
    }

    /// A model for embeddings. `python/tiny_bert.py` says what its `logits` are.
    pub fn bert() -> Self {
        Self::parse(include_str!("../python/tiny_bert.json")).expect("the record is valid")
    }

    /// That model with a classifier of one label. Its `logits` do not hold.
    pub fn cross_encoder() -> Self {
        let mut tiny = Self { name: "cross".into(), ..Self::bert() };
        tiny.config["architectures"] = json!(["BertForSequenceClassification"]);
        tiny.shapes =
            tiny.shapes.into_iter().map(|(name, shape)| (format!("bert.{name}"), shape)).collect();
        tiny.config["id2label"] = json!({ "0": "relevant" });
        for (name, outputs) in [("bert.pooler.dense", 32), ("classifier", 1)] {
            tiny.shapes.extend([
                (format!("{name}.weight"), vec![outputs, 32]),
                (format!("{name}.bias"), vec![outputs]),
            ]);
        }
        tiny
    }

    /// A model of the family that `examples/olmo` adds.
    pub fn olmo() -> Self {
        Self::parse(include_str!("../python/tiny_olmo.json")).expect("the record is valid")
    }

    fn parse(line: &str) -> serde_json::Result<Self> {
        let mut record: Value = serde_json::from_str(line)?;
        Ok(Self {
            name: serde_json::from_value(record["name"].take())?,
            dtype: match record["config"]["dtype"].as_str() {
                Some("bfloat16") => DType::BF16,
                Some("float16") => DType::F16,
                _ => DType::F32,
            },
            config: record["config"].take(),
            shapes: serde_json::from_value(record["shapes"].take())?,
            files: serde_json::from_value(record["files"].take())?,
            tokens: serde_json::from_value(record["tokens"].take())?,
            logits: serde_json::from_value(record["logits"].take())?,
        })
    }

    /// The Llama, with its width and feed-forward size grown until the weights take about 10 MB.
    pub fn large() -> Self {
        let mut model = Self::named("llama2");
        let grown = BTreeMap::from([(32, 256), (48, 1536), (260, 4100)]);
        let grow = |size: usize| grown.get(&size).copied().unwrap_or(size);
        model.shapes.values_mut().flatten().for_each(|size| *size = grow(*size));
        let sizes = [("hidden_size", 256), ("intermediate_size", 1536), ("vocab_size", 4100)];
        for (key, size) in sizes.into_iter().chain([("head_dim", 64)]) {
            model.config[key] = json!(size);
        }
        model
    }

    /// The bytes of all weights.
    pub fn weight_bytes(&self) -> u64 {
        let elements: usize = self.shapes.values().map(|it| it.iter().product::<usize>()).sum();
        (elements * self.dtype.size()) as u64
    }

    pub(crate) fn weight(&self, name: &str) -> coracle::Result<Tensor> {
        let (noise, is_gain) =
            (Array::named(name, &self.shapes[name]), self.shapes[name].len() == 1);
        let scaled = noise.map(|x| if is_gain && name.ends_with("weight") { x } else { x / 2.0 });
        scaled.tensor(self.dtype, &Device::cpu())
    }

    /// A folder with the model, a tokenizer of single bytes, and a chat template.
    pub fn write(&self) -> Outcome<TempDir> {
        let folder = TempDir::new()?;
        let write_json = |file, json: &Value| fs::write(folder.path().join(file), json.to_string());
        write_json("config.json", &self.config)?;
        write_json("tokenizer.json", &byte_tokenizer())?;
        write_json("tokenizer_config.json", &json!({ "chat_template": TEMPLATE }))?;

        let names: Vec<&str> = self.shapes.keys().map(String::as_str).collect();
        if self.files == 1 {
            self.write_weights(&names, &folder.path().join("model.safetensors"))?;
            return Ok(folder);
        }
        let mut index = Map::new();
        for (number, names) in names.chunks(names.len().div_ceil(self.files)).enumerate() {
            let file = format!("model-{:05}-of-{:05}.safetensors", number + 1, self.files);
            self.write_weights(names, &folder.path().join(&file))?;
            index.extend(names.iter().map(|&name| (name.into(), json!(file))));
        }
        write_json(
            "model.safetensors.index.json",
            &json!({ "metadata": {}, "weight_map": index }),
        )?;
        Ok(folder)
    }

    /// That folder with more files. The keys of a JSON object are added to those that the file has,
    /// a string is a file's text, and a safetensors file is given as the shapes of its tensors.
    pub fn write_with(&self, files: &Value) -> Outcome<TempDir> {
        let folder = self.write()?;
        for (name, content) in files.as_object().ok_or("the files have no names")? {
            let (path, mut content) = (folder.path().join(name), content.clone());
            fs::create_dir_all(path.parent().ok_or("it is in no folder")?)?;
            if name.ends_with(".safetensors") {
                let shapes = serde_json::from_value(content)?;
                let part = Self { shapes, dtype: DType::F32, ..self.clone() };
                part.write_weights(
                    &part.shapes.keys().map(String::as_str).collect::<Vec<_>>(),
                    &path,
                )?;
                continue;
            }
            if let (Ok(before), Some(keys)) = (fs::read(&path), content.as_object_mut()) {
                let mut all: Map<_, _> = serde_json::from_slice(&before)?;
                all.append(keys);
                *keys = all;
            }
            fs::write(path, content.as_str().map_or_else(|| content.to_string(), Into::into))?;
        }
        Ok(folder)
    }

    fn write_weights(&self, names: &[&str], path: &Path) -> Outcome {
        let tensors = names.iter().map(|name| self.weight(name)).collect::<Result<Vec<_>, _>>()?;
        let named: Vec<_> = names.iter().copied().zip(&tensors).collect();
        Ok(fs::write(path, SafeTensors::serialize(&named, &BTreeMap::new()).wait()?)?)
    }
}

/// A tiny model with more files, and what `python/tiny_files.py` recorded of it.
#[derive(Clone)]
pub struct Variant {
    /// Such as `adapter::dora`.
    pub name: String,
    /// The model without those files.
    pub tiny: Tiny,
    /// Its `files`, and its `logits`, `reply` or `vectors`.
    pub record: Value,
}

impl Variant {
    /// Every recorded one.
    pub fn all() -> Vec<Self> {
        let models = [Tiny::all(), vec![Tiny::bert()]].concat();
        let variant = |record: Value| Self {
            name: record["name"].as_str().unwrap_or_default().into(),
            tiny: models
                .iter()
                .find(|it| record["model"] == it.name)
                .expect("it is recorded")
                .clone(),
            record,
        };
        let lines = include_str!("../python/tiny_files.jsonl").lines();
        lines
            .map(|line| variant(serde_json::from_str(line).expect("the record is valid")))
            .collect()
    }

    /// One of them.
    pub fn named(name: &str) -> Self {
        Self::all().into_iter().find(|it| it.name == name).expect("it is recorded")
    }

    /// A folder with the model and its files.
    pub fn write(&self) -> Outcome<TempDir> {
        self.tiny.write_with(&self.record["files"])
    }
}

/// The byte-level scheme shows each byte as a character, and moves those that do not print.
pub(crate) fn byte_tokens() -> impl Iterator<Item = char> {
    let mut moved = 256..;
    let shown = move |byte: u32| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from_u32(byte),
        _ => moved.next().and_then(char::from_u32),
    };
    (0..256).filter_map(shown)
}

/// Token `n` is the byte `n`, so any character outside ASCII takes several.
fn byte_tokenizer() -> Value {
    let vocab: Map<_, _> = byte_tokens().zip(0..).map(|(it, id)| (it.into(), json!(id))).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}
