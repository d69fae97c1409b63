//! Whether weights that exceed a GPU's budget are better paged to it, or computed on the CPU.

use std::time::Instant;

use anyhow::Result;
use coracle::{ByteSize, Device, DeviceKind, Tensor, eval, models::LanguageModel};
use coracle_native::Wait;

use crate::output::note;

/// More than a CPU's caches hold, and a few milliseconds of work.
const SAMPLE_BYTES: u64 = 64 << 20;

fn bytes(weight: &Tensor) -> u64 {
    weight.dtype().bytes(weight.numel())
}

pub fn exceeds_budget(model: &LanguageModel) -> bool {
    let (stats, weights) = (model.device().stats(), model.weights().values().map(bytes));
    model.device().info().kind != DeviceKind::Cpu
        && stats.budget.is_some_and(|budget| weights.sum::<u64>() + stats.allocated > budget)
}

/// The bytes of weights a second by which `device` multiplies so many rows. They lie on the CPU, so
/// a GPU has to fetch them each time.
fn rate(weights: &[&Tensor], rows: usize, device: &Device) -> coracle::Result<f64> {
    let product = |weight: &&Tensor| {
        let x =
            Tensor::from_vec(vec![1f32; rows * weight.size(1)?], [rows, weight.size(1)?], device)?;
        x.linear(&weight.to(device)?, None)
    };
    let mut fastest = f64::INFINITY;
    // The first also compiles the kernels, and reads the file.
    for _ in 0..3 {
        device.hasten().wait();
        let (started, products) = (Instant::now(), weights.iter().map(product));
        eval(&products.collect::<Result<Vec<_>, _>>()?.iter().collect::<Vec<_>>()).wait()?;
        device.synchronize().wait()?;
        fastest = fastest.min(started.elapsed().as_secs_f64());
    }
    device.release_memory(None);
    Ok(weights.iter().map(|it| bytes(it)).sum::<u64>() as f64 / fastest)
}

/// Times both on a sample of the weights that would go to the CPU, and says what it found.
pub fn is_faster_on(
    cpu: &Device,
    model: &LanguageModel,
    tokens: usize,
    rows: usize,
) -> Result<bool> {
    let split = model.split(&[model.device().clone(), cpu.clone()], tokens)?;
    let (mut sample, mut total) = (Vec::new(), 0);
    for weight in split.weights().values().rev().filter(|it| it.device() == cpu && it.ndim() == 2) {
        sample.extend((total < SAMPLE_BYTES).then_some(weight));
        total += bytes(weight);
    }
    if sample.is_empty() {
        return Ok(false);
    }
    let (paged, in_place) = (rate(&sample, rows, model.device())?, rate(&sample, rows, cpu)?);
    let choice = if in_place > paged { "computed on the CPU" } else { "paged" };
    note(format!(
        "{} of weights do not fit; paging runs through them at {:.2} GB/s and the CPU at {:.2} GB/s, so they are {choice}",
        ByteSize(total),
        paged / 1e9,
        in_place / 1e9
    ));
    Ok(in_place > paged)
}
