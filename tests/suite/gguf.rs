//! Models in GGUF files.

use std::{fs, path::Path, process::Command};

use coracle::{
    BlockFormat, ClassOptions, DType, Device, Reduction, Tensor,
    models::{EmbeddingModel, LanguageModel, Message, Tokenizer},
};
use coracle_native::{Hub, LocalModel, Wait};
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    gguf::GgufFile,
    harness::{Need, Outcome, Suite, assert_refused, llama_cpp, python, reference},
    tiny::Tiny,
};
use serde_json::json;

use crate::models::{check_logits, greedy, steps, tokens_of};

pub fn register(suite: &mut Suite) {
    suite.add(&[], each_architecture_gives_the_logits_of_transformers);
    suite.add_on(&[Setup::Cpu, Setup::GpuSoftware], any_alignment_and_split_files);
    suite.add(&[], sentence_piece_and_special_tokens);
    suite.add(&[], some_tokens_are_known_by_their_text);
    suite.add(&[], gemma_4_ends_at_a_tool_and_not_at_a_tag);
    suite.add(&[], a_reply_keeps_its_channels_and_a_chat_only_the_answer);
    suite.add(&[], the_file_says_how_to_pool);
    suite.add(&[], scalings_of_rope_combine);
    suite.add(&[], the_file_penalises_and_suppresses_tokens);
    suite.add(&[], what_is_not_supported_is_named);
    suite.add(&[], damage_is_an_error);
    suite.add(&[Need::Python], files_from_the_gguf_package);
    suite.add(
        &[Need::Python, Need::LlamaCpp, Need::Reference, Need::Gpu],
        perplexity_is_that_of_llama_cpp,
    );
    suite.add(
        &[Need::Python, Need::LlamaCpp, Need::Reference, Need::Gpu],
        the_default_precision_costs_next_to_no_perplexity,
    );
}

/// GGUF has no keys for the sliding windows of the others.
fn tiny_models() -> impl Iterator<Item = Tiny> {
    Tiny::all().into_iter().filter(|it| !["mistral", "qwen2"].contains(&it.name.as_str()))
}

fn load(path: &Path, device: &Device) -> coracle::Result<LanguageModel> {
    LanguageModel::load(&LocalModel::open(path)?, device).wait()
}

fn written(file: &GgufFile) -> Outcome<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    file.write(&folder.path().join("tiny.gguf"))?;
    Ok(folder)
}

fn each_architecture_gives_the_logits_of_transformers() -> Outcome {
    for tiny in tiny_models() {
        check_logits(&tiny, &load(written(&GgufFile::of(&tiny)?)?.path(), &Device::cpu())?)?;
    }
    let mut qwen2 = Tiny::named("qwen2");
    qwen2.config["use_sliding_window"] = json!(false);
    let logits = |folder: tempfile::TempDir| -> Outcome<Tensor> {
        let model = load(folder.path(), &Device::cpu())?;
        let tokens = Tensor::from_slice(&qwen2.tokens, [1, 21], model.device())?;
        Ok(model.forward(&tokens, &mut model.new_cache(1)?).wait()?)
    };
    Array::read(&logits(qwen2.write()?)?)?.assert_is(
        &logits(written(&GgufFile::of(&qwen2)?)?)?,
        1e-6,
        "qwen2",
    );
    Ok(())
}

fn any_alignment_and_split_files(device: &Device) -> Outcome {
    let (tiny, folder) = (Tiny::named("llama2"), tempfile::tempdir()?);
    let (mut file, path) = (GgufFile::of(&tiny)?, |name: &str| folder.path().join(name));
    for alignment in [1, 24, 4096] {
        file.set("general.alignment", alignment);
        file.write(&path("whole.gguf"))?;
        check_logits(&tiny, &load(&path("whole.gguf"), device)?)?;
    }
    file.write_in_three(&path("tiny"))?;
    check_logits(&tiny, &load(&path("tiny-00002-of-00003.gguf"), device)?)?;
    assert_refused(
        load(folder.path(), device),
        &["several", "tiny-00001-of-00003.gguf, whole.gguf"],
    );
    fs::rename(path("tiny-00003-of-00003.gguf"), path("renamed.gguf"))?;
    assert_refused(
        load(&path("tiny-00001-of-00003.gguf"), device),
        &["no file tiny-00003-of-00003.gguf"],
    );
    assert_refused(load(&path("renamed.gguf"), device), &["one of 3 parts"]);
    Ok(())
}

fn sentence_piece_and_special_tokens() -> Outcome {
    let mut file = GgufFile::of(&Tiny::named("llama2"))?;
    let tokens = [
        "<unk>",
        "<s>",
        "</s>",
        "<0xC3>",
        "<0xA9>",
        "▁",
        "a",
        "b",
        "c",
        "ab",
        "bc",
        "▁a",
        "<|im_end|>",
    ];
    file.set("tokenizer.ggml.model", "llama");
    file.set("tokenizer.ggml.tokens", json!(tokens));
    file.set("tokenizer.ggml.token_type", json!([2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1, 3]));
    file.set(
        "tokenizer.ggml.scores",
        json!([0., 0., 0., 0., 0., -9., -9., -9., -9., -2., -1., -3., 0.]),
    );
    file.set("tokenizer.ggml.bos_token_id", 1);
    file.set("tokenizer.ggml.eos_token_id", 2);
    file.set("tokenizer.chat_template", "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}");
    let folder = written(&file)?;
    let tokenizer = Tokenizer::load(&LocalModel::open(folder.path())?).wait()?;
    // "bc" has a better score than "ab", and "é" falls back to its bytes.
    let ids = tokenizer.encode("abc abé")?;
    assert_eq!(ids, [1, 11, 10, 5, 9, 3, 4]);
    assert_eq!(tokenizer.decode(&ids)?, "abc abé");
    assert_eq!(tokenizer.encode_chat(&[Message::user("a")])?, [1, 11, 2]);
    assert_eq!(load(folder.path(), &Device::cpu())?.end_tokens(), [2, 12]);
    Ok(())
}

fn some_tokens_are_known_by_their_text() -> Outcome {
    let file =
        with_tokens(&[("<|im_end|>", 1), ("<|file_sep|>", 4), ("<think>", 4), ("[PAD259]", 5)])?;
    let folder = written(&file)?;
    let tokenizer = Tokenizer::load(&LocalModel::open(folder.path())?).wait()?;
    assert_eq!(tokenizer.encode("a<|im_end|><think>")?, [97, 256, 258]);
    assert_eq!(tokenizer.decode(&[97, 256, 257, 258, 259])?, "a<think>");
    assert_eq!(load(folder.path(), &Device::cpu())?.end_tokens(), [256, 257]);
    Ok(())
}

/// The bytes, and then these with their types.
fn with_tokens(more: &[(&str, u32)]) -> Outcome<GgufFile> {
    let mut file = GgufFile::of(&Tiny::named("llama2"))?;
    let mut tokens: Vec<String> =
        serde_json::from_value(file.metadata["tokenizer.ggml.tokens"].take())?;
    tokens.extend(more.iter().map(|it| it.0.into()));
    file.set("tokenizer.ggml.tokens", tokens);
    file.set(
        "tokenizer.ggml.token_type",
        [vec![1; 256], more.iter().map(|it| it.1).collect()].concat(),
    );
    Ok(file)
}

fn gemma_4_ends_at_a_tool_and_not_at_a_tag() -> Outcome {
    let folder = written(&with_tokens(&[("</s>", 1), ("<|tool_response>", 4)])?)?;
    assert_eq!(
        Tokenizer::load(&LocalModel::open(folder.path())?).wait()?.decode(&[256, 257])?,
        "</s>"
    );
    assert_eq!(load(folder.path(), &Device::cpu())?.end_tokens(), [257]);
    Ok(())
}

fn a_reply_keeps_its_channels_and_a_chat_only_the_answer() -> Outcome {
    let mut file =
        with_tokens(&["<|channel|>", "<|message|>", "<|start|>", "<|return|>"].map(|it| (it, 3)))?;
    file.set("tokenizer.chat_template", "{% for it in messages %}{{ it.content }};{% endfor %}");
    let tokenizer = Tokenizer::load(&LocalModel::open(written(&file)?.path())?).wait()?;
    let thought = "<|channel|>analysis<|message|>Hm.";
    let reply = format!("{thought}<|start|>assistant<|channel|>final json<|message|>Yes.");
    assert_eq!(tokenizer.decode(&tokenizer.encode(&format!("{reply}<|return|>"))?)?, reply);
    let chat = [Message::assistant(reply), Message::user(thought), Message::assistant(thought)];
    assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&chat)?)?, format!("Yes.;{thought};;"));
    Ok(())
}

fn the_file_says_how_to_pool() -> Outcome {
    let (mut file, device) = (GgufFile::of(&Tiny::named("llama2"))?, Device::cpu());
    let mut vector = |kind: u32, text: &str| -> Outcome<Tensor> {
        file.set("llama.pooling_type", kind);
        let folder = written(&file)?;
        let model = EmbeddingModel::load(&LocalModel::open(folder.path())?, &device).wait()?;
        let values = model.embed(&[text]).wait()?.remove(0).vector;
        Ok(Tensor::from_slice(&values, [values.len()], &device)?)
    };
    // No token sees a later one, so the state of each is the last of some text.
    let (first, last) = (vector(3, "a")?, vector(3, "ab")?);
    for (kind, wanted) in [(0, &last), (1, &first.add(&last)?.div(2)?), (2, &first)] {
        Array::read(wanted)?.assert_is(&vector(kind, "ab")?, 1e-5, kind);
    }
    Ok(())
}

fn last_logits(folder: &Path) -> Outcome<Tensor> {
    let model = load(folder, &Device::cpu())?;
    let tokens = Tensor::arange(20, model.device())?.unsqueeze(0)?;
    Ok(model.forward(&tokens, &mut model.new_cache(1)?).wait()?.select(1, -1)?)
}

fn scalings_of_rope_combine() -> Outcome {
    // transformers has one scaling for the divisors, the linear factor and the amplitude together.
    let mut tiny = Tiny::named("llama_linear");
    let mut file = GgufFile::of(&tiny)?;
    file.set("llama.rope.scaling.attn_factor", 1.5);
    let divisors = Tensor::from_vec(vec![1f32, 2.0, 4.0, 8.0], 4, &Device::cpu())?;
    file.tensors.push(("rope_freqs.weight".into(), divisors));
    tiny.config["rope_parameters"] = json!({
        "rope_type": "longrope", "rope_theta": 500.0, "attention_factor": 1.5,
        "short_factor": [3, 6, 12, 24], "long_factor": [3, 6, 12, 24],
    });
    let mut cases = vec![(tiny, file)];

    let mut tiny = Tiny::named("qwen3_yarn");
    let mut file = GgufFile::of(&tiny)?;
    file.set("qwen3.rope.scaling.attn_factor", 0.5);
    tiny.config["rope_parameters"]["attention_factor"] = json!(0.5 * (1.0 + 0.1 * 8f64.ln()));
    cases.push((tiny, file));
    for (tiny, file) in cases {
        let wanted = Array::read(&last_logits(tiny.write()?.path())?)?;
        wanted.assert_is(&last_logits(written(&file)?.path())?, 1e-5, &tiny.name);
    }
    Ok(())
}

fn the_file_penalises_and_suppresses_tokens() -> Outcome {
    let reply = |file: &GgufFile| {
        let model = load(written(file)?.path(), &Device::cpu())?;
        Outcome::Ok(tokens_of(&steps(&mut greedy(&model), &[1, 2, 3], 40)?))
    };
    let repeats_within =
        |reply: &[u32], span| reply.windows(span).any(|it| it[1..].contains(&it[0]));
    let mut file = GgufFile::of(&Tiny::named("gpt2"))?;
    let free = reply(&file)?;
    assert!(repeats_within(&free, 3));
    file.set("tokenizer.ggml.suppress_tokens", [free[0]].as_slice());
    file.set("general.sampling.penalty_repeat", 1e3);
    let penalised = reply(&file)?;
    assert!(!penalised.contains(&free[0]) && !repeats_within(&penalised, 20));
    file.set("general.sampling.penalty_last_n", 2);
    let forgetful = reply(&file)?;
    assert!(!repeats_within(&forgetful, 3) && repeats_within(&forgetful, 20));
    Ok(())
}

fn what_is_not_supported_is_named() -> Outcome {
    let plain = GgufFile::of(&Tiny::named("llama2"))?;
    let open = |folder: &Path| {
        load(folder, &Device::cpu())?;
        Tokenizer::load(&LocalModel::open(folder)?).wait()
    };
    for (key, value, word) in [
        ("general.architecture", json!("mamba"), "mamba"),
        ("general.architecture", json!("coracle"), "newer version"),
        ("llama.expert_count", json!(8), "mlp.gate.weight is missing"),
        ("llama.expert_gating_func", json!(2), "expert_gating_func"),
        ("llama.block_count", json!("two"), "llama.block_count"),
        ("llama.rope.dimension_count", json!(4), "whole heads"),
        ("llama.attention.causal", json!(false), "attention.causal"),
        ("llama.attention.head_count_kv", json!([4, 2]), "head_count_kv"),
        ("llama.attention.scale", json!(0.5), "attention.scale"),
        ("llama.attention.value_length", json!(4), "value_length"),
        ("llama.rope.scaling.type", json!("longrope"), "longrope"),
        ("llama.rope.scaling.yarn_beta_fast", json!(8.0), "yarn_beta_fast"),
        ("llama.pooling_type", json!(4), "reranker"),
        ("general.type", json!("adapter"), "is an adapter"),
        ("tokenizer.ggml.normalizer.lowercase", json!(true), "lowercase"),
        ("tokenizer.ggml.pre", json!("viking"), "viking"),
        ("tokenizer.ggml.model", json!("rwkv"), "rwkv"),
    ] {
        let mut file = plain.clone();
        file.set(key, value);
        assert_refused(open(written(&file)?.path()), &[word]);
    }
    for name in [
        "blk.0.ssm_a.weight",
        "output.bias",
        "blk.1.attn_output.bias",
        "blk.0.attn_q_norm.weight",
        "blk.0.ffn_up.scale",
        "blk.2.ffn_up.weight",
    ] {
        let mut file = plain.clone();
        file.tensors.push((name.into(), file.tensors[0].1.clone()));
        assert_refused(open(written(&file)?.path()), &[name]);
    }

    let folder = written(&plain)?;
    let (path, name) = (folder.path().join("tiny.gguf"), b"blk.1.ffn_up.weight");
    let mut bytes = fs::read(&path)?;
    // The type follows the name, the number of dimensions and two sizes.
    let at = bytes.windows(name.len()).position(|it| it == name).unwrap() + name.len() + 20;
    for (number, shown) in [(19, "IQ1_S"), (34, "TQ1_0"), (99, "number 99")] {
        bytes[at] = number;
        fs::write(&path, &bytes)?;
        assert_refused(open(&path), &["blk.1.ffn_up.weight", shown, "Q4_K"]);
    }
    bytes[at] = 10;
    fs::write(&path, &bytes)?;
    assert_refused(open(&path), &["blk.1.ffn_up.weight", "no whole blocks of q2_k"]);
    Ok(())
}

fn damage_is_an_error() -> Outcome {
    let folder = written(&GgufFile::of(&Tiny::named("llama2"))?)?;
    let (whole, mut random) = (fs::read(folder.path().join("tiny.gguf"))?, Random(1));
    let open = |bytes: &[u8]| {
        coracle_native::write_atomically(folder.path().join("tiny.gguf"), bytes)?;
        load(folder.path(), &Device::cpu())
    };
    for length in [0, 3, 7, 20, 500, 3500, whole.len() - 40] {
        assert_refused(open(&whole[..length]), &["damaged"]);
    }
    assert_refused(open(b"GGUF\0\0\0\x03"), &["big-endian"]);
    assert_refused(open(&[b"GGUF\x03\0\0\0", &[0xff; 64][..]].concat()), &["damaged", "values"]);
    let refusals = (0..200).filter(|_| {
        let mut bytes = whole.clone();
        bytes[random.below(5000)] = random.bits() as u8;
        open(&bytes).is_err()
    });
    assert!(refusals.count() > 50);
    Ok(())
}

/// Its stdout and stderr.
fn run(command: &mut Command) -> Outcome<String> {
    let output = command.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    Ok(text)
}

fn convert(folder: &Path, file: &Path) -> Outcome {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/to_gguf.py");
    run(Command::new(python()).arg(script).args([folder, file])).map(drop)
}

fn files_from_the_gguf_package() -> Outcome {
    for tiny in ["llama_biases", "qwen3", "gpt2"].map(Tiny::named) {
        let folder = tiny.write()?;
        let file = folder.path().join("tiny.gguf");
        convert(folder.path(), &file)?;
        check_logits(&tiny, &load(&file, &Device::cpu())?)?;
    }
    Ok(())
}

/// As `llama-perplexity -c 128` has it: each chunk starts afresh, and only its second half counts.
fn perplexity(model: &LanguageModel, tokens: &[u32]) -> Outcome<f64> {
    perplexity_in_steps(model, &tokens[..4 * 128], 128)
}

/// Each call takes `step` tokens of every chunk.
fn perplexity_in_steps(model: &LanguageModel, tokens: &[u32], step: usize) -> Outcome<f64> {
    let (ids, chunks) = (tokens.iter().map(|it| it.cast_signed()), tokens.len() / 128);
    let ids = Tensor::from_vec(ids.collect(), [chunks, 128], model.device())?;
    let (mut cache, mut logits) = (model.new_cache(chunks)?, Vec::new());
    for ids in ids.split(step, 1)? {
        logits.push(model.forward(&ids, &mut cache).wait()?);
        logits[logits.len() - 1].eval().wait()?;
    }
    let logits = Tensor::cat(&logits, 1)?.narrow(1, 64, 63)?;
    let mean = ClassOptions::default().reduction(Reduction::Mean);
    let loss =
        logits.flatten(0, 1)?.cross_entropy_with(&ids.narrow(1, 65, 63)?.flatten(0, 1)?, &mean)?;
    Ok(f64::from(loss.item::<f32>().wait()?).exp())
}

fn the_default_precision_costs_next_to_no_perplexity() -> Outcome {
    let scratch = tempfile::tempdir()?;
    let [whole, file] = ["whole.gguf", "quantised.gguf"].map(|it| scratch.path().join(it));
    let original = Hub::from_env().open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    convert(original.path(), &whole)?;
    run(Command::new(llama_cpp().join("llama-quantize")).args([&whole, &file]).arg("Q4_K_M"))?;
    let text = fs::read_to_string(reference("data/shakespeare.txt"))?;
    let tokens = Tokenizer::load(&original).wait()?.encode(&text[..8000])?;
    let options = Setup::GpuHardware.options().webgpu_default_limits(false).autotune(false);
    let gpu = Device::open(options).wait()?;
    for files in [original, LocalModel::open(&file)?] {
        let on = |device: &Device, chunks: usize, step| {
            perplexity_in_steps(
                &LanguageModel::load(&files, device).wait()?,
                &tokens[..chunks * 128],
                step,
            )
        };
        let cpu = Device::open(Setup::Cpu.options()).wait()?;
        // Short steps take the kernels for decoding. Rounding moves the figure of four chunks by up to 0.6%, so the CPU,
        // which is quick, gets more.
        for (device, chunks, step) in [(&gpu, 4, 128), (&gpu, 4, 4), (&cpu, 16, 128), (&cpu, 16, 1)]
        {
            let (got, wanted) = (on(device, chunks, step)?, on(&Setup::Cpu.shared(), chunks, 128)?);
            eprintln!(
                "perplexity {got:.3} by default on {device} in steps of {step}, and {wanted:.3} in f32"
            );
            assert!((got / wanted - 1.0).abs() < 0.005);
        }
    }
    Ok(())
}

fn perplexity_is_that_of_llama_cpp() -> Outcome {
    let (scratch, text) = (tempfile::tempdir()?, reference("data/shakespeare.txt"));
    let [whole, file] = ["whole.gguf", "quantised.gguf"].map(|it| scratch.path().join(it));
    let original = Hub::from_env().open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    convert(original.path(), &whole)?;
    let sample = fs::read_to_string(&text)?[..8000].to_owned() + " It's 12345 naïve 😀<|im_end|>";
    let [ours, theirs] =
        [&LocalModel::open(&whole)?, &original].map(|it| Tokenizer::load(it).wait());
    let (ours, theirs, chat) = (ours?, theirs?, [Message::user("Hi")]);
    assert_eq!(ours.encode(&sample)?, theirs.encode(&sample)?);
    assert_eq!(ours.encode_chat(&chat)?, theirs.encode_chat(&chat)?);

    // llama.cpp writes these only with statistics of the activations, or for other models.
    let lacking = ["q2_k", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "mxfp4"];
    let mut unseen: Vec<_> = BlockFormat::ALL.iter().copied().map(DType::Quantised).collect();
    unseen.retain(|it| !lacking.contains(&it.to_string().to_lowercase().as_str()));
    for kind in ["Q8_0", "Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q3_K_S", "IQ4_XS", "IQ3_S"] {
        run(Command::new(llama_cpp().join("llama-quantize")).args([&whole, &file]).arg(kind))?;
        let mut peer = Command::new(llama_cpp().join("llama-perplexity"));
        let report = run(peer
            .arg("-m")
            .arg(&file)
            .arg("-f")
            .arg(&text)
            .args("-c 128 --chunks 4 -ngl 0".split(' ')))?;
        let wanted =
            report.split_once("PPL = ").and_then(|it| it.1.split(' ').next()?.parse::<f64>().ok());
        let wanted = wanted.ok_or(report)?;
        for setup in &[Setup::Cpu, Setup::GpuSoftware][..if kind == "Q4_K_M" { 2 } else { 1 }] {
            let model = load(&file, &setup.shared())?;
            unseen.retain(|&dtype| model.weights().values().all(|it| it.dtype() != dtype));
            let got = perplexity(&model, &ours.encode(&sample)?)?;
            eprintln!("{kind} on {setup:?}: perplexity {got:.3}, and {wanted:.3} in llama.cpp");
            assert!((got / wanted - 1.0).abs() < 0.01);
        }
    }
    assert_eq!(unseen, []);
    Ok(())
}
