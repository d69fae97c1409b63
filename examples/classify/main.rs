//! Says what a JPEG or PNG shows, with a ResNet from timm.
//!
//!     cargo run --release --example classify -- photo.jpg

mod photo;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coracle::{ByteSize, Device, DeviceChoice, autograd::no_grad, models::ResNet, nn::Layer};
use coracle_native::{Hub, Wait, native_options};

/// timm's files lack the names of ImageNet's classes, and this model's config has them.
const NAMED_CLASSES: &str = "microsoft/resnet-50";

#[derive(Parser)]
struct Arguments {
    /// A JPEG or PNG file
    image: PathBuf,
    /// A hub id or a folder
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A file with the name of one class on each line [default: ImageNet's]
    #[arg(long)]
    labels: Option<PathBuf>,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most GPU memory to use
    #[arg(long)]
    gpu_memory: Option<ByteSize>,
}

fn class_names(file: Option<&Path>, hub: &Hub) -> Result<Vec<String>> {
    if let Some(file) = file {
        let text = fs::read_to_string(file).with_context(|| file.display().to_string())?;
        return Ok(text
            .trim_start_matches('\u{feff}')
            .trim_end()
            .lines()
            .map(Into::into)
            .collect());
    }
    let config = fs::read(hub.files(NAMED_CLASSES, &["config.json"])?.path().join("config.json"))?;
    let config: serde_json::Value = serde_json::from_slice(&config)?;
    Ok((0..)
        .map_while(|it: u32| config["id2label"][it.to_string()].as_str().map(Into::into))
        .collect())
}

fn main() -> Result<()> {
    let (arguments, hub) = (Arguments::parse(), Hub::from_env());
    let options = native_options(arguments.device);
    let device = Device::open(
        arguments.gpu_memory.into_iter().fold(options, |it, size| it.gpu_memory(size)),
    )
    .wait()?;
    eprintln!("running on {}", device.info());
    let image = photo::open(&arguments.image, &device)
        .with_context(|| arguments.image.display().to_string())?;

    let files = hub.files(&arguments.model, &["config.json", "model.safetensors"])?;
    let (model, names) =
        (ResNet::load(&files, &device).wait()?, class_names(arguments.labels.as_deref(), &hub)?);
    let pixels =
        model.normalize(&photo::middle(&image, model.crop_share(), model.image_size())?)?;
    let chances = no_grad(|| model.forward(&pixels))?.softmax(-1)?;
    ensure!(
        names.len() == chances.numel(),
        "the model has {} classes; name them with --labels",
        chances.numel()
    );
    let (chances, classes) = chances.topk(names.len().min(5), -1, true)?;
    for (chance, class) in
        chances.to_vec::<f32>().wait()?.into_iter().zip(classes.to_vec::<i32>().wait()?)
    {
        println!(
            "{:5.1}% {}",
            100.0 * chance,
            names[class as usize].replace(char::is_control, " ")
        );
    }
    Ok(())
}
