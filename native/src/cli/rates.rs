//! How fast devices work through a model's weights, measured on a sample of them.

use std::time::Instant;

use crate::Wait;
use anyhow::Result;
use coracle::{Device, DeviceKind, Tensor, eval, models::LanguageModel};

/// More than a CPU's caches hold, and a few milliseconds of work.
const SAMPLE_BYTES: u64 = 64 << 20;

pub fn bytes(weight: &Tensor) -> u64 {
    weight.dtype().bytes(weight.numel())
}

/// Matrices of at most so many bytes in all, or else the smallest.
fn sample(model: &LanguageModel, mut room: u64) -> Vec<&Tensor> {
    let matrices = || model.weights().values().rev().filter(|it| it.ndim() == 2);
    let fits = |it: &&Tensor| room.checked_sub(bytes(it)).map(|rest| room = rest).is_some();
    let fitting: Vec<_> = matrices().filter(fits).collect();
    if fitting.is_empty() {
        matrices().min_by_key(|it| bytes(it)).into_iter().collect()
    } else {
        fitting
    }
}

/// The seconds for each byte of weights that a device takes to multiply so many rows, once it has those weights.
pub fn product_time(model: &LanguageModel, rows: usize, device: &Device) -> Result<f64> {
    let budget = device.stats().budget.filter(|_| device.info().kind != DeviceKind::Cpu);
    // Many rows are bound by arithmetic, for which less is enough.
    let room = (SAMPLE_BYTES / rows.div_ceil(32) as u64).min(budget.map_or(u64::MAX, |it| it / 2));
    let weights =
        sample(model, room).into_iter().map(|it| it.to(device)).collect::<Result<Vec<_>, _>>()?;
    let ones = |width: usize| Tensor::from_vec(vec![1f32; rows * width], [rows, width], device);
    let inputs = weights.iter().map(|it| ones(it.size(1)?)).collect::<Result<Vec<_>, _>>()?;
    let mut fastest = f64::INFINITY;
    // The first also compiles the kernels, and reads the file.
    for _ in 0..3 {
        device.hasten().wait();
        let (started, products) =
            (Instant::now(), inputs.iter().zip(&weights).map(|(x, weight)| x.linear(weight, None)));
        eval(&products.collect::<Result<Vec<_>, _>>()?.iter().collect::<Vec<_>>()).wait()?;
        device.synchronize().wait()?;
        fastest = fastest.min(started.elapsed().as_secs_f64());
    }
    device.release_memory(None);
    Ok(fastest / weights.iter().map(bytes).sum::<u64>().max(1) as f64)
}

/// The seconds for each byte that streams to a GPU. The CPU reads its weights in place.
pub fn upload_time(device: &Device) -> Result<f64> {
    Ok(device.measure_upload_rate().wait()?.map_or(0.0, f64::recip))
}
