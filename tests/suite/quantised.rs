//! Tensors in block formats.

use std::{num::NonZeroU32, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use coracle::{
    BlockFormat, ByteSize, DType, Device, DeviceChoice, DeviceOptions, MatmulPrecision, Result,
    Tensor, autograd::grad, formats::SafeTensors,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    blocks::quantised,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, values_are_those_of_the_gguf_package);
    suite.add(&[], blocks_are_those_of_the_gguf_package);
    suite.add(&[], large_blocks_are_close_to_their_values);
    suite.add_on(Setup::FUSED, vectors_by_every_format);
    suite.add_on(Setup::FUSED, products_embeddings_and_gradients);
    suite.add(&[], the_cpu_multiplies_bytes_by_default);
    suite.add_on_both(shards_keep_blocks_whole);
    suite.add_on_both(weights_are_paged_as_they_are_stored);
    suite.add(&[], other_ops_read_f32_or_refuse);
}

/// As `python/blocks.py` wrote them.
fn records() -> impl Iterator<Item = (BlockFormat, impl Fn(&str) -> Option<Vec<u8>>)> {
    include_str!("../python/blocks.jsonl").lines().map(|line| {
        let record: Value = serde_json::from_str(line).unwrap();
        let format = record["format"].as_str().unwrap().parse().unwrap();
        (format, move |key: &str| BASE64_STANDARD.decode(record[key].as_str()?).ok())
    })
}

fn values_are_those_of_the_gguf_package(device: &Device) -> Outcome {
    assert_eq!(records().count(), BlockFormat::ALL.len());
    for (format, field) in records() {
        let tensor = |key, dtype| {
            Tensor::from_source(Arc::new(field(key).unwrap()), 0, [2, 256], dtype, device)
        };
        let got = tensor("blocks", DType::Quantised(format))?.to_dtype(DType::F32)?;
        Array::read(&tensor("values", DType::F32)?)?.assert_is(&got, 0.0, format);
    }
    Ok(())
}

fn blocks_are_those_of_the_gguf_package() -> Outcome {
    let x = Array::named("blocks", &[4, 128]).map(|it| it.powi(3)).on(&Device::cpu())?;
    for (format, field) in records() {
        match field("of_noise") {
            Some(wanted) => {
                assert_eq!(x.quantize(format).wait()?.to_bytes().wait()?, wanted, "{format}")
            }
            None if matches!(format, BlockFormat::Q4K | BlockFormat::Q6K) => {}
            None => assert_refused(x.quantize(format).wait(), &[format.name(), "only be read"]),
        }
    }
    assert_refused(x.narrow(1, 0, 48)?.quantize(BlockFormat::Q8_0).wait(), &["multiple of 32"]);
    for factor in [1e9, f64::NAN] {
        assert_refused(x.mul(factor)?.quantize(BlockFormat::Q4_0).wait(), &["too large"]);
    }
    Ok(())
}

fn large_blocks_are_close_to_their_values() -> Outcome {
    let device = open(Setup::Cpu.options());
    device.manual_seed(1);
    let normal = Tensor::randn([16, 1024], &device)?;
    let size = |x: Tensor| x.square()?.mean((), false)?.sqrt()?.item::<f32>().wait();
    // llama.cpp's blocks of normal numbers have errors of 0.0713 and 0.0177.
    for (format, limit) in [(BlockFormat::Q4K, 0.072), (BlockFormat::Q6K, 0.018)] {
        let cases = [
            normal.clone(),
            normal.mul(0.02)?,
            normal.mul(1e4)?,
            normal.abs()?.add(1)?,
            normal.ones_like().neg()?,
        ];
        for (number, x) in cases.into_iter().enumerate() {
            let error = size(x.quantize(format).wait()?.sub(&x)?)? / size(x)?;
            assert!(error < limit, "{format} {number}: {error}");
        }
        assert_eq!(size(normal.zeros_like().quantize(format).wait()?)?, 0.0);
        assert_refused(normal.narrow(1, 0, 128)?.quantize(format).wait(), &["multiple of 256"]);
        for factor in [1e12, 1e30] {
            assert_refused(normal.mul(factor)?.quantize(format).wait(), &["too large"]);
        }
    }
    Ok(())
}

/// The same work on the blocks, and on their values on the CPU.
fn check(
    weight: &Tensor,
    case: impl std::fmt::Debug,
    work: impl Fn(&Tensor) -> Result<Tensor>,
) -> Outcome {
    let plain = weight.to(&Device::cpu())?.to_dtype(DType::F32)?;
    Array::read(&work(&plain)?)?.assert_is(&work(weight)?, 1e-4, (weight.dtype(), case));
    Ok(())
}

fn project(rows: usize, weight: &Tensor) -> Result<Tensor> {
    Array::random(&[rows, weight.shape()[1]], 1).on(weight.device())?.linear(weight, None)
}

fn embed(weight: &Tensor) -> Result<Tensor> {
    Tensor::from_slice(&[6, 0, 6, 3], 4, weight.device())?.embedding(weight)
}

fn input_gradient(weight: &Tensor) -> Result<Tensor> {
    let x = Array::random(&[5, weight.shape()[1]], 1).on(weight.device())?.with_grad()?;
    Ok(grad(&x.linear(weight, None)?.mul(0.1)?.square()?.sum((), false)?, &[&x])?.remove(0))
}

fn vectors_by_every_format(device: &Device) -> Outcome {
    for &format in BlockFormat::ALL {
        // With an odd number of blocks, every other row starts in the middle of a word.
        check(&quantised(format, &[7, 3 * format.block_len()], 2, device)?, "vector", |it| {
            project(1, it)
        })?;
    }
    Ok(())
}

fn products_embeddings_and_gradients(device: &Device) -> Outcome {
    for format in [BlockFormat::Q5_0, BlockFormat::Q4K] {
        let weight = quantised(format, &[13, 768], 2, device)?;
        check(&weight, "product", |it| project(9, it))?;
        check(&weight, "embedding", embed)?;
        check(&weight, "gradient", input_gradient)?;
        check(&weight, "part", |it| project(1, &it.narrow(0, 1, 9)?.narrow(1, 36, 100)?))?;
    }
    Ok(())
}

fn the_cpu_multiplies_bytes_by_default() -> Outcome {
    let device = open(Setup::Cpu.options());
    // One has more rows than are rounded at a time.
    for (&format, rows) in BlockFormat::ALL
        .iter()
        .zip([1, 2, 3, 4, 9, 1, 300, 1030].into_iter().chain([1, 5].into_iter().cycle()))
    {
        let (weight, x) =
            (quantised(format, &[70, 512], 2, &device)?, Array::random(&[rows, 512], 1));
        // Each run is rounded to steps of 1/127 of its largest.
        let mut rounded = x.clone();
        for run in rounded.values.chunks_mut(32) {
            let inverse = 127.0 / run.iter().fold(0f32, |most, it| most.max(it.abs() as f32));
            run.iter_mut()
                .for_each(|it| *it = f64::from((*it as f32 * inverse).round_ties_even() / inverse));
        }
        let gated = |x: &Array, precision| {
            device.set_matmul_precision(precision);
            let x = x.map(|it| it * 131_072.0).on(&device)?;
            x.linear(&weight.narrow(0, 0, 35)?, None)?
                .sub(x.linear(&weight.narrow(0, 35, 35)?, None)?)?
                .div(131_072)
        };
        let has_bytes = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
        let wanted =
            Array::read(&gated(if has_bytes { &rounded } else { &x }, MatmulPrecision::Highest)?)?;
        wanted.assert_is(&gated(&x, MatmulPrecision::Auto)?, 1e-4, format);
        assert_eq!(device.cache_dtype(weight.dtype()) == DType::BF16, has_bytes);
    }
    Ok(())
}

fn shards_keep_blocks_whole(choice: DeviceChoice) -> Outcome {
    for (format, tile) in [(BlockFormat::Q4_0, 40), (BlockFormat::Q6K, 400)] {
        let device = open(DeviceOptions::new(choice).tiles_of(NonZeroU32::new(tile).unwrap()));
        let weight = || quantised(format, &[7, 5 * format.block_len()], 2, &device);
        check(&weight()?, "vector", |it| project(1, it))?;
        check(&weight()?, "embedding", embed)?;
        check(&weight()?, "gradient", input_gradient)?;
        check(&weight()?, "odd rows", |it| it.reshape([-1, 35])?.transpose(0, 1)?.sum(1, false))?;
    }
    Ok(())
}

fn weights_are_paged_as_they_are_stored(choice: DeviceChoice) -> Outcome {
    let (budget, format) = (ByteSize::mib(4), BlockFormat::Q5K);
    let device = open(budgeted(choice, budget));
    let weight = quantised(format, &[4000, 2048], 2, &device)?;
    let bytes = weight.dtype().bytes(weight.numel());
    assert!(bytes > budget.0);
    check(&weight, "embedding", embed)?;
    assert!(device.stats().uploaded < bytes / 2);
    let before = device.stats().uploaded;
    check(&weight, "vector", |it| project(1, it))?;
    assert!(
        device.stats().peak <= budget.0 && device.stats().uploaded - before <= bytes + (64 << 10)
    );
    Ok(())
}

fn other_ops_read_f32_or_refuse() -> Outcome {
    let device = Setup::Cpu.shared();
    let weight = quantised(BlockFormat::Q4_1, &[4, 64], 2, &device)?;
    let ops: [fn(&Tensor) -> Result<Tensor>; 13] = [
        |it| it.cumsum(1),
        |it| it.mean(0, false),
        |it| it.masked_fill(&it.gt(0)?, 2),
        |it| it.slice_scatter(&it.narrow(0, 0, 1)?, 0, 2),
        |it| it.add(it),
        |it| it.softmax(1),
        |it| it.contiguous(),
        |it| it.transpose(0, 1)?.reshape(-1),
        |it| Tensor::cat(&[it.clone(), it.zeros_like(), it.ones_like()], 0),
        |it| it.amax(0, false),
        |it| it.rms_norm(64, None, 1e-5),
        |it| Ok(it.sort(1, false)?.0),
        |it| it.scaled_dot_product_attention(it, it, &Default::default()),
    ];
    for (number, op) in ops.into_iter().enumerate() {
        assert_eq!(op(&weight)?.dtype(), DType::F32, "{number}");
        check(&weight, number, op)?;
    }
    assert_eq!(
        weight.to_vec::<f32>().wait()?,
        weight.to_dtype(DType::F32)?.to_vec::<f32>().wait()?
    );
    assert_refused(weight.narrow(1, 1, 32)?.to_bytes().wait(), &["whole q4_1 blocks"]);
    assert_refused(weight.neg()?.to_dtype(weight.dtype()), &["quantize"]);
    assert_refused(Tensor::zeros(32, weight.dtype(), &device), &["q4_1"]);
    assert_refused(
        SafeTensors::serialize(&[("w", &weight)], &Default::default()).wait(),
        &["w is q4_1"],
    );
    assert_refused(
        Tensor::from_source(Arc::new(vec![0; 99]), 0, [2, 48], weight.dtype(), &device),
        &["multiple of 32"],
    );
    Ok(())
}
