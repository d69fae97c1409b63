//! Adds a family of models that coracle lacks, from outside the crate. `family.rs` is OLMo 2, and this
//! file runs it: paged, quantised, and with an adapter that learns a text by heart.
//!
//!     cargo run --release --example olmo -- "A coracle is" --gpu-memory 512MiB --quantize q8_0 \
//!         --learn "A coracle is a small round boat."

mod family;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coracle::{
    BlockFormat, ByteSize, Device, DeviceChoice, Tensor, compile,
    models::{self, Finetuning, Generator, LanguageModel, Sampling, Tokenizer},
    nn::Module,
    optim::{AdamW, Optimizer},
};
use coracle_native::{CacheFolder, Hub, Wait, native_options};

#[derive(Parser)]
struct Arguments {
    /// The text to continue
    prompt: String,
    /// A hub id, a folder or a GGUF file
    #[arg(long, default_value = "allenai/OLMo-2-0425-1B")]
    model: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 32)]
    max_tokens: usize,
    /// q8_0 or q4_0
    #[arg(long)]
    quantize: Option<BlockFormat>,
    /// A text on which to train a LoRA adapter first
    #[arg(long)]
    learn: Option<String>,
    /// The steps of that training
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// A budget, such as 512MiB
    #[arg(long)]
    gpu_memory: Option<ByteSize>,
}

fn learn(model: &LanguageModel, text: &[u32], steps: usize) -> Result<LanguageModel> {
    ensure!(text.len() > 1, "the text to learn needs two tokens or more");
    let (ids, count): (Vec<_>, _) =
        (text.iter().map(|it| it.cast_signed()).collect(), text.len() - 1);
    let tokens = Tensor::from_slice(&ids[..count], [1, count], model.device())?;
    let targets = Tensor::from_slice(&ids[1..], [1, count], model.device())?;

    let tuning = Finetuning::lora(model, 8)?;
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-3))?;
    let mut train = compile(|inputs| {
        let loss = tuning.loss(&inputs[0], &inputs[1])?.div(count as f64)?;
        loss.backward()?;
        Ok(vec![loss])
    })
    .with_state(&tuning);
    for step in 1..=steps {
        let loss = train.step(&mut optimizer, &[&tokens, &targets]).wait()?.remove(0);
        eprintln!("step {step}: loss {:.3}", loss.item::<f32>().wait()?);
    }
    Ok(tuning.model()?)
}

fn main() -> Result<()> {
    models::register::<family::Olmo2>();

    let arguments = Arguments::parse();
    let options = arguments.gpu_memory.into_iter();
    let options = options.fold(native_options(arguments.device), |it, size| it.gpu_memory(size));
    let device = Device::open(options).wait()?;
    eprintln!("running on {}", device.info());

    let mut files = Hub::from_env().open(&arguments.model)?;
    if let Some(format) = arguments.quantize {
        let announce = |path: &std::path::Path| eprintln!("quantising to {}", path.display());
        files = files.quantize(
            format,
            &CacheFolder::from_env().context("there is no cache folder")?,
            announce,
        )?;
    }
    let tokenizer = Tokenizer::load(&files).wait()?;
    let mut model = LanguageModel::load(&files, &device).wait()?;
    if let Some(text) = &arguments.learn {
        model = learn(&model, &tokenizer.encode(text)?, arguments.steps)?;
    }

    let (mut generator, mut reply) = (Generator::new(model, Sampling::greedy()), Vec::new());
    generator.start(&tokenizer.encode(&arguments.prompt)?, arguments.max_tokens)?;
    while let Some(token) = generator.next_token().wait()? {
        reply.push(token);
    }
    println!("{}{}", arguments.prompt, tokenizer.decode(&reply)?);
    Ok(())
}
