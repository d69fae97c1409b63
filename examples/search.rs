//! Finds the lines of a file that mean most nearly what a query does, with MiniLM.
//!
//!     cargo run --release --example search -- "how do I stay dry?" --file notes.txt

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coracle::{Device, DeviceChoice, Tensor, models::EmbeddingModel};
use coracle_native::{Hub, Wait, native_options};

const SAMPLE: &str = "A coracle is a small round boat that one person can carry.
Take an umbrella when rain is forecast.
Bread rises because yeast gives off gas.
The train to the coast leaves at noon.
Owls hunt mice at night.
A graphics card runs thousands of threads at once.";

#[derive(Parser)]
struct Arguments {
    /// What to look for
    query: String,
    /// A text with one passage on each line [default: a few sentences]
    #[arg(long)]
    file: Option<PathBuf>,
    /// How many passages to show
    #[arg(long, default_value_t = 3)]
    top: usize,
    /// A hub id or a folder
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

/// [texts, width]. Each row has length 1, so a dot product is a cosine.
fn vectors(model: &EmbeddingModel, texts: &[&str], device: &Device) -> Result<Tensor> {
    let numbers = model.embed(texts).wait()?.into_iter().flat_map(|it| it.vector).collect();
    Ok(Tensor::from_vec(numbers, [texts.len(), model.width()], device)?)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let text = match &arguments.file {
        Some(file) => fs::read_to_string(file).with_context(|| file.display().to_string())?,
        None => SAMPLE.into(),
    };
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
    let passages: Vec<_> = lines.filter(|it| !it.is_empty()).collect();
    ensure!(!passages.is_empty(), "the file has no text");

    let device = Device::open(native_options(arguments.device)).wait()?;
    eprintln!("running on {}", device.info());
    let model = EmbeddingModel::load(&Hub::from_env().open(&arguments.model)?, &device)
        .wait()?
        .normalized();
    let query = vectors(&model, &[&arguments.query], &device)?.squeeze(0)?;
    let scores = vectors(&model, &passages, &device)?.matmul(&query)?;
    let (scores, best) = scores.topk(arguments.top.min(passages.len()), 0, true)?;
    for (score, at) in scores.to_vec::<f32>().wait()?.into_iter().zip(best.to_vec::<i32>().wait()?)
    {
        println!("{score:5.2} {}", passages[at as usize].replace(char::is_control, " "));
    }
    Ok(())
}
