//! Paging at the sizes that the documentation names. They take minutes.

use std::{collections::BTreeMap, fs, process::Stdio, sync::Arc, time::Duration};

use coracle::{BlockFormat, DType, Device, Tensor, formats::SafeTensors};
use coracle_native::{Hub, Wait, write_atomically_with};
use coracle_tests::{
    blocks::random_blocks,
    devices::{Setup, open},
    gguf::GgufFile,
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};
use serde_json::{Value, json};

use crate::{
    Run, coracle,
    finetune::{Job, TEXT, assert_within, chat},
};

/// With quantised weights, each device would otherwise round the activations in its own way.
const IN_F32: [&str; 2] = ["--precision", "highest"];

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu, Need::Full], four_gigabytes_within_128_mib);
    suite.add(&[Need::Gpu, Need::Full], seven_billion_weights_on_a_laptop);
    suite.add(&[Need::Gpu, Need::Full], twenty_billion_weights_of_experts_within_4_gib);
    suite.add(
        &[Need::Gpu, Need::Full, Need::Reference, Need::Python],
        smollm2_is_fine_tuned_within_128_mib,
    );
}

/// What the shared CPU device draws depends on the tests that run beside this one.
fn seeded_cpu() -> Device {
    let cpu = open(Setup::Cpu.options());
    cpu.manual_seed(0);
    cpu
}

fn four_gigabytes() -> Outcome<tempfile::TempDir> {
    let (mut tiny, cpu) = (Tiny::named("llama2"), seeded_cpu());
    let (width, inner, layers) = (2048, 8192, 30);
    tiny.config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": width, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": 16,
    });
    (tiny.shapes, tiny.files) = (BTreeMap::new(), 1);
    let folder = tiny.write()?;
    let mut shapes = vec![("model.norm".to_owned(), vec![width])];
    shapes.extend(["model.embed_tokens", "lm_head"].map(|name| (name.into(), vec![256, width])));
    for layer in 0..layers {
        let mut add = |name: &str, shape: &[usize]| {
            shapes.push((format!("model.layers.{layer}.{name}"), shape.into()))
        };
        ["input_layernorm", "post_attention_layernorm"].iter().for_each(|name| add(name, &[width]));
        ["q", "k", "v", "o"]
            .iter()
            .for_each(|name| add(&format!("self_attn.{name}_proj"), &[width, width]));
        ["mlp.gate_proj", "mlp.up_proj"].iter().for_each(|name| add(name, &[inner, width]));
        add("mlp.down_proj", &[width, inner]);
    }
    let mut tensors = Vec::new();
    for (name, shape) in shapes {
        let scale = if shape.len() == 1 { 2.0 } else { 0.1 };
        tensors.push((
            name + ".weight",
            Tensor::rand(shape, &cpu)?.sub(0.5)?.mul(scale)?.to_dtype(DType::BF16)?,
        ));
    }
    let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let path = folder.path().join("model.safetensors");
    write_atomically_with(&path, |sink| SafeTensors::write(&named, &BTreeMap::new(), sink).wait())?;
    assert!(path.metadata()?.len() > 4_000_000_000);
    Ok(folder)
}

/// Its JSON, and the most memory that it held which no file backs. A software adapter's is part of that.
fn watched(run: Run) -> Outcome<(Value, u64)> {
    let (mut child, mut most_kib) =
        (run.args(&["--json"]).command.stdout(Stdio::piped()).spawn()?, 0);
    while child.try_wait()?.is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let anonymous =
            status.lines().filter(|it| it.starts_with("RssAnon") || it.starts_with("RssShmem"));
        most_kib = most_kib.max(
            anonymous.filter_map(|it| it.split_whitespace().nth(1)?.parse::<u64>().ok()).sum(),
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok((serde_json::from_slice(&child.wait_with_output()?.stdout)?, most_kib << 10))
}

/// The shape of Llama 2 7B.
fn seven_billion_weights() -> Outcome<GgufFile> {
    let (width, inner, vocabulary, cpu) = (4096, 11_008, 32_000, Device::cpu());
    let mut file = GgufFile::with_config(&json!({
        "model_type": "llama", "hidden_size": width, "intermediate_size": inner,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
    }));
    // The matrices are different windows on the same blocks.
    let (format, ones) = (BlockFormat::Q4K, Tensor::ones(width, DType::F32, &cpu)?);
    let blocks = Arc::new(random_blocks(format, (vocabulary + 100) * width, 0.03, 1));
    let mut shapes = vec![
        ("token_embd".to_owned(), [vocabulary, width]),
        ("output".into(), [vocabulary, width]),
    ];
    file.tensors.push(("output_norm.weight".into(), ones.clone()));
    for layer in 0..32 {
        let name = |part: &str| format!("blk.{layer}.{part}");
        file.tensors
            .extend(["attn_norm.weight", "ffn_norm.weight"].map(|it| (name(it), ones.clone())));
        shapes.extend(
            ["attn_q", "attn_k", "attn_v", "attn_output"].map(|it| (name(it), [width, width])),
        );
        shapes.extend(["ffn_gate", "ffn_up"].map(|it| (name(it), [inner, width])));
        shapes.push((name("ffn_down"), [width, inner]));
    }
    for (number, (name, shape)) in shapes.into_iter().enumerate() {
        let (offset, dtype) = ((number * format.block_bytes()) as u64, DType::Quantised(format));
        file.tensors.push((
            name + ".weight",
            Tensor::from_source(blocks.clone(), offset, shape, dtype, &cpu)?,
        ));
    }
    Ok(file)
}

fn seven_billion_weights_on_a_laptop() -> Outcome {
    let mut job = Job::new(&Tiny::named("gpt2"), "a.txt", TEXT)?;
    job.model = job.out("7b.gguf");
    seven_billion_weights()?.write(&job.model)?;
    assert!(job.model.metadata()?.len() > 3_700_000_000);
    let generating = || {
        coracle(&[
            "generate",
            job.model.to_str().unwrap(),
            "--raw",
            "--prompt",
            "Hi",
            "--max-tokens",
            "2",
        ])
        .args(&IN_F32)
    };
    let training = "--lora-rank 8 --steps 1 --batch-size 1 --seq-len 16";
    let on_gpu = ["--device", "gpu", "--gpu-memory", "3GiB"];
    let (reply, trained) = (
        watched(generating().args(&on_gpu))?,
        watched(job.run("gpu", &format!("{training} {}", on_gpu.join(" "))))?,
    );
    for (result, anonymous) in [&reply, &trained] {
        let peak = result["memory"]["peak"].as_u64().unwrap();
        eprintln!(
            "the 7B model took {peak} bytes of GPU memory, and {anonymous} of anonymous memory in all"
        );
        // Lavapipe's buffers are shared mappings, which are not counted as anonymous.
        assert!(peak <= 3 << 30 && *anonymous < 4 << 30);
    }
    assert_eq!(reply.0["tokens"].as_array().unwrap().len(), 2);
    assert_eq!(reply.0["tokens"], generating().args(&["--device", "cpu"]).json()?["tokens"]);
    assert_within(1e-3, &[trained.0["losses"][0].as_f64().unwrap()], &job.losses("cpu", training)?);
    Ok(())
}

/// The shape of gpt-oss-20b, as it is published: bf16, with the experts in MXFP4.
fn twenty_billion_weights() -> Outcome<tempfile::TempDir> {
    let (mut tiny, cpu, width, vocabulary) = (Tiny::named("gpt_oss"), seeded_cpu(), 2880, 201_088);
    tiny.shapes.clear();
    tiny.config = json!({
        "model_type": "gpt_oss", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32,
        "quantization_config": { "quant_method": "mxfp4" },
    });
    let folder = tiny.write()?;
    // The tensors are different windows on the same noise.
    let noise = |len: usize, low: f64, range: f64, dtype| {
        let all = Tensor::rand(len + 4096, &cpu)?.mul(range)?.add(low)?.to_dtype(dtype)?;
        all.eval().wait().map(|()| all)
    };
    let (floats, gains) = (
        noise(vocabulary * width, -0.04, 0.08, DType::BF16)?,
        noise(width, 0.5, 1.0, DType::BF16)?,
    );
    let (codes, exponents) = (
        noise(32 * width * width, 0.0, 255.9, DType::U8)?,
        noise(2 * width * width, 118.0, 2.9, DType::U8)?,
    );
    let mut parts = vec![("model.norm.weight".to_owned(), &gains, vec![width])];
    parts.extend(
        ["model.embed_tokens.weight", "lm_head.weight"]
            .map(|it| (it.into(), &floats, vec![vocabulary, width])),
    );
    for layer in 0..24 {
        let mut add = |name: &str, source, shape: &[usize]| {
            parts.push((format!("model.layers.{layer}.{name}"), source, shape.into()))
        };
        add("input_layernorm.weight", &gains, &[width]);
        add("post_attention_layernorm.weight", &gains, &[width]);
        add("self_attn.sinks", &floats, &[64]);
        for (name, shape) in [
            ("self_attn.q_proj", [4096, width]),
            ("self_attn.k_proj", [512, width]),
            ("self_attn.v_proj", [512, width]),
            ("self_attn.o_proj", [width, 4096]),
            ("mlp.router", [32, width]),
        ] {
            add(&format!("{name}.weight"), &floats, &shape);
            add(&format!("{name}.bias"), &floats, &shape[..1]);
        }
        for (name, rows) in [("gate_up_proj", 2 * width), ("down_proj", width)] {
            add(&format!("mlp.experts.{name}_blocks"), &codes, &[32, rows, width / 32, 16]);
            add(&format!("mlp.experts.{name}_scales"), &exponents, &[32, rows, width / 32]);
            add(&format!("mlp.experts.{name}_bias"), &floats, &[32, rows]);
        }
    }
    let mut tensors = Vec::new();
    for (number, (_, source, shape)) in (0..).zip(&parts) {
        tensors.push(source.narrow(0, 4 * number, shape.iter().product())?.reshape(&shape[..])?);
    }
    let named: Vec<_> = parts.iter().map(|it| it.0.as_str()).zip(&tensors).collect();
    let path = folder.path().join("model.safetensors");
    write_atomically_with(&path, |sink| SafeTensors::write(&named, &BTreeMap::new(), sink).wait())?;
    assert!(path.metadata()?.len() > 13_700_000_000);
    Ok(folder)
}

fn twenty_billion_weights_of_experts_within_4_gib() -> Outcome {
    let model = twenty_billion_weights()?;
    let run = || {
        coracle(&[
            "generate",
            model.path().to_str().unwrap(),
            "--raw",
            "--prompt",
            "Hi",
            "--max-tokens",
            "5",
        ])
        .args(&IN_F32)
    };
    let (result, anonymous) = watched(run().args(&["--device", "gpu", "--gpu-memory", "4GiB"]))?;
    eprintln!("the mixture took {anonymous} bytes of anonymous memory, and {}", result["memory"]);
    assert!(result["memory"]["peak"].as_u64().unwrap() <= 4 << 30 && anonymous < 4 << 30);
    // A token takes 4 of each layer's 32 experts, and the other weights stay.
    let used = 24 * 4 * DType::Quantised(BlockFormat::Mxfp4).bytes(3 * 2880 * 2880);
    assert!(result["memory"]["uploaded_last_step"].as_u64().unwrap() * 10 <= used * 13);
    assert_eq!(result["tokens"].as_array().unwrap().len(), 5);
    assert_eq!(result["tokens"], run().args(&["--device", "cpu"]).json()?["tokens"]);
    Ok(())
}

fn four_gigabytes_within_128_mib() -> Outcome {
    let model = four_gigabytes()?;
    let run = || {
        coracle(&[
            "generate",
            model.path().to_str().unwrap(),
            "--raw",
            "--prompt",
            "Hi",
            "--max-tokens",
            "3",
        ])
    };
    let (result, anonymous) = watched(run().args(&["--device", "gpu", "--gpu-memory", "128MiB"]))?;
    eprintln!("the 4 GB model took {anonymous} bytes of anonymous memory");
    assert!(!cfg!(target_os = "linux") || (1..1_000_000_000).contains(&anonymous));
    assert!(result["memory"]["peak"].as_u64().unwrap() <= 128 << 20);
    assert_eq!(result["tokens"], run().args(&["--device", "cpu"]).json()?["tokens"]);
    Ok(())
}

/// Its two chats are the one batch that every step repeats.
fn smollm2_is_fine_tuned_within_128_mib() -> Outcome {
    let chats = [
        chat(&["Sing a round.", TEXT]),
        chat(&["What is a coracle?", "A small round boat of wicker and hide."]),
    ];
    let mut job = Job::new(&Tiny::named("gpt2"), "a.jsonl", chats.join("\n"))?;
    job.model = Hub::from_env().open("HuggingFaceTB/SmolLM2-135M-Instruct")?.path().into();
    let pytorch = job.in_pytorch(&job.model, 64, 5)?;
    for (kind, mib, steps, known, most_uploaded) in
        [("--seed 0", 128, 5, 5, 1_200_000_000), ("--lora-rank 8", 64, 3, 1, 650_000_000)]
    {
        let flags = format!("{kind} --steps {steps} --batch-size 2 --seq-len 64 --device gpu");
        let mut result =
            job.run(&format!("paged {mib}"), &format!("{flags} --gpu-memory {mib}MiB")).json()?;
        let losses: Vec<f64> = serde_json::from_value(result["losses"].take())?;
        let unpaged = job.losses(&format!("whole {mib}"), &flags)?;
        eprintln!(
            "{kind}: {losses:?}, unpaged {unpaged:?}, PyTorch {pytorch:?}, {}",
            result["memory"]
        );
        assert!(
            result["memory"]["peak"].as_u64().unwrap() <= mib << 20
                && losses[steps - 1] < losses[0]
        );
        assert!(
            (1..most_uploaded).contains(&result["memory"]["uploaded_last_step"].as_u64().unwrap())
        );
        assert_within(1e-4, &losses, &unpaged);
        assert_within(1e-3, &losses[..known], &pytorch[..known]);
    }
    Ok(())
}
