//! The settings, adapters and modules among a model's files: each is honoured, as the libraries that
//! wrote them were recorded to do, or is refused by name.

use coracle::{
    BlockFormat, ByteSize, DType, Device, MatmulPrecision, Result, Tensor,
    formats::SafeTensors,
    models::{
        EmbeddingModel, Generator, LanguageModel, Message, Sampling, StopReason, Tokenizer,
        optional_files,
    },
};
use coracle_native::{CacheFolder, Folder, LocalModel, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_mentions, assert_refused},
    tiny::{Tiny, Variant},
};
use futures::FutureExt;
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::{
    models::{greedy, steps, tokens_of},
    paging::{assert_kept_its_budget, within},
};

const GENERATION: &str = "generation_config.json";
const ADAPTER: &str = "adapter/adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter/adapter_model.safetensors";

/// Together these variants have every op that the others have.
const ON_GPU: &str = "dora dora_transposed own_biases tied_tokens ia3 prompt_reward sequence_bias decay \
    forced_start every_mode more_modules pissa pissa_dora olora block_diagonal qalora parameters \
    parameters_transposed tying loha lokr adalora vera miss oft oft_shared alora alora_reply";

pub fn register(suite: &mut Suite) {
    for variant in Variant::all() {
        let has_own_ops = ON_GPU.split(' ').any(|it| variant.name.ends_with(it));
        for &setup in &[Setup::Cpu, Setup::GpuSoftware][..1 + usize::from(has_own_ops)] {
            let name = format!("model_files::{}::{}", variant.name, setup.name());
            let variant = variant.clone();
            suite.add_named(name, setup.needs(), move || as_recorded(&variant, &setup.shared()));
        }
    }
    suite.add(&[Need::Gpu], adapters_work_split_and_under_a_budget);
    suite.add_on(&[Setup::Cpu, Setup::GpuSoftware], dora_works_on_quantised_weights);
    suite.add_on(&[Setup::Cpu, Setup::GpuSoftware], adapters_act_in_compiled_steps);
    suite.add(&[], pissa_leaves_the_weights_for_the_next_adapter);
    suite.add(&[], pissa_needs_exact_weights);
    suite.add(&[], alora_follows_the_last_invocation);
    suite.add(&[Need::Gpu], alora_finds_its_invocation_again_after_a_dropped_step);
    suite.add(&[], config_keys_are_refused_by_name);
    suite.add(&[], other_decodings_are_refused_by_name);
    suite.add(&[], adapter_settings_are_refused_by_name);
    suite.add(&[], embedding_settings_are_refused_by_name);
    suite.add(&[], doubts_are_warnings);
    suite.add(&[], an_adapter_knows_its_base);
    suite.add(&[], an_adapter_brings_its_template_and_end_tokens);
    suite.add(&[], the_files_give_lengths_and_narrow_draws);
    suite.add(&[], forks_draw_apart);
    suite.add(&[], prompts_and_lengths_on_request);
    suite.add(&[], every_file_that_is_read_is_listed);
}

/// With the adapter in the folder `adapter`, if there is one.
fn load(folder: &TempDir, device: &Device) -> Result<LanguageModel> {
    let model = LanguageModel::load(&Folder::new(folder.path()), device).wait()?;
    match folder.path().join("adapter") {
        adapter if adapter.exists() => model.with_adapter(&Folder::new(adapter)).wait(),
        _ => Ok(model),
    }
}

fn embedder(folder: &TempDir, device: &Device) -> Result<EmbeddingModel> {
    EmbeddingModel::load(&Folder::new(folder.path()), device).wait()
}

fn llama_with(files: Value) -> Outcome<LanguageModel> {
    Ok(load(&Tiny::named("llama2").write_with(&files)?, &Device::cpu())?)
}

fn last_logits(variant: &Variant, model: &LanguageModel) -> Result<Tensor> {
    let tokens = Tensor::from_slice(&variant.tiny.tokens, [1, 21], model.device())?;
    model.forward(&tokens, &mut model.new_cache(1)?).wait()?.select(0, 0)?.select(0, -1)
}

fn check_logits(variant: &Variant, model: &LanguageModel) -> Outcome {
    let values: Vec<f64> = from_value(variant.record["logits"].clone())?;
    let last = last_logits(variant, model)?.narrow(0, 0, values.len())?;
    Array { shape: vec![values.len()], values }.assert_is(&last, 1e-4, &variant.name);
    Ok(())
}

fn as_recorded(variant: &Variant, device: &Device) -> Outcome {
    let (folder, record) = (variant.write()?, &variant.record);
    if record["logits"].is_array() {
        return check_logits(variant, &load(&folder, device)?);
    }
    if record["reply"].is_array() {
        let prompt: Vec<u32> = from_value(record["prompt"].clone())?;
        let reply = steps(&mut greedy(&load(&folder, device)?), &prompt, 24)?;
        assert_eq!(json!(tokens_of(&reply)), record["reply"]);
        return Ok(());
    }
    let (model, texts): (_, Vec<String>) =
        (embedder(&folder, device)?, from_value(record["texts"].clone())?);
    let wanted: Vec<Vec<f64>> = from_value(record["vectors"].clone())?;
    let embeddings = model.embed(&texts).wait()?;
    assert!(record["width"] == model.width() && embeddings.len() == wanted.len());
    for (got, values) in embeddings.into_iter().zip(wanted) {
        assert_eq!(got.vector.len(), model.width());
        let sample: Vec<f32> = got.vector.into_iter().step_by(5).collect();
        let sample = Tensor::from_slice(&sample, sample.len(), &Device::cpu())?;
        Array { shape: vec![values.len()], values }.assert_is(&sample, 1e-4, &variant.name);
    }
    Ok(())
}

fn adapters_work_split_and_under_a_budget() -> Outcome {
    let devices = [within(ByteSize::mib(2)), open(Setup::Cpu.options())];
    for name in ["dora", "tied_tokens", "replicated", "saved_modules", "pissa", "vera", "alora"] {
        let variant = Variant::named(&format!("adapter::{name}"));
        let model = load(&variant.write()?, &devices[0])?;
        check_logits(&variant, &model)?;
        let split = model.split(&[devices[1].clone(), devices[0].clone()], 32)?;
        assert!(devices.iter().all(|it| split.block_devices().contains(it)));
        check_logits(&variant, &split)?;
    }
    assert_kept_its_budget(&devices[0]);
    Ok(())
}

fn dora_works_on_quantised_weights(device: &Device) -> Outcome {
    // It has no embedding of its own, so the model's stays quantised.
    let mut variant = Variant::named("adapter::dora");
    let tensors = variant.record["files"][ADAPTER_WEIGHTS].as_object_mut().ok_or("it has none")?;
    tensors.retain(|name, _| !name.contains("base_layer"));
    let (folder, cache) = (variant.write()?, TempDir::new()?);
    let whole = LocalModel::open(folder.path())?;
    let small = whole.quantize(BlockFormat::Q4_0, &CacheFolder::new(cache.path()), |_| ())?;
    let quantised = LanguageModel::load(&small, device).wait()?;

    let weights = quantised.weights();
    let decoded = weights.values().map(|it| it.to_dtype(DType::F32)).collect::<Result<Vec<_>>>()?;
    let named: Vec<_> = weights.keys().map(String::as_str).zip(&decoded).collect();
    let bytes = SafeTensors::serialize(&named, &Default::default()).wait()?;
    coracle_native::write_atomically(folder.path().join("model.safetensors"), &bytes)?;
    let wanted = Array::read(&last_logits(&variant, &load(&folder, device)?)?)?;
    let adapted = quantised.with_adapter(&Folder::new(folder.path().join("adapter"))).wait()?;
    wanted.assert_is(&last_logits(&variant, &adapted)?, 1e-4, "quantised");
    Ok(())
}

fn adapters_act_in_compiled_steps(device: &Device) -> Outcome {
    for name in ["pissa", "parameters", "loha", "lokr", "oft"] {
        let model = load(&Variant::named(&format!("adapter::{name}")).write()?, device)?;
        let prompt = [5, 99, 7];
        let reply = tokens_of(&steps(&mut greedy(&model), &prompt, 6)?);
        let whole: Vec<_> = prompt.iter().chain(&reply[..5]).map(|it| it.cast_signed()).collect();
        let whole = Tensor::from_vec(whole, [1, 8], device)?;
        let logits = model.forward(&whole, &mut model.new_cache(1)?).wait()?;
        let best = logits.argmax(-1, false)?.to_vec::<i32>().wait()?;
        assert_eq!(json!(best[2..]), json!(reply), "{name}");
    }
    Ok(())
}

fn pissa_leaves_the_weights_for_the_next_adapter() -> Outcome {
    let [first, next] = ["adapter::pissa", "adapter::loha"].map(Variant::named);
    let (folders, device) = ([first.write()?, next.write()?], open(Setup::Cpu.options()));
    device.set_matmul_precision(MatmulPrecision::Medium);
    let model = load(&folders[0], &device)?;
    check_logits(&first, &model)?;
    check_logits(
        &next,
        &model.with_adapter(&Folder::new(folders[1].path().join("adapter"))).wait()?,
    )
}

fn pissa_needs_exact_weights() -> Outcome {
    let (folder, cache) = (Variant::named("adapter::pissa").write()?, TempDir::new()?);
    let whole = LocalModel::open(folder.path())?;
    let small = whole.quantize(BlockFormat::Q8_0, &CacheFolder::new(cache.path()), |_| ())?;
    let model = LanguageModel::load(&small, &Device::cpu()).wait()?;
    let adapter = Folder::new(folder.path().join("adapter"));
    assert_refused(model.with_adapter(&adapter).wait(), &["pissa", "quantised", "plain LoRA"]);
    Ok(())
}

fn alora_follows_the_last_invocation() -> Outcome {
    let variant = Variant::named("adapter::alora_reply");
    let model = load(&variant.write()?, &Device::cpu())?;
    let [prompt, reply] =
        ["prompt", "reply"].map(|it| from_value::<Vec<u32>>(variant.record[it].clone()));
    // It is invoked at 270 and at 274.
    let (prompt, reply, mut used) = (prompt?, reply?, greedy(&model));
    let short = tokens_of(&steps(&mut used, &prompt[..274], 4)?);
    assert_refused(used.start(&prompt[..271], 1), &["lacks", "alora_invocation_tokens"]);
    assert_eq!(used.start(&prompt[..274], 4)?, 273);
    assert_eq!(used.start(&prompt, 4)?, 270);

    let mut both = [used, greedy(&model)];
    both[1].start(&prompt[..274], 4)?;
    for at in 0..4 {
        assert_eq!(Generator::next_tokens(&mut both).wait()?, [Some(reply[at]), Some(short[at])]);
    }
    let rows = Tensor::from_slice(&prompt[269..275], [2, 3], model.device())?;
    assert_refused(model.forward(&rows, &mut model.new_cache(2)?).wait(), &["lacks"]);
    let rows = [&prompt[269..272], &prompt[270..273]].concat();
    let rows = Tensor::from_vec(rows, [2, 3], model.device())?;
    assert_refused(model.forward(&rows, &mut model.new_cache(2)?).wait(), &["different places"]);
    Ok(())
}

/// A step that is dropped takes the pool with it, so all who shared that read their prompts again.
fn alora_finds_its_invocation_again_after_a_dropped_step() -> Outcome {
    let variant = Variant::named("adapter::alora_reply");
    let model = load(&variant.write()?, &open(Setup::GpuSoftware.options()))?;
    let [prompt, reply] =
        ["prompt", "reply"].map(|it| from_value::<Vec<u32>>(variant.record[it].clone()));
    let (prompt, reply, mut all) = (prompt?, reply?, [(); 4].map(|()| greedy(&model)));
    all.iter_mut().try_for_each(|it| it.start(&prompt, 4).map(drop))?;
    assert_eq!(Generator::next_tokens(&mut all).wait()?, [Some(reply[0]); 4]);
    drop(Generator::next_tokens(&mut all[..2]).now_or_never());
    for &token in &reply[1..4] {
        assert_eq!(Generator::next_tokens(&mut all[2..]).wait()?, [Some(token); 2]);
    }
    Ok(())
}

fn config_keys_are_refused_by_name() -> Outcome {
    for (key, value, word) in [
        ("is_causal", json!(false), "is_causal"),
        ("per_layer_config", json!({ "0": { "rms_norm_eps": 1.0 } }), "per_layer_config"),
        ("transformers_weights", json!("other.safetensors"), "transformers_weights"),
        ("dtype", json!("float64"), "float64"),
        ("hidden_act", json!("xielu"), "hidden_act"),
        ("layer_types", json!(["full_attention"]), "layer_types"),
        ("layer_types", json!(["full_attention", "linear_attention"]), "layer_types"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_parameters", json!({ "full_attention": { "rope_theta": 9.0 } }), "rope_parameters"),
        ("rope_scaling", json!({ "rope_type": "linear", "factor": 2.0 }), "rope_scaling"),
        ("architectures", json!(["MistralForSequenceClassification"]), "classifier"),
        ("repetition_penalty", json!(0.0), "repetition_penalty"),
        ("bad_words_ids", json!(["a"]), "bad_words_ids"),
    ] {
        let mut tiny = Tiny::named("mistral");
        tiny.config["rope_parameters"]["rope_theta"] = json!(500.0);
        tiny.config[key] = value;
        assert_refused(load(&tiny.write()?, &Device::cpu()), &[word]);
    }
    Ok(())
}

fn other_decodings_are_refused_by_name() -> Outcome {
    for (key, value, matters_when_greedy) in [
        ("num_beams", json!(4), true),
        ("guidance_scale", json!(1.5), true),
        ("penalty_alpha", json!(0.6), true),
        ("watermarking_config", json!({ "bias": 2.0 }), true),
        ("token_healing", json!(true), true),
        ("cache_implementation", json!("quantized"), true),
        ("typical_p", json!(0.5), false),
    ] {
        let model = llama_with(json!({ GENERATION: { "num_beams": 1, key: value } }))?;
        assert_eq!(greedy(&model).start(&[1], 1).is_err(), matters_when_greedy, "{key}");
        let drawing = Sampling::with_temperature(1.0, 0)?;
        assert_refused(Generator::new(model, drawing).start(&[1], 1), &[key, GENERATION]);
    }
    Ok(())
}

fn adapter_settings_are_refused_by_name() -> Outcome {
    for (name, key, value, word) in [
        ("pissa", "alora_invocation_tokens", json!([3]), "alora_invocation_tokens"),
        ("dora", "alora_invocation_tokens", json!([3]), "use_dora"),
        ("some_blocks", "arrow_config", json!({ "top_k": 3 }), "arrow_config"),
        ("some_blocks", "kasa_config", json!({ "beta": 0.1 }), "kasa_config"),
        ("some_blocks", "peft_type", json!("PREFIX_TUNING"), "PREFIX_TUNING"),
        ("some_blocks", "init_lora_weights", json!("corda"), "corda"),
        ("some_blocks", "init_lora_weights", json!("loftq"), "loftq"),
        ("some_blocks", "init_lora_weights", json!("lora_ga"), "lora_ga"),
        ("olora", "layer_replication", json!([[0, 2]]), "layer_replication"),
        ("pissa", "target_parameters", json!(["q_proj.weight"]), "target_parameters"),
        ("qalora", "qalora_group_size", json!(0), "qalora_group_size"),
        ("qalora", "use_qalora", json!(false), "lora_A.weight"),
        ("block_diagonal", "use_bdlora", json!({ "nblocks": 3 }), "use_bdlora"),
        ("adalora", "lora_alpha", json!(0), "lora_alpha"),
        ("vera", "r", json!(4), "vera_A"),
        ("miss", "init_weights", json!("bat"), "bat"),
        ("miss", "r", json!(100_000), "at most"),
        ("alora", "alora_invocation_tokens", json!("<go>"), "alora_invocation_tokens"),
        ("loha", "r", json!(2), "hada_w1_b"),
        ("lokr", "r", json!(2), "lokr_w2_b"),
        ("oft", "block_share", json!(true), "block_share"),
        ("some_blocks", "target_modules", json!("(v_proj"), "target_modules"),
        ("some_blocks", "modules_to_save", json!(["lm_head"]), "lacks lm_head"),
        ("some_blocks", "lora_bias", json!(true), "lora_B.bias"),
        ("some_blocks", "layer_replication", json!([[0, 3]]), "layer_replication"),
        ("dora", "use_dora", json!(false), "lora_magnitude_vector"),
        ("tokens", "trainable_token_indices", json!([1, 2, 260]), "trainable_token_indices"),
        ("tokens", "trainable_token_indices", json!([1]), "trainable_token_indices"),
    ] {
        let mut variant = Variant::named(&format!("adapter::{name}"));
        variant.record["files"][ADAPTER][key] = value;
        assert_refused(load(&variant.write()?, &Device::cpu()), &[word]);
    }
    for (tensor, shape) in [("score.weight", json!([1, 32])), ("model.norm.weight", json!([31]))] {
        let mut variant = Variant::named("adapter::some_blocks");
        variant.record["files"][ADAPTER_WEIGHTS][format!("base_model.model.{tensor}")] = shape;
        assert_refused(load(&variant.write()?, &Device::cpu()), &[tensor]);
    }
    let mut variant = Variant::named("adapter::pissa_saved_head");
    let tensors = variant.record["files"][ADAPTER_WEIGHTS].as_object_mut().ok_or("it has none")?;
    tensors.retain(|name, _| !name.contains("base_layer"));
    assert_refused(load(&variant.write()?, &Device::cpu()), &["save_embedding_layers"]);
    let folder = Variant::named("adapter::saved_modules").write()?;
    let again = Folder::new(folder.path().join("adapter"));
    assert_refused(load(&folder, &Device::cpu())?.with_adapter(&again).wait(), &["load it anew"]);
    Ok(())
}

fn embedding_settings_are_refused_by_name() -> Outcome {
    let (settings, reading) = ("config_sentence_transformers.json", "sentence_bert_config.json");
    for (pointer, value, word) in [
        (&["modules.json", "2", "type"][..], json!("sentence_transformers.models.LSTM"), "LSTM"),
        (&["modules.json", "2", "type"], json!("custom.Dense"), "custom.Dense"),
        (&["modules.json", "2", "path"], json!("../2_Dense"), "../2_Dense"),
        (&["modules.json", "1", "path"], json!("gone"), "lacks gone/config.json"),
        (&["modules.json", "1", "type"], json!("sentence_transformers.Dense"), "one Pooling"),
        (&["1_Pooling/config.json", "pooling_mode"], json!("median"), "median"),
        (&["2_Dense/config.json", "activation_function"], json!("torch.nn.PReLU"), "PReLU"),
        (&["2_Dense/config.json", "module_input_name"], json!("token_embeddings"), "input_name"),
        (&[settings, "model_type"], json!("CrossEncoder"), "reranker"),
        (&[settings, "model_type"], json!("SparseEncoder"), "SparseEncoder"),
        (&[settings, "default_prompt_name"], json!("lost"), "lost"),
        (&[settings, "truncate_dim"], json!(0), "truncate_dim"),
        (&[reading, "transformer_task"], json!("fill-mask"), "transformer_task"),
        (&[reading, "config_args"], json!({ "num_hidden_layers": 1 }), "config_args"),
        (&["config.json", "is_decoder"], json!(true), "is_decoder"),
        (&["adapter_config.json", "r"], json!(2), "adapter_config.json"),
    ] {
        let mut variant = Variant::named("embedding::more_modules");
        let place = pointer.iter().fold(&mut variant.record["files"], |json, key| {
            if let Ok(at) = key.parse::<usize>() { &mut json[at] } else { &mut json[key] }
        });
        *place = value;
        assert_refused(embedder(&variant.write()?, &Device::cpu()), &[word]);
    }
    let mut reranker = Tiny::bert();
    reranker.shapes.insert("classifier.weight".into(), vec![1, 32]);
    assert_refused(embedder(&reranker.write()?, &Device::cpu()), &["reranker"]);
    reranker.config["architectures"] = json!(["BertForSequenceClassification"]);
    assert_refused(embedder(&reranker.write()?, &Device::cpu()), &["reranker"]);
    Ok(())
}

fn doubts_are_warnings() -> Outcome {
    assert_eq!(llama_with(json!({}))?.warnings(), [""; 0]);
    let windowed = llama_with(json!({ "config.json": { "sliding_window": 9 } }))?;
    assert_mentions(&windowed.warnings()[0], &["sliding_window"]);
    assert_eq!(windowed.context_len(), 9);
    let endless = llama_with(json!({ "config.json": { "eos_token_id": 7 }, GENERATION: {} }))?;
    assert_mentions(&endless.warnings()[0], &["no eos_token_id"]);
    assert_eq!(endless.end_tokens(), [0; 0]);
    for (name, word) in [
        ("config::biases_of_others", "bias"),
        ("adapter::fewer_blocks_later", "layers.1"),
        ("adapter::oft", "before PEFT 0.18"),
    ] {
        let model = load(&Variant::named(name).write()?, &Device::cpu())?;
        assert_mentions(&model.warnings()[0], &[word]);
    }
    Ok(())
}

fn an_adapter_knows_its_base() -> Outcome {
    let (mut variant, cpu) = (Variant::named("adapter::some_blocks"), Device::cpu());
    let (own, other) = (variant.tiny.write()?, variant.tiny.write()?);
    variant.record["files"][ADAPTER]["base_model_name_or_path"] = json!(own.path());
    let (folder, cache) = (variant.write()?, TempDir::new()?);
    let adapter = Folder::new(folder.path().join("adapter"));
    for (base, count) in [(&own, 0), (&other, 1)] {
        let whole = LocalModel::open(base.path())?;
        let small = whole.quantize(BlockFormat::Q8_0, &CacheFolder::new(cache.path()), |_| ())?;
        for files in [whole, small] {
            let model = LanguageModel::load(&files, &cpu).wait()?.with_adapter(&adapter).wait()?;
            assert_eq!(model.warnings().len(), count, "{:?}", model.warnings());
            assert!(model.warnings().iter().all(|it| it.contains("trained for")));
        }
    }
    Ok(())
}

fn an_adapter_brings_its_template_and_end_tokens() -> Outcome {
    let mut variant = Variant::named("adapter::some_blocks");
    let files = &mut variant.record["files"];
    files[GENERATION] = json!({ "eos_token_id": 5 });
    files["adapter/generation_config.json"] = json!({ "eos_token_id": [6, 5] });
    files["adapter/tokenizer_config.json"] =
        json!({ "chat_template": "<{{ messages[0].content }}>" });
    let folder = variant.write()?;
    std::fs::write(folder.path().join("chat_template.jinja"), "the model's own")?;
    assert_eq!(load(&folder, &Device::cpu())?.end_tokens(), [5, 6]);
    let [model, adapter] = ["", "adapter"].map(|it| Folder::new(folder.path().join(it)));
    let tokenizer = Tokenizer::load_with_adapter(&model, &adapter).wait()?;
    assert_eq!(tokenizer.encode_chat(&[Message::user("a")])?, b"<a>".map(u32::from));
    Ok(())
}

fn drawn(model: &LanguageModel, sampling: Sampling) -> Outcome<Vec<u32>> {
    Ok(tokens_of(&steps(&mut Generator::new(model.clone(), sampling), &[1, 2], 12)?))
}

fn the_files_give_lengths_and_narrow_draws() -> Outcome {
    let with = |settings: Value| llama_with(json!({ GENERATION: settings }));
    let limit = |settings| Outcome::Ok(with(settings)?.max_reply_len(10));
    assert_eq!(limit(json!({ "max_new_tokens": 7, "max_length": 5 }))?, Some(7));
    assert_eq!(limit(json!({ "max_length": 25 }))?, Some(15));
    assert_eq!(limit(json!({ "max_length": 20 }))?, None);
    assert_eq!(limit(json!({ "max_length": 10 }))?, None);

    let (plain, hot) = (with(json!({}))?, Sampling::with_temperature(50.0, 1)?);
    let likeliest = drawn(&plain, Sampling::greedy())?;
    assert_ne!(drawn(&plain, hot.clone())?, likeliest);
    for settings in [json!({ "top_k": 1 }), json!({ "top_p": 1e-4 }), json!({ "min_p": 1.0 })] {
        assert_eq!(drawn(&with(settings)?, hot.clone())?, likeliest);
    }
    assert_eq!(drawn(&with(json!({ "top_k": 1 }))?, hot.clone().top_k(0))?, drawn(&plain, hot)?);

    // A stop string may start in the prompt, and the reply then has just its end.
    let only_b = json!({ "sequence_bias": [[[98], 1e4]], "stop_strings": ["abb", "xa"] });
    let mut generator = greedy(&with(only_b)?);
    assert_eq!(tokens_of(&steps(&mut generator, &b"xa".map(u32::from), 9)?), [98, 98]);
    assert_eq!(generator.stop_reason(), Some(StopReason::StopString));
    Ok(())
}

fn forks_draw_apart() -> Outcome {
    let (model, mut replies) = (llama_with(json!({}))?, Vec::new());
    for seed in 0..3 {
        let sampling = Sampling::with_temperature(50.0, seed)?;
        assert_eq!(drawn(&model, sampling.fork(0))?, drawn(&model, sampling.clone())?);
        for number in 0..3 {
            let reply = drawn(&model, sampling.fork(number))?;
            assert!(!replies.contains(&reply));
            replies.push(reply);
        }
    }
    Ok(())
}

fn prompts_and_lengths_on_request() -> Outcome {
    let model = embedder(&Variant::named("embedding::prompt").write()?, &Device::cpu())?;
    let vector =
        |model: &EmbeddingModel, text| Outcome::Ok(model.embed(&[text]).wait()?.remove(0).vector);
    let (usual, without) = (vector(&model, "boats")?, model.with_prompt("document")?);
    assert_eq!(vector(&without, "Find: boats")?, usual);
    assert_refused(model.with_prompt("title"), &["title", "query"]);
    let length = usual.iter().map(|it| it * it).sum::<f32>().sqrt();
    let unit = vector(&model.normalized(), "boats")?;
    assert!(length > 1.5 && unit.iter().zip(usual).all(|(a, b)| (a * length - b).abs() < 1e-5));
    Ok(())
}

fn every_file_that_is_read_is_listed() -> Outcome {
    let always = ["config.json", "tokenizer.json"];
    for variant in Variant::all().iter().filter(|it| it.name != "embedding::no_modules") {
        let listed = optional_files(&Folder::new(variant.write()?.path())).wait()?;
        let files = variant.record["files"].as_object().ok_or("it has no files")?.keys();
        for file in files.filter(|it| !it.starts_with("adapter/") && !always.contains(&it.as_str()))
        {
            assert!(listed.contains(&file.as_str()), "{}: {file}", variant.name);
        }
    }
    Ok(())
}
