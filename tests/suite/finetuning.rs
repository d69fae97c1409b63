//! Training language models, whole and through adapters.

use std::fs;

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    models::{Finetuning, LanguageModel, Message, Tokenizer},
    nn::{Module, Parameter},
    optim::{AdamW, Optimizer},
};
use coracle_native::{Folder, Wait, write_atomically_with};
use coracle_tests::{
    array::Array,
    devices::{budgeted, open},
    harness::{Outcome, Suite, assert_refused},
    tiny::Tiny,
};
use serde_json::{Value, json};

use crate::{memory::assert_close, models::load, paging::assert_kept_its_budget};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(a_budget_changes_no_loss);
    suite.add(&[coracle_tests::harness::Need::Gpu], parts_share_each_upload_and_change_no_gradient);
    suite.add(&[], many_logits_are_never_whole);
    suite.add(&[], what_is_saved_loads_as_the_same_model);
    suite.add(&[], an_adapter_that_does_not_fit_is_refused);
    suite.add(&[], only_the_assistant_is_trained_on);
}

pub fn train(
    model: &LanguageModel,
    rank: Option<usize>,
    tokens: &[i32],
) -> Result<(Finetuning, Vec<f32>)> {
    let device = model.device();
    device.manual_seed(3);
    let tuning = match rank {
        Some(rank) => Finetuning::lora(model, rank)?,
        None => Finetuning::full(model).wait()?,
    };
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-4))?;
    let [inputs, targets] =
        [0, 1].map(|first| Tensor::from_slice(&tokens[first..][..20], [2, 10], device));
    let (inputs, targets, mut losses) = (inputs?, targets?, Vec::new());
    for _ in 0..3 {
        let loss = tuning.loss(&inputs, &targets)?;
        loss.backward()?;
        optimizer.step_and_zero_grad().wait()?;
        losses.push(loss.item().wait()?);
    }
    assert!(losses[2] < losses[0], "{losses:?}");
    Ok((tuning, losses))
}

/// One row is less than a chunk, so row by row the loss and its gradients are computed plainly.
fn many_logits_are_never_whole() -> Outcome {
    const SHAPE: [usize; 2] = [30, 20];
    const VOCABULARY: usize = 152_000;
    let mut tiny = Tiny::named("llama2");
    tiny.shapes.values_mut().flatten().filter(|it| **it == 260).for_each(|it| *it = VOCABULARY);
    tiny.config["vocab_size"] = json!(VOCABULARY);
    let device = open(DeviceOptions::new(DeviceChoice::Cpu));
    let tuning = Finetuning::full(&load(&tiny, &device)?).wait()?;
    let tokens = Array::from_fn(&SHAPE, |at| (at[0] * 5003 + at[1] * 77) as f64);
    let targets = tokens.map(|it| if it % 5.0 == 0.0 { -100.0 } else { it + 1.0 });
    let [tokens, targets] = [tokens, targets].map(|it| it.tensor(DType::I32, &device));
    let (tokens, targets) = (tokens?, targets?);

    let by_rows = |rows: usize| -> Result<(f64, Vec<Array>)> {
        let mut total = 0.0;
        for (tokens, targets) in tokens.split(rows, 0)?.iter().zip(targets.split(rows, 0)?) {
            let loss = tuning.loss(tokens, &targets)?;
            loss.backward()?;
            total += f64::from(loss.item::<f32>().wait()?);
        }
        let gradient = |it: &Parameter| Array::read(&it.grad().expect("it is trained"));
        let gradients = tuning.parameters().iter().map(gradient).collect::<Result<_>>()?;
        tuning.zero_grad();
        Ok((total, gradients))
    };
    let (loss, gradients) = by_rows(SHAPE[0])?;
    let (peak, logits) = (device.stats().peak, DType::F32.bytes(tokens.numel() * VOCABULARY));
    assert!(peak < logits * 3 / 4, "{peak} bytes, where the logits take {logits}");
    let (wanted_loss, wanted) = by_rows(1)?;
    assert!((loss / wanted_loss - 1.0).abs() < 1e-6, "{loss} is not {wanted_loss}");
    for (got, wanted) in gradients.iter().zip(wanted) {
        let largest = wanted.values.iter().fold(0f64, |most, it| most.max(it.abs()));
        assert_eq!(wanted.mismatch(got, 1e-5 * largest, 0.0), None);
    }
    Ok(())
}

fn a_budget_changes_no_loss(choice: DeviceChoice) -> Outcome {
    let (tiny, cpu) = (Tiny::large(), open(DeviceOptions::new(DeviceChoice::Cpu)));
    let device = open(budgeted(choice, ByteSize::mib(6)));
    for rank in [None, Some(4)] {
        let want = train(&load(&tiny, &cpu)?, rank, &tiny.tokens)?.1;
        assert_close(&train(&load(&tiny, &device)?, rank, &tiny.tokens)?.1, &want);
    }
    assert_kept_its_budget(&device);
    Ok(())
}

fn parts_share_each_upload_and_change_no_gradient() -> Outcome {
    const SHAPE: [usize; 2] = [7, 16];
    let tokens = Array::from_fn(&SHAPE, |at| (at[0] * 503 + at[1] * 7) as f64);
    let gradients = |device: &Device, per_call: usize, rows: usize| -> Outcome<(Vec<Array>, u64)> {
        let tuning = Finetuning::full(&load(&Tiny::large(), device)?).wait()?;
        let parameters = tuning.parameters();
        parameters.iter().try_for_each(|it| it.tensor().eval().wait())?;
        let before = device.stats().uploaded;
        for tokens in tokens.tensor(DType::I32, device)?.split(per_call, 0)? {
            let loss = tuning.loss_in_parts(&tokens, &tokens.add(1)?, rows)?;
            loss.backward()?;
            loss.eval().wait()?;
        }
        let uploaded = device.stats().uploaded - before;
        Ok((
            parameters
                .iter()
                .map(|it| Array::read(&it.grad().expect("it is trained")))
                .collect::<Result<_>>()?,
            uploaded,
        ))
    };
    let wanted = gradients(&open(DeviceOptions::new(DeviceChoice::Cpu)), 7, 7)?.0;
    // The first has no room for a block.
    for mib in [6, 16] {
        let paged = || open(budgeted(DeviceChoice::Gpu(0), ByteSize::mib(mib)));
        let ((abreast, shared), (_, apart)) =
            (gradients(&paged(), 7, 2)?, gradients(&paged(), 2, 2)?);
        for (got, wanted) in abreast.iter().zip(&wanted) {
            let largest = wanted.values.iter().fold(0f64, |most, it| most.max(it.abs()));
            assert_eq!(wanted.mismatch(got, 1e-4 * largest, 0.0), None);
        }
        assert!(3 * shared < apart, "{shared} bytes against {apart} in {mib} MiB");
    }
    Ok(())
}

pub fn logits(model: &LanguageModel, tokens: &[i32]) -> Result<Tensor> {
    let tokens = Tensor::from_slice(tokens, [1, tokens.len()], model.device())?;
    model.forward(&tokens, &mut model.new_cache(1)?).wait()
}

pub fn save(tuning: &Finetuning) -> Outcome<(tempfile::TempDir, Folder)> {
    let folder = tempfile::tempdir()?;
    let [config, weights] = tuning.file_names().map(|name| folder.path().join(name));
    fs::write(config, tuning.config("base"))?;
    write_atomically_with(weights, |sink| tuning.write_weights(sink).wait())?;
    let files = Folder::new(folder.path());
    Ok((folder, files))
}

fn what_is_saved_loads_as_the_same_model() -> Outcome {
    let device = open(DeviceOptions::new(DeviceChoice::Cpu));
    for (tiny, rank) in [Tiny::all(), Tiny::families()]
        .concat()
        .iter()
        .flat_map(|tiny| [(tiny, None), (tiny, Some(2))])
    {
        let base = load(tiny, &device)?;
        let (tuning, _) = train(&base, rank, &tiny.tokens)?;
        let (_folder, files) = save(&tuning)?;
        let loaded = match rank {
            Some(_) => base.with_adapter(&files).wait()?,
            None => LanguageModel::load(&files, &device).wait()?,
        };
        let want = Array::read(&logits(&tuning.model()?, &tiny.tokens)?)?;
        // Experts in training are summed in another order than those that are read from a file.
        let tolerance = if base.expert_bytes().is_some() { 1e-5 } else { 0.0 };
        want.assert_is(&logits(&loaded, &tiny.tokens)?, tolerance, &tiny.name);
        assert!(want.mismatch(&Array::read(&logits(&base, &tiny.tokens)?)?, 1e-4, 0.0).is_some());
    }
    Ok(())
}

fn an_adapter_that_does_not_fit_is_refused() -> Outcome {
    let device = open(DeviceOptions::new(DeviceChoice::Cpu));
    let base = load(&Tiny::named("llama2"), &device)?;
    let (_folder, files) = save(&Finetuning::lora(&base, 2)?)?;
    assert_refused(
        load(&Tiny::large(), &device)?.with_adapter(&files).wait(),
        &["q_proj", "trained for this model"],
    );
    assert_refused(
        load(&Tiny::named("gpt2"), &device)?.with_adapter(&files).wait(),
        &["belongs to no linear layer"],
    );
    assert_refused(LanguageModel::load(&files, &device).wait(), &["is an adapter"]);
    let path = files.path().join("adapter_config.json");
    let config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    for (key, value, word) in [
        ("use_dora", json!(true), "use_dora"),
        ("peft_type", json!("IA3"), "IA3"),
        ("rank_pattern", json!({ "q_proj": 4 }), "rank_pattern"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa_niter_4"),
        ("r", json!(0), "positive r"),
        ("r", json!(3), "[3, 32]"),
    ] {
        let mut changed = config.clone();
        changed[key] = value;
        fs::write(&path, changed.to_string())?;
        assert_refused(base.with_adapter(&files).wait(), &[word]);
    }
    Ok(())
}

fn only_the_assistant_is_trained_on() -> Outcome {
    let folder = Tiny::named("llama2").write()?;
    let chat = [
        Message::system("no"),
        Message::user("é ok"),
        Message::assistant("ok"),
        Message::user("ok"),
        Message::assistant("né"),
    ];
    // As Qwen3's does, this one shows the last turn in another way.
    let moody = "{% for m in messages %}<{{ m.role[0] }}>{% if loop.last and m.role[0] == 'a' %}..{% endif %}\
                 {{ m.content }}|{% endfor %}{% if add_generation_prompt %}<a>{% endif %}";
    for (template, want) in [(None, "ok\nné\n"), (Some(moody), "ok|..né|")] {
        template.map_or(Ok(()), |it| fs::write(folder.path().join("chat_template.jinja"), it))?;
        let tokens =
            Tokenizer::load(&Folder::new(folder.path())).wait()?.encode_chat_for_training(&chat)?;
        let said = tokens.iter().filter(|it| it.1).map(|it| it.0 as u8).collect();
        assert_eq!(String::from_utf8(said)?, want);
    }
    // As SmolLM2's does, this one adds a system turn to a chat that has none.
    let adding = "{% for m in messages %}{% if loop.first %}<s>ok|{% endif %}<{{ m.role[0] }}>{{ m.content }}|\
                  {% endfor %}{% if add_generation_prompt %}<a>{% endif %}";
    fs::write(folder.path().join("chat_template.jinja"), adding)?;
    let tokenizer = Tokenizer::load(&Folder::new(folder.path())).wait()?;
    let tokens = tokenizer.encode_chat_for_training(&chat[2..4])?;
    assert_eq!(tokens.iter().position(|it| it.1), Some("<s>ok|<a>".len()));

    let long = "a line\n  and é\n".repeat(10_000) + &"é".repeat(400_000);
    assert!(tokenizer.encode_long(&long)?.into_iter().eq(long.bytes().map(u32::from)));
    Ok(())
}
