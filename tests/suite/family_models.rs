//! Each family against random models that transformers, PEFT and llama.cpp's converter make now.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use coracle::{
    ByteSize, DType, Device, DeviceChoice, Tensor,
    formats::{Files, SafeTensors},
    models::{Finetuning, Generator, GgufModel, LanguageModel, Tokenizer},
    nn::Module,
};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, llama_source, run_python},
};

use crate::{
    models::{greedy, steps, tokens_of},
    paging::assert_kept_its_budget,
};

/// Those whose settings a GGUF file can hold.
const CONVERTED: [&str; 17] = [
    "gemma3_usual",
    "gemma4",
    "gemma4_moe",
    "gpt_oss_mxfp4",
    "granite",
    "granite_moe",
    "lfm2",
    "ministral3",
    "mixtral_usual",
    "phi3",
    "phi3_long",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_seeing",
    "qwen3_moe",
    "smollm3",
    "mistral3_seeing",
];
const OTHERS: [&str; 14] = [
    "gemma3",
    "gemma3_seeing",
    "gemma4_seeing",
    "gemma4_unified",
    "gemma4_unified_seeing",
    "gpt_oss",
    "granite_moe_stacked",
    "ministral3_fp8",
    "mistral3_fp8",
    "mixtral",
    "mixtral_stacked",
    "qwen3_5_moe_seeing",
    "qwen3_moe_mixed",
    "smollm3_sliding",
];
const TOLERANCE: f64 = 1e-4;
/// Less than any of the models.
const BUDGET: ByteSize = ByteSize::mib(2);

type Opener = fn() -> Device;
const DEVICES: [(&str, Opener); 5] = [
    ("cpu", || Setup::Cpu.shared()),
    ("gpu_software", || Setup::GpuSoftware.shared()),
    ("gpu_hardware", || Setup::GpuHardware.shared()),
    ("cpu_paged", || open(budgeted(DeviceChoice::Cpu, BUDGET))),
    ("gpu_paged", || open(budgeted(DeviceChoice::Gpu(0), BUDGET))),
];

pub fn register(suite: &mut Suite) {
    for name in CONVERTED.into_iter().chain(OTHERS) {
        for (label, opener) in DEVICES {
            let needs = [Need::Python, Need::Gpu];
            let needs = &needs[..1 + usize::from(label.starts_with("gpu"))];
            suite.add_named(format!("family_models::{name}::{label}"), needs, move || {
                let device = opener();
                Made::named(name)?.check_all(&device)?;
                if label.ends_with("paged") {
                    assert_kept_its_budget(&device);
                }
                Ok(())
            });
        }
    }
    for name in CONVERTED {
        let needs = &[Need::Python, Need::LlamaSource, Need::Gpu];
        suite.add_named(format!("family_models::{name}::gguf"), needs, move || as_gguf(name));
    }
    suite.add(&[Need::LlamaSource], published_vocabularies_give_the_tokens_of_their_models);
}

static MODELS: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("families");

    let _ = std::fs::remove_dir_all(&root);
    run_python("family_models.py", &[&root]).expect("Python runs");
    root
});

/// A model's folder, and what transformers computed.
struct Made {
    files: Folder,
    wanted: SafeTensors,
}

impl Made {
    fn named(name: &str) -> Outcome<Self> {
        let files = Folder::new(MODELS.join(name));
        let file = files.open("wanted.safetensors").wait()?.ok_or("it was not made")?;
        Ok(Self { wanted: SafeTensors::open(file).wait()?, files })
    }

    fn tensor(&self, name: &str) -> coracle::Result<Tensor> {
        self.wanted.load(name, &Device::cpu()).wait()
    }

    fn tokens(&self, kind: &str, at: usize) -> coracle::Result<Vec<u32>> {
        self.tensor(&format!("{kind}.{at}"))?.to_dtype(DType::U32)?.to_vec().wait()
    }

    fn check_all(&self, device: &Device) -> Outcome {
        let model = LanguageModel::load(&self.files, device).wait()?;
        assert_eq!(model.warnings(), [""; 0]);
        self.check_logits(&model, "logits")?;
        self.check_replies(&model)?;
        self.check_logits(
            &model.with_adapter(&Folder::new(self.files.path().join("adapter"))).wait()?,
            "adapted",
        )?;
        self.check_training(&model)
    }

    fn check_logits(&self, model: &LanguageModel, kind: &str) -> Outcome {
        let (prompt, wanted, mut cache) =
            (self.tokens("prompt", 0)?, self.tensor(kind)?, model.new_cache(1)?);
        for part in [0..70, 70..71, 71..81, 81..82, 82..83] {
            let tokens =
                Tensor::from_slice(&prompt[part.clone()], [1, part.len()], model.device())?;
            let wanted = Array::read(&wanted.narrow(1, part.start as isize, part.len())?)?;
            wanted.assert_is(&model.forward(&tokens, &mut cache).wait()?, TOLERANCE, (kind, part));
        }
        Ok(())
    }

    fn check_replies(&self, model: &LanguageModel) -> Outcome {
        let replies = (0..3).map(|at| self.tokens("reply", at)).collect::<Result<Vec<_>, _>>()?;
        let count = replies[0].len();
        assert_eq!(
            tokens_of(&steps(&mut greedy(model), &self.tokens("prompt", 0)?, count)?),
            replies[0]
        );
        let mut batch = [(); 3].map(|()| greedy(model));
        for (at, generator) in batch.iter_mut().enumerate() {
            generator.start(&self.tokens("prompt", at)?, count)?;
        }
        for step in 0..count {
            let wanted: Vec<_> = replies.iter().map(|it| Some(it[step])).collect();
            assert_eq!(
                Generator::next_tokens(&mut batch).wait()?,
                wanted,
                "step {step} of a batch"
            );
        }
        Ok(())
    }

    /// The loss, and the gradient of each weight. MXFP4 is not trained, so there an adapter must have one.
    fn check_training(&self, model: &LanguageModel) -> Outcome {
        let is_packed = model.weights().keys().any(|it| it.ends_with("_blocks"));
        let tuning =
            if is_packed { Finetuning::lora(model, 2)? } else { Finetuning::full(model).wait()? };
        let text = self.tensor("prompt.0")?.to(model.device())?.unsqueeze(0)?;
        let loss = tuning.loss(&text.narrow(1, 0, 82)?, &text.narrow(1, 1, 82)?)?;
        loss.backward()?;
        Array::read(&self.tensor("loss")?)?.assert_is(&loss.div(82)?, TOLERANCE, "loss");
        let mut compared = 0;
        for (name, parameter) in tuning.named_parameters() {
            // That is a buffer in transformers.
            if name.ends_with("layer_scalar") {
                assert!(parameter.grad().is_none());
                continue;
            }
            let got =
                Array::read(&parameter.grad().ok_or(format!("{name} has no gradient"))?.div(82)?)?;
            if is_packed {
                continue;
            }
            let wanted = Array::read(&self.tensor(&format!("grad.{name}"))?)?;
            let largest = wanted.values.iter().fold(1e-3f64, |most, it| most.max(it.abs()));
            assert_eq!(wanted.mismatch(&got, TOLERANCE * largest, 0.0), None, "{name}");
            compared += 1;
        }
        assert!(is_packed || compared > 15, "{compared} gradients");
        Ok(())
    }
}

fn as_gguf(name: &str) -> Outcome {
    static FILES: LazyLock<()> = LazyLock::new(|| {
        let paths: Vec<_> =
            [llama_source()].into_iter().chain(CONVERTED.map(|it| MODELS.join(it))).collect();
        run_python("family_files.py", &paths.iter().map(PathBuf::as_path).collect::<Vec<_>>())
            .expect("Python runs");
    });
    LazyLock::force(&FILES);
    let made = Made::named(name)?;
    let file = GgufModel::open(&made.files, "model.gguf").wait()?;
    for (_, opener) in [DEVICES[0], DEVICES[4]] {
        let model = LanguageModel::load(&file, &opener()).wait()?;
        assert_eq!(model.warnings(), [""; 0]);
        made.check_logits(&model, "logits")?;
        made.check_replies(&model)?;
        made.check_logits(
            &model.with_adapter(&Folder::new(made.files.path().join("adapter"))).wait()?,
            "adapted",
        )?;
    }
    Ok(())
}

/// llama.cpp keeps these files of no weights, with texts and the tokens that transformers makes of them.
fn published_vocabularies_give_the_tokens_of_their_models() -> Outcome {
    let files = Folder::new(llama_source().join("models"));
    for name in ["gemma-4", "phi-3", "qwen35"].map(|it| format!("ggml-vocab-{it}.gguf")) {
        let tokenizer = Tokenizer::load(&GgufModel::open(&files, &name).wait()?).wait()?;
        let read = |ending| std::fs::read_to_string(files.path().join(format!("{name}.{ending}")));
        let (texts, answers, start) = (read("inp")?, read("out")?, tokenizer.encode("")?);
        assert!(answers.lines().count() > 40);
        for (text, answer) in texts.split("\n__ggml_vocab_test__\n").zip(answers.lines()) {
            let wanted =
                answer.split_whitespace().map(str::parse).collect::<Result<Vec<u32>, _>>()?;
            assert_eq!(tokenizer.encode(text)?[start.len()..], wanted, "{text:?} in {name}");
        }
    }
    Ok(())
}
