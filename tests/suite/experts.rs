//! The gathered product, and experts that are paged by use.

use coracle::{BlockFormat, ByteSize, DType, Device, DeviceChoice, Tensor, models::LanguageModel};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};
use serde_json::json;

use crate::{
    models::{greedy, load, steps, tokens_of},
    paging::{assert_kept_its_budget, within},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, a_gathered_product_and_its_gradients);
    suite.add_on(Setup::FUSED, a_gathered_product_of_blocks);
    suite.add(&[Need::Gpu], a_warm_step_uploads_little_more_than_its_experts);
    suite.add(&[Need::Gpu], a_helper_computes_the_misses);
    suite.add_on_both(paged_experts_pass_on_gradients);
}

/// Some matrices get many rows and the last gets none.
fn choices(rows: usize, count: usize) -> Array {
    Array::from_fn(&[rows, 2], |at| ((at[0] * at[0] + 3 * at[1]) % (count - 1)) as f64)
}

/// The same, with a copy of its matrix for each row.
fn by_copies(x: &Tensor, weights: &Tensor, index: &Tensor) -> coracle::Result<Tensor> {
    let own = weights.index_select(0, &index.flatten(0, 1)?)?.unflatten(0, index.shape())?;
    own.mul(x.unsqueeze(1)?.unsqueeze(1)?)?.sum(-1, false)
}

fn a_gathered_product_and_its_gradients(device: &Device) -> Outcome {
    let cpu = Setup::Cpu.shared();
    for rows in [1, 3, 11, 150] {
        let (x, weights) = (Array::random(&[rows, 40], 1), Array::random(&[5, 24, 40], 2));
        let results =
            |device: &Device, product: fn(&Tensor, &Tensor, &Tensor) -> coracle::Result<Tensor>| {
                let (x, weights) = (x.on(device)?.with_grad()?, weights.on(device)?.with_grad()?);
                let result = product(&x, &weights, &choices(rows, 5).tensor(DType::I32, device)?)?;
                let loss = result
                    .mul(Array::random(result.shape(), 3).on(device)?)?
                    .flatten(0, -1)?
                    .sum(0, false)?;
                Outcome::Ok(
                    [coracle::autograd::grad(&loss, &[&x, &weights])?, vec![result]].concat(),
                )
            };
        for (got, wanted) in
            results(device, Tensor::gathered_linear)?.iter().zip(results(&cpu, by_copies)?)
        {
            Array::read(&wanted)?.assert_is(got, 1e-5, rows);
        }
    }
    let (x, weights) =
        (Array::random(&[1, 8], 1).on(device)?, Array::random(&[2, 4, 8], 2).on(device)?);
    let outside = Tensor::from_slice(&[0, 2], [1, 2], device)?;
    assert_refused(
        x.gathered_linear(&weights, &outside).and_then(|it| it.to_vec::<f32>().wait()),
        &["index"],
    );
    Ok(())
}

fn a_gathered_product_of_blocks(device: &Device) -> Outcome {
    for format in [BlockFormat::Q4_0, BlockFormat::Q6K] {
        let weights = Array::random(&[5, 24, 256], 2).on(device)?.quantize(format).wait()?;
        for rows in [1, 11, 150] {
            let (x, index) = (
                Array::random(&[rows, 256], 1).on(device)?,
                choices(rows, 5).tensor(DType::I32, device)?,
            );
            let wanted = Array::read(&by_copies(&x, &weights.to_dtype(DType::F32)?, &index)?)?;
            wanted.assert_is(&x.gathered_linear(&weights, &index)?, 1e-4, (format, rows));
        }
    }
    Ok(())
}

const COUNT: usize = 32;
const CHOSEN: u64 = 2;

/// Three layers of experts that take 38 MB, and few other weights.
fn mixture() -> Tiny {
    let mut tiny = Tiny::named("granite_moe");
    tiny.config["num_local_experts"] = json!(COUNT);
    tiny.config["num_experts_per_tok"] = json!(CHOSEN);
    tiny.config["intermediate_size"] = json!(1024);
    for (name, shape) in &mut tiny.shapes {
        match name {
            _ if name.contains("input_linear") => *shape = vec![COUNT, 2048, 32],
            _ if name.contains("output_linear") => *shape = vec![COUNT, 32, 1024],
            _ if name.contains("router") => shape[0] = COUNT,
            _ => {}
        }
    }
    tiny
}

/// The reply, and the bytes that each warm step uploaded.
fn traffic(model: &LanguageModel) -> Outcome<(Vec<u32>, Vec<u64>)> {
    let all = steps(&mut greedy(model), &[5, 80, 7, 200, 31, 9], 40)?;
    Ok((
        tokens_of(&all),
        all[4..].windows(2).map(|it| it[1].1.uploaded - it[0].1.uploaded).collect(),
    ))
}

fn a_warm_step_uploads_little_more_than_its_experts() -> Outcome {
    let tiny = mixture();
    let device = within(ByteSize(tiny.weight_bytes() / 4));
    let model = load(&tiny, &device)?;
    let (reply, uploads) = traffic(&model)?;
    assert_eq!(reply, traffic(&load(&tiny, &Setup::Cpu.shared())?)?.0);
    let used = model.expert_bytes().ok_or("it has no experts")?.0 / COUNT as u64 * CHOSEN;
    assert!(uploads.iter().all(|&it| it * 10 <= used * 13), "{uploads:?} for {used}");
    // Some are found in the cache.
    assert!(
        uploads.iter().sum::<u64>() * 10 < used * uploads.len() as u64 * 8,
        "{uploads:?} for {used}"
    );
    assert_kept_its_budget(&device);
    Ok(())
}

fn a_helper_computes_the_misses() -> Outcome {
    let (tiny, helper) = (mixture(), open(Setup::Cpu.options()));
    let paged = || load(&tiny, &within(ByteSize(tiny.weight_bytes() / 8)));
    let (alone, helped) = (traffic(&paged()?)?, traffic(&paged()?.with_expert_helper(&helper, 2))?);
    assert_eq!(alone.0, helped.0);
    assert!(helper.stats().dispatches > 0);
    assert!(2 * helped.1.iter().sum::<u64>() < alone.1.iter().sum(), "{alone:?} {helped:?}");
    Ok(())
}

fn paged_experts_pass_on_gradients(choice: DeviceChoice) -> Outcome {
    let (tiny, device) = (mixture(), open(budgeted(choice, ByteSize::mib(6))));
    let losses = |device| {
        Outcome::Ok(crate::finetuning::train(&load(&tiny, device)?, Some(2), &tiny.tokens)?.1)
    };
    crate::memory::assert_close(&losses(&device)?, &losses(&Setup::Cpu.shared())?);
    assert_kept_its_budget(&device);
    Ok(())
}
