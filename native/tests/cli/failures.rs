//! Each failure names its cause and its remedy.

use std::fs;

use coracle_tests::{
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};
use serde_json::json;

use crate::{coracle, generate};

pub fn register(suite: &mut Suite) {
    suite.add(&[], no_adapter);
    suite.add(&[], a_config_that_cannot_run);
    suite.add(&[], damaged_weights);
    suite.add(&[], a_missing_tensor_or_shard);
    suite.add(&[], a_prompt_longer_than_the_context);
    suite.add(&[Need::Gpu], a_budget_too_small);
    suite.add(&[], bad_flags);
}

fn no_adapter() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let without_gpus = || generate(model.path()).env("WGPU_BACKEND", "noop");
    without_gpus().args(&["--device", "gpu"]).fails_with(&["no GPU adapter", "install", "cpu"])?;
    assert_eq!(without_gpus().json()?["device"]["backend"], "cpu");
    Ok(())
}

fn a_config_that_cannot_run() -> Outcome {
    for (key, value, words) in [
        ("model_type", json!("mamba"), &["\"mamba\" is not supported", "llama", "gpt2"][..]),
        ("intermediate_size", json!(64), &["gate_proj", "[48, 32]", "[64, 32]", "belong together"]),
        ("num_attention_heads", json!(0), &["config.json", "num_attention_heads", "nonzero"]),
        ("rope_parameters", json!({ "rope_type": "longrope" }), &["longrope", "short_factor"]),
        ("rope_parameters", json!({ "rope_type": "spiral" }), &["spiral", "yarn"]),
    ] {
        let mut tiny = Tiny::named("llama2");
        tiny.config[key] = value;
        generate(tiny.write()?.path()).fails_with(words)?;
    }
    Ok(())
}

fn damaged_weights() -> Outcome {
    let model = Tiny::named("llama2").write()?;
    let path = model.path().join("model.safetensors");
    let whole = fs::read(&path)?;
    let overwritten = |at: usize| [&whole[..at], &[0xff; 64], &whole[at + 64..]].concat();
    for (bytes, cause) in [
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "truncated"),
        (overwritten(20), "header is corrupt"),
        (overwritten(whole.len() - 64), "weights are corrupt"),
    ] {
        fs::write(&path, bytes)?;
        generate(model.path()).args(&["--device", "cpu"]).fails_with(&[cause, "download"])?;
    }
    Ok(())
}

fn a_missing_tensor_or_shard() -> Outcome {
    let (mut tiny, name) = (Tiny::named("qwen2"), "model.layers.1.mlp.up_proj.weight");
    let shard = format!("model-00002-of-{:05}.safetensors", tiny.files);
    let model = tiny.write()?;
    fs::remove_file(model.path().join(&shard))?;
    generate(model.path()).fails_with(&[&shard, "missing", "download"])?;
    tiny.shapes.remove(name);
    generate(tiny.write()?.path()).fails_with(&[name, "missing", "download"]).map(drop)
}

fn a_prompt_longer_than_the_context() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let run = coracle(&[
        "generate",
        model.path().to_str().unwrap(),
        "--raw",
        "--prompt",
        &"a".repeat(1025),
    ]);
    run.fails_with(&["1025 tokens", "holds 1024", "shorten"]).map(drop)
}

fn a_budget_too_small() -> Outcome {
    let model = Tiny::large().write()?;
    let within =
        |budget: &str| generate(model.path()).args(&["--device", "gpu", "--gpu-memory", budget]);
    let message = within("1MiB").fails_with(&["1MiB is too small", "pass --gpu-memory"])?;
    within(message.split_whitespace().last().unwrap()).succeeds().map(drop)
}

fn bad_flags() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    for (flags, words) in [
        (["--gpu-memory", "lots"], ["lots", "512MiB"]),
        (["--device", "tpu"], ["tpu", "gpu:N"]),
        (["--temperature", "-1"], ["temperature", "0 or more"]),
        (["--top-p", "2"], ["top-p", "0 to 1"]),
    ] {
        generate(model.path()).args(&flags).fails_with(&words)?;
    }
    generate("../no/such/folder".as_ref()).fails_with(&["neither a folder nor a hub id"]).map(drop)
}
