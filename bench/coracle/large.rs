//! coracle's side of `pytorch_large.py`. It prints one JSON object: for each piece of work its seconds, and a figure of its first
//! result by which the script sees that both sides did the same.

use std::{env, path::Path, sync::Arc, time::Instant};

use coracle::{
    AttentionOptions, DType, Device, Tensor, autocast, compile,
    formats::SafeTensors,
    models::{Finetuning, LanguageModel, ResNet},
    nn::{Layer, Module},
    optim::{AdamW, Optimizer, Sgd},
};
use coracle_native::{Folder, MappedFile, Wait, native_options};
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The untimed ones leave the autotuner its time.
const RUNS: [usize; 2] = [20, 10];

fn timed(device: &Device, mut work: impl FnMut() -> coracle::Result<Tensor>) -> Outcome<Value> {
    let first: f32 =
        work()?.detach().to_dtype(DType::F32)?.abs()?.mean((), false)?.item().wait()?;
    for _ in 0..RUNS[0] {
        work()?.detach().flatten(0, -1)?.narrow(0, 0, 1)?.to_bytes().wait()?;
    }
    let started = Instant::now();
    (0..RUNS[1]).try_for_each(|_| work().map(drop))?;
    device.synchronize().wait()?;
    Ok(json!([started.elapsed().as_secs_f64() / RUNS[1] as f64, first]))
}

fn main() -> Outcome<()> {
    let [_, device, folder] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("it takes a device and the script's folder".into());
    };
    let (device, folder) =
        (Device::open(native_options(device.parse()?)).wait()?, Path::new(folder));
    let inputs = SafeTensors::open(Arc::new(MappedFile::open(folder.join("inputs.safetensors"))?))
        .wait()?
        .load_all(&device)
        .wait()?;
    let evaluated = |result: Tensor| result.eval().wait().map(|()| result);
    let product =
        |name: &str| timed(&device, || evaluated(inputs[name].linear(&inputs[name], None)?));
    let (heads, causal) = (&inputs["heads"], AttentionOptions::causal());
    let mut figures = json!({
        "f32 product": product("singles")?,
        "f16 product": product("halves")?,
        "attention": timed(&device, || evaluated(heads.scaled_dot_product_attention(heads, heads, &causal)?))?,
    });

    let tuning = Finetuning::lora(
        &LanguageModel::load(&Folder::new(folder.join("llama")), &device).wait()?,
        8,
    )?;
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-4))?;
    let backward = |it: &[Tensor]| {
        let loss =
            autocast(DType::BF16, || tuning.loss(&it[0], &it[0]))?.div(it[0].numel() as f64)?;
        loss.backward().map(|()| vec![loss])
    };
    let mut train = compile(backward).with_state(&tuning);
    figures["LoRA step"] =
        timed(&device, || Ok(train.step(&mut optimizer, &[&inputs["tokens"]]).wait()?.remove(0)))?;

    let resnet = ResNet::load(&Folder::new(folder.join("resnet")), &device).wait()?;
    resnet.train();
    let mut optimizer = Optimizer::new(resnet.parameters(), Sgd::new(0.01).momentum(0.9))?;
    let backward = |it: &[Tensor]| {
        let loss = autocast(DType::BF16, || resnet.forward(&it[0])?.cross_entropy(&it[1]))?;
        loss.backward().map(|()| vec![loss])
    };
    let (mut train, batch) =
        (compile(backward).with_state(&resnet), [&inputs["images"], &inputs["classes"]]);
    figures["ResNet-18 step"] =
        timed(&device, || Ok(train.step(&mut optimizer, &batch).wait()?.remove(0)))?;
    println!("{figures}");
    Ok(())
}
