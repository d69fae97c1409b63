//! Published models against the tokens that transformers gives. They are downloaded on first use.

use coracle::{
    ByteSize, Device, DeviceOptions, Stats, Tensor,
    models::{LanguageModel, Message, Tokenizer},
};
use coracle_native::{Hub, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, gpu, open},
    harness::{Need, Outcome, Suite, reference, run_python},
};
use serde_json::{Value, json};

use crate::{
    models::{greedy, steps, tokens_of},
    paging::{assert_kept_its_budget, within},
};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const GPT2: &str = "distilbert/distilgpt2";

pub fn register(suite: &mut Suite) {
    let on_gpu = [Need::Reference, Need::Gpu];
    suite.add(&[Need::Reference], every_line_on_cpu);
    suite.add(&on_gpu, every_line_on_gpu);
    for mib in [240, 64, 16] {
        suite.add_named(format!("real_models::within_{mib}_mib"), &on_gpu, move || paged(mib));
    }
    suite.add(&[Need::Reference, Need::Gpu, Need::Full], the_larger_model_within_32_mib);
    suite.add(&on_gpu, split_over_two_devices);
    suite.add(&on_gpu, an_embedding_larger_than_a_binding);
    suite.add(&[Need::Reference, Need::Gpu, Need::Full], every_line_on_hardware_kernels);
    suite.add(
        &[Need::Reference, Need::Gpu, Need::Python],
        granite_and_its_experts_in_a_quarter_of_their_size,
    );
}

fn lines() -> Outcome<Vec<Value>> {
    let text = std::fs::read_to_string(reference("conformance/models.jsonl"))?;
    let mut lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    lines.retain(|line| line["tokens"].is_array());
    assert!(!lines.is_empty());
    Ok(lines)
}

fn first_line(model: &str) -> Outcome<Value> {
    Ok(lines()?.into_iter().find(|line| line["model"] == model).ok_or("no line has the model")?)
}

/// Checks a line, and returns the counts before and after its last step but one. On a GPU the last
/// has been run ahead.
fn reproduce(line: &Value, device: &Device) -> Outcome<[Stats; 2]> {
    let text = |key: &str| line[key].as_str().unwrap_or_default();
    let folder = Hub::from_env().open(text("model"))?;
    let tokenizer = Tokenizer::load(&folder).wait()?;
    let prompt = match line["raw"] == true {
        true => tokenizer.encode(text("prompt"))?,
        false => tokenizer.encode_chat(&[Message::user(text("prompt"))])?,
    };
    assert_eq!(json!(prompt), line["prompt_tokens"], "{}", text("model"));
    let model = LanguageModel::load(&folder, device).wait()?;
    assert_eq!(model.warnings(), [""; 0]);
    let steps = steps(&mut greedy(&model), &prompt, 16)?;
    assert_eq!(json!(tokens_of(&steps)), line["tokens"], "{}", text("model"));
    Ok([3, 2].map(|back| steps[steps.len() - back].1))
}

fn every_line(options: DeviceOptions) -> Outcome {
    let device = open(options);
    for line in lines()? {
        let [before, after] = reproduce(&line, &device)?;
        assert!(after.uploaded - before.uploaded < 1024, "weights were uploaded again");
        if line["model"] == SMOLLM2 {
            assert!(after.dispatches - before.dispatches <= 12 * 30);
        }
    }
    Ok(())
}

fn granite_and_its_experts_in_a_quarter_of_their_size() -> Outcome {
    const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
    let mut wanted: Value =
        serde_json::from_slice(&run_python("published_model.py", &[GRANITE.as_ref()])?)?;
    let folder = Hub::from_env().open(GRANITE)?;
    let prompt = Tokenizer::load(&folder)
        .wait()?
        .encode_chat(&serde_json::from_value::<Vec<Message>>(wanted["chat"].take())?)?;
    assert_eq!(json!(prompt), wanted["prompt"]);
    let values: Vec<f64> = serde_json::from_value(wanted["logits"].take())?;
    let logits = Array { shape: vec![1, values.len()], values };
    let bytes = LanguageModel::load(&folder, &Device::cpu())
        .wait()?
        .weights()
        .values()
        .map(|it| it.dtype().bytes(it.numel()))
        .sum::<u64>();
    for device in [open(Setup::Cpu.options()), within(ByteSize(bytes / 4))] {
        let model = LanguageModel::load(&folder, &device).wait()?;
        assert_eq!(model.warnings(), [""; 0]);
        let tokens = Tensor::from_slice(&prompt, (1, prompt.len()), &device)?;
        logits.assert_is(
            &model.forward(&tokens, &mut model.new_cache(1)?).wait()?.select(1, -1)?,
            1e-4,
            &device,
        );
        let steps = steps(&mut greedy(&model), &prompt, 12)?;
        assert_eq!(json!(tokens_of(&steps)), wanted["reply"]);
        let (experts, share) = model.expert_bytes().ok_or("it has no experts")?;
        let uploads: Vec<_> =
            steps[1..].windows(2).map(|it| it[1].1.uploaded - it[0].1.uploaded).collect();
        eprintln!(
            "{device} uploads {uploads:?}, and a token's experts are {} bytes",
            experts as f64 * share
        );
        assert!(uploads.iter().all(|&it| it as f64 <= 1.3 * experts as f64 * share));
    }
    Ok(())
}

fn every_line_on_cpu() -> Outcome {
    every_line(Setup::Cpu.options())
}

fn every_line_on_gpu() -> Outcome {
    every_line(gpu())
}

fn every_line_on_hardware_kernels() -> Outcome {
    every_line(Setup::GpuHardware.options())
}

fn paged(mib: u64) -> Outcome {
    let (budget, device) = (ByteSize::mib(mib), within(ByteSize::mib(mib)));
    let [before, after] = reproduce(&first_line(SMOLLM2)?, &device)?;
    assert_kept_its_budget(&device);
    let weights = Hub::from_env().open(SMOLLM2)?.path().join("model.safetensors").metadata()?.len();
    let moved = after.uploaded - before.uploaded;
    assert!(moved <= weights - budget.0 + ByteSize::mib(24).0, "a step uploads {moved}");
    assert_eq!(after.buffers_created, before.buffers_created);
    assert_eq!(after.pipelines_built, before.pipelines_built);
    Ok(())
}

fn split_over_two_devices() -> Outcome {
    let (line, folder) = (first_line(SMOLLM2)?, Hub::from_env().open(SMOLLM2)?);
    let prompt: Vec<u32> = serde_json::from_value(line["prompt_tokens"].clone())?;
    for second in [within(ByteSize::mib(200)), open(Setup::Cpu.options())] {
        let devices = [within(ByteSize::mib(160)), second];
        let model = LanguageModel::load(&folder, &devices[0]).wait()?.split(&devices, 256)?;
        let steps = steps(&mut greedy(&model), &prompt, 16)?;
        assert_eq!(json!(tokens_of(&steps)), line["tokens"]);
        assert_kept_its_budget(&devices[0]);
        assert!(
            devices.iter().all(|it| model.block_devices().contains(it) && it.stats().paged_in == 0)
        );
    }
    Ok(())
}

fn the_larger_model_within_32_mib() -> Outcome {
    let device = within(ByteSize::mib(32));
    reproduce(&first_line("HuggingFaceTB/SmolLM2-360M-Instruct")?, &device)?;
    assert_kept_its_budget(&device);
    Ok(())
}

fn an_embedding_larger_than_a_binding() -> Outcome {
    reproduce(&first_line(GPT2)?, &open(gpu().webgpu_default_limits(true))).map(drop)
}
