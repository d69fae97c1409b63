//! A family of models from outside the crate, which is that of `examples/olmo`, against transformers
//! and plain loops.

#[path = "../../examples/olmo/family.rs"]
mod family;

use std::{collections::BTreeMap, fs};

use coracle::{
    BlockFormat, ByteSize, DType, Device, DeviceChoice, DeviceKind, DeviceOptions, Result, Tensor,
    compile,
    formats::Files,
    models::{self, Architecture, Dimensions, Finetuning, GgufModel, LanguageModel, Pass, Weights},
    nn::Module,
    optim::{AdamW, Optimizer},
};
use coracle_native::{Folder, LocalModel, Wait, write_atomically_with};
use coracle_tests::{
    array::Array,
    devices::{budgeted, open},
    gguf::GgufFile,
    harness::{Outcome, Suite, assert_refused},
    tiny::Tiny,
};
use family::Olmo2;
use serde_json::json;
use tempfile::TempDir;

use crate::{
    models::{greedy, load, steps, tokens_of},
    paging::assert_kept_its_budget,
};

pub fn register(suite: &mut Suite) {
    models::register::<Olmo2>();
    suite.add(&[], it_gives_the_logits_of_transformers);
    suite.add_on_both(it_generates_under_a_budget);
    suite.add_on_both(it_is_quantised_and_trains_an_adapter);
    suite.add(&[], it_loads_from_gguf_and_is_split);
    suite.add(&[], all_its_weights_train_in_a_compiled_step);
    suite.add(&[], a_block_attends_only_once);
}

const WIDTH: usize = 64;
const HEAD: usize = 16;
const KEYS: usize = 2 * HEAD;
const THETA: f64 = 500.0;
const EPS: f64 = 0.01;
const TEXT: [u32; 7] = [3, 141, 59, 26, 53, 58, 97];

fn tiny(inner: usize) -> Tiny {
    let mut shapes = BTreeMap::new();
    let mut add =
        |name: &str, shape: &[usize]| shapes.insert(format!("{name}.weight"), shape.into());
    add("model.embed_tokens", &[256, WIDTH]);
    add("model.norm", &[WIDTH]);
    add("lm_head", &[256, WIDTH]);
    for block in 0..2 {
        for (name, shape) in [
            ("self_attn.q_proj", &[WIDTH, WIDTH][..]),
            ("self_attn.k_proj", &[KEYS, WIDTH]),
            ("self_attn.v_proj", &[KEYS, WIDTH]),
            ("self_attn.o_proj", &[WIDTH, WIDTH]),
            ("self_attn.q_norm", &[WIDTH]),
            ("self_attn.k_norm", &[KEYS]),
            ("post_attention_layernorm", &[WIDTH]),
            ("mlp.gate_proj", &[inner, WIDTH]),
            ("mlp.up_proj", &[inner, WIDTH]),
            ("mlp.down_proj", &[WIDTH, inner]),
            ("post_feedforward_layernorm", &[WIDTH]),
        ] {
            add(&format!("model.layers.{block}.{name}"), shape);
        }
    }
    let config = json!({
        "model_type": "olmo2", "vocab_size": 256, "hidden_size": WIDTH, "intermediate_size": inner,
        "num_hidden_layers": 2, "num_attention_heads": WIDTH / HEAD, "num_key_value_heads": KEYS / HEAD,
        "max_position_embeddings": 64, "rms_norm_eps": EPS, "rope_parameters": { "rope_theta": THETA },
    });
    let (tokens, logits) = Default::default();
    Tiny { name: "olmo2".into(), config, shapes, dtype: DType::F32, files: 1, tokens, logits }
}

/// The model in f64, with no tensor and no cache.
#[derive(Clone)]
struct Plain(BTreeMap<String, Array>);

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn rotated(heads: &[f64], position: usize) -> Vec<f64> {
    let turn = |at: usize| {
        let (pair, half) = (at % (HEAD / 2), HEAD / 2);
        let (sin, cos) = (position as f64 * THETA.powf(-(pair as f64) / half as f64)).sin_cos();
        heads[at] * cos + if at % HEAD < half { -heads[at + half] } else { heads[at - half] } * sin
    };
    (0..heads.len()).map(turn).collect()
}

/// Two heads of queries share each head of keys and values.
fn attended(query: &[f64], seen: &[[Vec<f64>; 2]]) -> Vec<f64> {
    let mut mixed = Vec::new();
    for (head, query) in query.chunks(HEAD).enumerate() {
        let start = head / 2 * HEAD;
        let share =
            |[key, _]: &[Vec<f64>; 2]| (dot(query, &key[start..]) / (HEAD as f64).sqrt()).exp();
        let total: f64 = seen.iter().map(share).sum();
        let mean = |at| seen.iter().map(|it| share(it) * it[1][at]).sum::<f64>() / total;
        mixed.extend((start..start + HEAD).map(mean));
    }
    mixed
}

impl Plain {
    fn of(tensors: &BTreeMap<String, Tensor>) -> Result<Self> {
        let read = |(name, it): (&String, _)| Ok((name.clone(), Array::read(it)?));
        tensors.iter().map(read).collect::<Result<_>>().map(Self)
    }

    fn weight(&self, layer: &str) -> &[f64] {
        &self.0[&format!("{layer}.weight")].values
    }

    fn linear(&self, layer: &str, x: &[f64]) -> Vec<f64> {
        let product = |layer: &str, x: &[f64]| -> Vec<f64> {
            self.weight(layer).chunks(x.len()).map(|row| dot(row, x)).collect()
        };
        let [down, up] = ["A", "B"].map(|it| format!("base_model.model.{layer}.lora_{it}"));
        let mut y = product(layer, x);
        if self.0.contains_key(&format!("{down}.weight")) {
            y.iter_mut().zip(product(&up, &product(&down, x))).for_each(|(y, it)| *y += 2.0 * it);
        }
        y
    }

    fn norm(&self, layer: &str, x: &[f64]) -> Vec<f64> {
        let size = (dot(x, x) / x.len() as f64 + EPS).sqrt();
        x.iter().zip(self.weight(layer)).map(|(x, gain)| x / size * gain).collect()
    }

    /// `seen` has the keys and values of the tokens before.
    fn block(&self, block: usize, x: &mut [f64], seen: &mut Vec<[Vec<f64>; 2]>) {
        let linear =
            |name: &str, x: &[f64]| self.linear(&format!("model.layers.{block}.{name}"), x);
        let norm = |name: &str, x: Vec<f64>| self.norm(&format!("model.layers.{block}.{name}"), &x);
        let query = rotated(&norm("self_attn.q_norm", linear("self_attn.q_proj", x)), seen.len());
        let key = rotated(&norm("self_attn.k_norm", linear("self_attn.k_proj", x)), seen.len());
        seen.push([key, linear("self_attn.v_proj", x)]);
        let mixed = linear("self_attn.o_proj", &attended(&query, seen));
        x.iter_mut().zip(norm("post_attention_layernorm", mixed)).for_each(|(x, it)| *x += it);

        let pairs = linear("mlp.gate_proj", x).into_iter().zip(linear("mlp.up_proj", x));
        let inner: Vec<_> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        let added = norm("post_feedforward_layernorm", linear("mlp.down_proj", &inner));
        x.iter_mut().zip(added).for_each(|(x, it)| *x += it);
    }

    fn logits(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        let mut seen = [Vec::new(), Vec::new()];
        let after = |&token: &u32| {
            let mut x =
                self.weight("model.embed_tokens")[token as usize * WIDTH..][..WIDTH].to_vec();
            seen.iter_mut().enumerate().for_each(|(block, seen)| self.block(block, &mut x, seen));
            self.linear("lm_head", &self.norm("model.norm", &x))
        };
        tokens.iter().map(after).collect()
    }

    fn loss(&self) -> f64 {
        let each = self.logits(&TEXT).into_iter().zip(&TEXT[1..]);
        each.map(|(row, &next)| {
            row.iter().map(|it| it.exp()).sum::<f64>().ln() - row[next as usize]
        })
        .sum()
    }

    /// Checks a model's greedy reply, and its logits along the way.
    fn check(&self, model: &LanguageModel) -> Outcome {
        let reply = tokens_of(&steps(&mut greedy(model), &TEXT[..4], 3)?);
        let text = [&TEXT[..4], &reply[..2]].concat();
        let rows = self.logits(&text);
        let best =
            |row: &Vec<f64>| (0..256).max_by(|&a, &b| row[a as usize].total_cmp(&row[b as usize]));
        assert_eq!(reply, rows[3..].iter().filter_map(best).collect::<Vec<u32>>());
        let mut cache = model.new_cache(1)?;
        for part in [0..5, 5..6] {
            let got =
                model.forward(&ids(&text[part.clone()], model.device())?, &mut cache).wait()?;
            let shape = vec![1, part.len(), 256];
            Array { shape, values: rows[part.clone()].concat() }.assert_is(&got, 1e-4, part);
        }
        Ok(())
    }

    /// Checks a loss, and each parameter's gradient by the slope of the loss in one direction.
    fn check_training(mut self, tuning: &Finetuning, loss: &Tensor) -> Outcome {
        const STEP: f64 = 1e-6;
        self.0.extend(Self::of(&tuning.state_dict())?.0);
        let before = self.loss();
        Array { shape: vec![], values: vec![before] }.assert_is(loss, 1e-4, "the loss");
        for (name, parameter) in tuning.named_parameters() {
            let gradient = Array::read(&parameter.grad().ok_or("it has no gradient")?)?;
            let length = dot(&gradient.values, &gradient.values).sqrt();
            let mut moved = self.clone();
            let values = &mut moved.0.get_mut(&name).ok_or("it has no value")?.values;
            values.iter_mut().zip(&gradient.values).for_each(|(it, by)| *it += STEP * by / length);
            let slope = (moved.loss() - before) / STEP;
            assert!((slope / length - 1.0).abs() < 1e-3, "{name}: {length} is not {slope}");
        }
        Ok(())
    }
}

fn ids(tokens: &[u32], device: &Device) -> Result<Tensor> {
    Tensor::from_vec(tokens.iter().map(|it| it.cast_signed()).collect(), [1, tokens.len()], device)
}

fn batch(device: &Device) -> Result<[Tensor; 2]> {
    Ok([ids(&TEXT[..TEXT.len() - 1], device)?, ids(&TEXT[1..], device)?])
}

fn it_gives_the_logits_of_transformers() -> Outcome {
    let (tiny, device) = (Tiny::olmo(), Device::cpu());
    let (model, shape) = (load(&tiny, &device)?, vec![1, tiny.tokens.len(), tiny.logits[0].len()]);
    let tokens = Tensor::from_slice(&tiny.tokens, &shape[..2], &device)?;
    let logits = model.forward(&tokens, &mut model.new_cache(1)?).wait()?.narrow(2, 0, shape[2])?;
    Array { shape, values: tiny.logits.concat() }.assert_is(&logits, 1e-4, "the logits");
    Ok(())
}

fn it_generates_under_a_budget(choice: DeviceChoice) -> Outcome {
    let (tiny, budget) = (tiny(2048), ByteSize::mib(2));
    assert!(tiny.weight_bytes() > budget.0);
    let device = open(budgeted(choice, budget));
    let plain = Plain::of(load(&tiny, &Device::cpu())?.weights())?;
    plain.check(&load(&tiny, &device)?)?;
    assert_kept_its_budget(&device);
    // The CPU reads mapped weights in place.
    let is_paged = device.stats().uploaded > 2 * tiny.weight_bytes();
    assert!(is_paged || device.info().kind == DeviceKind::Cpu, "{:?}", device.stats());
    Ok(())
}

fn it_is_quantised_and_trains_an_adapter(choice: DeviceChoice) -> Outcome {
    let (original, folder) = (tiny(96).write()?, TempDir::new()?);
    let (path, files) = (folder.path().join("copy.gguf"), Folder::new(original.path()));
    write_atomically_with(&path, |sink| {
        GgufModel::quantize(&files, BlockFormat::Q4_0, sink).wait()
    })?;
    let device = open(DeviceOptions::new(choice));
    let model = LanguageModel::load(&LocalModel::open(&path)?, &device).wait()?;
    let formats =
        ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
            .map(|name| model.weights()[name].dtype());
    assert_eq!(
        formats,
        [BlockFormat::Q4_0, BlockFormat::Q8_0, BlockFormat::Q8_0].map(DType::Quantised)
    );
    let mut plain = Plain::of(model.weights())?;
    plain.check(&model)?;

    let (tuning, [tokens, targets]) = (Finetuning::lora(&model, 2)?, batch(&device)?);
    assert_eq!(tuning.parameters().len(), 2 * 7 * 2);
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-2))?;
    for _ in 0..10 {
        optimizer.zero_grad();
        tuning.loss(&tokens, &targets)?.backward()?;
        optimizer.step().wait()?;
    }
    optimizer.zero_grad();
    let loss = tuning.loss(&tokens, &targets)?;
    loss.backward()?;
    plain.clone().check_training(&tuning, &loss)?;
    assert!(f64::from(loss.item::<f32>().wait()?) < 0.9 * plain.loss());

    let [config, weights] = tuning.file_names().map(|name| folder.path().join(name));
    fs::write(config, tuning.config(files.name()))?;
    write_atomically_with(weights, |sink| tuning.write_weights(sink).wait())?;
    plain.0.extend(Plain::of(&tuning.state_dict())?.0);
    plain.check(&model.with_adapter(&Folder::new(folder.path())).wait()?)
}

fn it_loads_from_gguf_and_is_split() -> Outcome {
    let (tiny, folder) = (tiny(96), TempDir::new()?);
    let (mut file, path) = (GgufFile::of(&tiny)?, folder.path().join("olmo.gguf"));
    for (name, _) in &mut file.tensors {
        *name = name.replace("ffn_norm", "post_attention_norm");
        *name = name.replace("post_feedforward_layernorm", "post_ffw_norm");
    }
    let opened = |file: &GgufFile| {
        file.write(&path)?;
        Outcome::Ok(LanguageModel::load(&LocalModel::open(&path)?, &Device::cpu()).wait())
    };
    let devices = [(); 2].map(|()| open(DeviceOptions::new(DeviceChoice::Cpu)));
    let model = opened(&file)??.split(&devices, 16)?;
    assert_eq!(model.block_devices(), devices);
    Plain::of(load(&tiny, &Device::cpu())?.weights())?.check(&model)?;
    drop(model);

    for (name, word) in
        [("blk.0.attn_norm.weight", "not supported"), ("blk.0.ffn_norm.weight", "both")]
    {
        let mut file = file.clone();
        file.tensors.push((name.into(), Tensor::ones(WIDTH, DType::F32, &Device::cpu())?));
        assert_refused(opened(&file)?, &[name, word]);
    }
    Ok(())
}

/// The model is built once, so it must follow its parameters, and their twins in a trace.
fn all_its_weights_train_in_a_compiled_step() -> Outcome {
    let model = load(&tiny(32), &open(DeviceOptions::new(DeviceChoice::Cpu)))?;
    let [tokens, targets] = batch(model.device())?;
    for tuning in [Finetuning::full(&model).wait()?, Finetuning::lora(&model, 2)?] {
        let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-3))?;
        let mut step = compile(|inputs| {
            let loss = tuning.loss(&inputs[0], &inputs[1])?;
            loss.backward()?;
            Ok(vec![loss])
        })
        .with_state(&tuning);
        step.step(&mut optimizer, &[&tokens, &targets]).wait()?;
        let loss = step.call(&[&tokens, &targets]).wait()?.remove(0);
        Plain::of(model.weights())?.check_training(&tuning, &loss)?;
    }
    Ok(())
}

/// A second call would overwrite the keys of the first in the cache.
fn a_block_attends_only_once() -> Outcome {
    struct Twice(Olmo2);
    impl Architecture for Twice {
        type Config = family::Config;
        const MODEL_TYPES: &[&str] = &["twice"];

        fn load(config: &Self::Config, weights: &Weights<'_>) -> Result<Self> {
            Olmo2::load(config, weights).map(Self)
        }

        fn dimensions(&self) -> Dimensions {
            self.0.dimensions()
        }

        fn embed(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
            self.0.embed(tokens, pass)
        }

        fn block(&self, index: usize, x: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor> {
            self.0.block(index, &self.0.block(index, x, pass)?, pass)
        }

        fn logits(&self, x: &Tensor) -> Result<Tensor> {
            self.0.logits(x)
        }
    }
    let mut tiny = tiny(32);
    tiny.config["model_type"] = json!("twice");
    let folder = tiny.write()?;
    let opened = || LanguageModel::load(&Folder::new(folder.path()), &Device::cpu()).wait();
    assert_refused(opened(), &["\"twice\" is not supported", "olmo2, ", "llama"]);
    models::register::<Twice>();
    let model = opened()?;
    assert_refused(steps(&mut greedy(&model), &TEXT, 1), &["attend", "only once"]);
    Ok(())
}
