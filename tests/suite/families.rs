//! What is particular to the families with windows, states or experts, on their recorded tiny models.

use coracle::{
    ByteSize, Device, Tensor,
    models::{Generator, LanguageModel, Speculation},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};
use serde_json::json;

use crate::{
    batches,
    models::{check_logits, greedy, load, steps, tokens_of},
};

/// Between them they have every way to remember and to mix.
const KINDS: [&str; 5] = ["gemma4", "gpt_oss", "lfm2", "phi3_long", "qwen3_5_moe"];

pub fn register(suite: &mut Suite) {
    for tiny in Tiny::families() {
        let setups =
            if KINDS.contains(&tiny.name.as_str()) { &Setup::ALL[..4] } else { &[Setup::Cpu] };
        for &setup in setups {
            let (name, tiny) =
                (format!("families::logits::{}::{}", tiny.name, setup.name()), tiny.clone());
            suite.add_named(name, setup.needs(), move || {
                check_logits(&tiny, &load(&tiny, &setup.shared())?)
            });
        }
    }
    for name in KINDS {
        let tiny = move || Tiny::named(name);
        suite.add_named(format!("families::batches::{name}"), &[], move || {
            batches::check_family(&tiny(), &Setup::Cpu.shared())
        });
        suite.add_named(format!("families::going_back::{name}"), &[], move || going_back(&tiny()));
    }
    suite.add(&[], a_sliding_layer_keeps_only_its_window);
    suite.add(&[], a_reply_may_pass_the_switch_of_long_rope);
    suite.add(&[Need::Gpu], resident_experts_read_nothing_back);
    suite.add(&[], settings_that_cannot_be_are_refused);
}

fn text(len: u32) -> Vec<u32> {
    (0..len).map(|at| (at * at * 5 + at) % 251).collect()
}

fn reply(generator: &mut Generator, prompt: &[u32], count: usize) -> Outcome<Vec<u32>> {
    Ok(tokens_of(&steps(generator, prompt, count)?))
}

/// What the whole text predicts at once, with nothing to remember.
fn predicted(model: &LanguageModel, text: &[u32]) -> Outcome<u32> {
    let tokens = Tensor::from_slice(text, (1, text.len()), model.device())?;
    let logits = model.forward(&tokens, &mut model.new_cache(1)?).wait()?;
    Ok(logits.select(1, -1)?.argmax(-1, false)?.item::<i32>().wait()? as u32)
}

/// A chat goes back to where its texts part, and a wrong guess is taken back. Neither a window nor a state can simply be cut.
fn going_back(tiny: &Tiny) -> Outcome {
    let model = load(tiny, &Setup::Cpu.shared())?;
    let (mut used, first) = (greedy(&model), text(300));
    let answer = reply(&mut used, &first, 200)?;
    assert_eq!(answer[199], predicted(&model, &[&first, &answer[..199]].concat())?);
    let longer = [&first[..], &answer, &[1, 2]].concat();
    assert!(used.start(&longer, 1)? >= 499, "it reads again what it has seen");
    for kept in [502, 400, 299, 20, 1] {
        let prompt = [&longer[..kept], &[7, 7, 9]].concat();
        assert_eq!(
            reply(&mut used, &prompt, 6)?,
            reply(&mut greedy(&model), &prompt, 6)?,
            "after {kept}"
        );
    }
    let mut guessing = greedy(&model);
    guessing.set_speculation(Speculation::repeats());
    let repeating = [&answer[..], &answer[..9]].concat();
    assert_eq!(reply(&mut guessing, &repeating, 60)?, reply(&mut greedy(&model), &repeating, 60)?);
    Ok(())
}

fn a_sliding_layer_keeps_only_its_window() -> Outcome {
    let held = |kind: &str, len: u32| -> Outcome<u64> {
        let (mut tiny, device) = (Tiny::named("gemma3"), open(Setup::Cpu.options()));
        tiny.config["layer_types"] = json!([kind, kind, kind]);
        tiny.config["max_position_embeddings"] = json!(1 << 14);
        let mut generator = greedy(&load(&tiny, &device)?);
        reply(&mut generator, &text(len), 3)?;
        device.release_memory(None);
        Ok(device.stats().in_use)
    };
    let growth = |kind| Outcome::Ok(held(kind, 4000)?.saturating_sub(held(kind, 1000)?));
    let (sliding, full) = (growth("sliding_attention")?, growth("full_attention")?);
    // Keys and values of 3 layers with 2 heads of 16, for 3,000 tokens. The tables of RoPE grow in both.
    assert!(full >= sliding + 2 * 3 * 2 * 16 * 4 * 3000, "{sliding} and {full}");
    Ok(())
}

fn a_reply_may_pass_the_switch_of_long_rope() -> Outcome {
    let model = load(&Tiny::named("phi3_long"), &Device::cpu())?;
    let mut all = text(4);
    for token in reply(&mut greedy(&model), &text(4), 10)? {
        assert_eq!(token, predicted(&model, &all)?, "after {} tokens", all.len());
        all.push(token);
    }
    Ok(())
}

fn resident_experts_read_nothing_back() -> Outcome {
    let device = open(Setup::GpuSoftware.options().gpu_memory(ByteSize::mib(64)));
    let ten_steps = |name| {
        let all = steps(&mut greedy(&load(&Tiny::named(name), &device)?), &text(40), 20)?;
        let (before, after) = (&all[5].1, &all[15].1);
        assert_eq!(after.programs_built, before.programs_built);
        Outcome::Ok([after.downloaded - before.downloaded, after.uploaded - before.uploaded])
    };
    assert_eq!(ten_steps("gpt_oss")?, ten_steps("llama3")?);
    Ok(())
}

fn settings_that_cannot_be_are_refused() -> Outcome {
    for (name, key, value, word) in [
        ("mixtral", "num_experts_per_tok", json!(7), "7 of 6 experts"),
        ("mixtral", "num_experts_per_tok", json!(0), "num_experts_per_tok"),
        ("mixtral", "num_local_experts", json!(1_000_000_000), "gate"),
        ("gemma3", "layer_types", json!(["sliding_attention"]), "layer_types"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma4", "num_kv_shared_layers", json!(4), "num_kv_shared_layers"),
        ("qwen3_5", "linear_num_key_heads", json!(4), "linear_num_key_heads"),
        ("lfm2", "layer_types", json!(["conv", "mamba", "conv"]), "mamba"),
        ("granite", "logits_scaling", json!("8"), "logits_scaling"),
        ("gpt_oss", "quantization_config", json!({ "quant_method": "awq" }), "quantization_config"),
    ] {
        let mut tiny = Tiny::named(name);
        tiny.config[key] = value;
        let folder = tiny.write()?;
        assert_refused(
            LanguageModel::load(&coracle_native::Folder::new(folder.path()), &Device::cpu()).wait(),
            &[word],
        );
    }
    Ok(())
}
