//! Each architecture against transformers, and what a decode step costs.

use coracle::{
    DType, Device, MatmulPrecision, Stats, Tensor,
    models::{Generator, LanguageModel, Sampling},
};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};

pub fn register(suite: &mut Suite) {
    for tiny in Tiny::all() {
        for &setup in &Setup::ALL[..4] {
            let (name, tiny) =
                (format!("models::logits::{}::{}", tiny.name, setup.name()), tiny.clone());
            suite.add_named(name, setup.needs(), move || logits(&tiny, &setup.shared()));
        }
    }
    for name in ["llama3", "qwen2", "qwen3", "gpt2"] {
        for &setup in Setup::FUSED {
            let label = format!("models::warm_steps::{name}::{}", setup.name());
            suite.add_named(label, setup.needs(), move || warm_steps(&Tiny::named(name), setup));
        }
    }
    suite.add(&[], a_tied_checkpoint_may_hold_either_weight_or_both);
    suite.add(&[Need::Gpu], a_16_bit_model_has_a_16_bit_cache_on_hardware);
    suite.add(&[], configs_may_leave_things_out);
    suite.add_on(Setup::FUSED, the_cache_grows_and_is_reused);
}

pub fn load(tiny: &Tiny, device: &Device) -> Outcome<LanguageModel> {
    let folder = tiny.write()?;
    Ok(LanguageModel::load(&Folder::new(folder.path()), device).wait()?)
}

/// Each token of a greedy reply, with the device's counts after it.
pub fn steps(
    generator: &mut Generator,
    prompt: &[u32],
    count: usize,
) -> coracle::Result<Vec<(u32, Stats)>> {
    generator.start(prompt, count)?;
    let device = generator.model().device().clone();
    let tokens = std::iter::from_fn(|| generator.next_token().wait().transpose());
    tokens.map(|token| Ok((token?, device.stats()))).collect()
}

pub fn tokens_of(steps: &[(u32, Stats)]) -> Vec<u32> {
    steps.iter().map(|&(token, _)| token).collect()
}

pub fn greedy(model: &LanguageModel) -> Generator {
    Generator::new(model.clone(), Sampling::greedy())
}

fn logits(tiny: &Tiny, device: &Device) -> Outcome {
    check_logits(tiny, &load(tiny, device)?)
}

fn a_16_bit_model_has_a_16_bit_cache_on_hardware() -> Outcome {
    let (tiny, device) = (Tiny::named("llama3"), open(Setup::GpuHardware.options()));
    let model = load(&tiny, &device)?;
    let cache_bytes = || -> Outcome<u64> {
        let (tokens, mut cache) =
            (Tensor::from_slice(&[1, 2], [1, 2], &device)?, model.new_cache(1)?);
        model.forward(&tokens, &mut cache).wait()?.eval().wait()?;
        device.release_memory(None);
        let with_cache = device.stats().allocated;
        drop(cache);
        device.release_memory(None);
        Ok(with_cache - device.stats().allocated)
    };
    let wide = cache_bytes()?;
    device.set_matmul_precision(MatmulPrecision::Auto);
    assert!(wide > 0 && 2 * cache_bytes()? == wide);
    // A few steps of bf16, which has 8 bits.
    check_logits_within(&tiny, &model, 0.5f64.powi(6))?;
    assert_eq!(device.cache_dtype(DType::F32), DType::F32);
    assert_eq!(Device::cpu().cache_dtype(DType::BF16), DType::F32);
    Ok(())
}

pub fn check_logits(tiny: &Tiny, model: &LanguageModel) -> Outcome {
    check_logits_within(tiny, model, 1e-4)
}

fn check_logits_within(tiny: &Tiny, model: &LanguageModel, tolerance: f64) -> Outcome {
    let (device, mut cache) = (model.device(), model.new_cache(1)?);
    for part in [0..13, 13..19, 19..20, 20..21] {
        let tokens = Tensor::from_slice(&tiny.tokens[part.clone()], [1, part.len()], device)?;
        let shape = vec![1, part.len(), tiny.logits[0].len()];
        let got = model.forward(&tokens, &mut cache).wait()?.narrow(2, 0, shape[2])?;
        Array { shape, values: tiny.logits[part.clone()].concat() }.assert_is(
            &got,
            tolerance,
            (&tiny.name, part),
        );
    }
    Ok(())
}

fn warm_steps(tiny: &Tiny, setup: Setup) -> Outcome {
    // The step's cost for each layer is what one more layer adds.
    let mut shallow = tiny.clone();
    for key in ["num_hidden_layers", "n_layer"] {
        shallow.config[key] = 1.into();
    }
    let device = open(setup.options());
    let run =
        |tiny, count| Outcome::Ok(steps(&mut greedy(&load(tiny, &device)?), &[1, 2, 3, 4], count)?);
    let stats: Vec<Stats> = run(tiny, 102)?.into_iter().map(|(_, stats)| stats).collect();
    // One is the step. On a GPU another puts the first token there.
    let programs = if setup == Setup::Cpu { 1 } else { 2 };
    assert_eq!(stats[100].programs_built - stats[0].programs_built, programs);
    assert_eq!(stats[100].pipelines_built, stats[1].pipelines_built);
    assert_eq!(stats[100].buffers_created, stats[1].buffers_created);
    // Only the token and its position go up.
    assert!(stats[100].uploaded - stats[99].uploaded <= 8);

    let one_layer = run(&shallow, 4)?;
    let per_layer = (stats[100].dispatches - stats[99].dispatches)
        - (one_layer[2].1.dispatches - one_layer[1].1.dispatches);
    // A hardware GPU makes one dispatch of the products for queries, keys and values.
    let joined = if setup == Setup::GpuHardware && tiny.name != "gpt2" { 2 } else { 0 };
    let most = if tiny.name == "llama3" { 10 } else { 12 } - joined;
    assert!(per_layer <= most, "a layer takes {per_layer} dispatches");
    Ok(())
}

fn reply(tiny: &Tiny, prompt: &[u32]) -> Outcome<Vec<u32>> {
    Ok(tokens_of(&steps(&mut greedy(&load(tiny, &Device::cpu())?), prompt, 8)?))
}

fn a_tied_checkpoint_may_hold_either_weight_or_both() -> Outcome {
    let mut tiny = Tiny::named("llama2");
    tiny.config["tie_word_embeddings"] = true.into();
    logits(&tiny, &Device::cpu())?;
    for name in ["lm_head.weight", "model.embed_tokens.weight"] {
        let mut one = tiny.clone();
        one.shapes.remove(name);
        assert_ne!(reply(&one, &[1, 2])?, reply(&tiny, &[1, 2])?);
    }
    Ok(())
}

fn configs_may_leave_things_out() -> Outcome {
    let (mut mistral, prompt) =
        (Tiny::named("mistral"), [[3; 1000].as_slice(), &[7, 8, 9].repeat(1400)].concat());
    let mut with_window = |window: Option<serde_json::Value>| {
        let config = mistral.config.as_object_mut().unwrap();
        config.retain(|key, _| key != "sliding_window" && key != "max_position_embeddings");
        config.extend(window.map(|window| ("sliding_window".into(), window)));
        let model = load(&mistral, &Device::cpu())?;
        let tokens = Tensor::from_slice(&prompt, (1, prompt.len()), &Device::cpu())?;
        Outcome::Ok(Array::read(
            &model.forward(&tokens, &mut model.new_cache(1)?).wait()?.select(1, -1)?,
        )?)
    };
    let absent = with_window(None)?;
    assert_eq!(absent, with_window(Some(4096.into()))?);
    assert_ne!(absent, with_window(Some(serde_json::Value::Null))?);

    let mut stretched = Tiny::named("qwen3_yarn");
    stretched.config["max_position_embeddings"] = 128.into();
    assert_eq!(load(&stretched, &Device::cpu())?.context_len(), 1024);
    assert_eq!(load(&Tiny::named("llama_linear"), &Device::cpu())?.context_len(), 3072);
    Ok(())
}

fn the_cache_grows_and_is_reused(device: &Device) -> Outcome {
    let model = load(&Tiny::named("llama3"), device)?;
    let prompt: Vec<u32> = (0..508).map(|at| at * 7 % 251).collect();
    let mut generator = greedy(&model);
    let reply = tokens_of(&steps(&mut generator, &prompt, 8)?);

    // The whole text at once, with no cache to grow, predicts the same tokens.
    let text: Vec<i32> = prompt.iter().chain(&reply).map(|&token| token as i32).collect();
    let text = Tensor::from_vec(text, [1, 516], device)?;
    let logits = model.forward(&text, &mut model.new_cache(1)?).wait()?;
    let predicted = logits.narrow(1, 507, 8)?.argmax(-1, false)?.to_vec::<i32>().wait()?;
    assert!(predicted.iter().map(|&token| token as u32).eq(reply));

    let branch = [&prompt[..300], &[9, 9]].concat();
    assert_eq!(generator.start(&branch, 4)?, 300);
    let fresh = steps(&mut greedy(&model), &branch, 4)?;
    assert_eq!(tokens_of(&steps(&mut generator, &branch, 4)?), tokens_of(&fresh));
    Ok(())
}
