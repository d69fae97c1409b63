//! What a hardware GPU does at the precision `auto`: products, convolutions and attention on matrix units,
//! and products of packed bytes. Each is held to the same work in f32 on the CPU.

use std::sync::{Arc, LazyLock};

use coracle::{
    AttentionOptions, BlockFormat, Chip, ConvOptions, DType, Device, MatmulPrecision, Result,
    ShaderListing, Tensor, autograd::grad,
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    blocks::random_blocks,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite},
};

const CHIP: Chip = Chip { lanes: 32, has_matrix_units: true };
/// Rounding two factors to f16 costs each product at most so much of itself.
pub const F16: f64 = 1.0 / 1024.0;
/// The same, for a result that is then rounded to bf16.
const BF16: f64 = 1.0 / 256.0 + F16;

pub static GPU: LazyLock<Device> = LazyLock::new(|| {
    let device = open(Setup::GpuHardware.options().webgpu_default_limits(false));
    device.set_matmul_precision(MatmulPrecision::Auto);
    device
});

pub fn register(suite: &mut Suite) {
    suite.add(&[], the_dtypes_choose_the_kernels);
    suite.add(&[Need::Gpu], products_in_any_layout);
    suite.add(&[Need::Gpu], products_by_every_format);
    suite.add(&[Need::Gpu], lines_far_beyond_the_range_of_f16);
    suite.add(&[Need::Gpu], what_is_not_finite_stays_in_its_lines);
    suite.add(&[Need::Gpu], tiny_gradients_survive);
    suite.add(&[Need::Gpu], convolutions_and_their_gradients);
    suite.add(&[Need::Gpu], attention);
    suite.add(&[Need::Gpu], attention_far_beyond_the_range_of_f16);
    suite.add(&[Need::Gpu], a_hidden_infinite_key_changes_nothing);
    suite.add(&[Need::Gpu], the_form_for_metal_gives_the_same_bits);
    suite.add(&[Need::Gpu], vectors_by_several_weights_at_once);
}

/// Values with all the bits of an f32.
fn noise(shape: &[usize], seed: u64) -> Array {
    let mut random = Random(seed);
    Array::from_fn(shape, |_| f64::from(random.bits() as i32 as f32) / 2f64.powi(31))
}

fn blocks(format: BlockFormat, shape: [usize; 2], reach: f32, on: &Device) -> Result<Tensor> {
    let bytes = random_blocks(format, shape[0] * shape[1], reach, 2);
    Tensor::from_source(Arc::new(bytes), 0, shape, DType::Quantised(format), on)
}

/// The default kernels of a GPU with matrix units.
pub fn kernels(work: impl Fn(&Device) -> Result<Tensor>) -> Result<Vec<&'static str>> {
    let all = ShaderListing::behind(&work(&ShaderListing::device(CHIP))?, CHIP)?;
    Ok(all.iter().filter(|it| it.is_default).map(|it| it.kernel).collect())
}

/// Each result may be off by `share` of what the same work gives for the magnitudes of the inputs.
#[track_caller]
fn check_linear(
    kernel: &str,
    share: f64,
    inputs: impl Fn(&Device) -> Result<Vec<Tensor>>,
    work: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Outcome {
    assert!(kernels(|on| work(&inputs(on)?))?.contains(&kernel));
    let exact = inputs(&Setup::Cpu.shared())?;
    let exact = exact.iter().map(|it| it.to_dtype(DType::F32)).collect::<Result<Vec<_>>>()?;
    let magnitudes = exact.iter().map(Tensor::abs).collect::<Result<Vec<_>>>()?;
    let [got, wanted, sizes] =
        [inputs(&GPU)?, exact, magnitudes].map(|it| Array::read(&work(&it)?));
    let (got, wanted, sizes) = (got?, wanted?, sizes?);
    assert_eq!(got.shape, wanted.shape);
    for (at, (&got, &wanted)) in got.values.iter().zip(&wanted.values).enumerate() {
        let is_right = match wanted.is_finite() {
            true => (got - wanted).abs() <= share * sizes.values[at],
            false => got == wanted || (got.is_nan() && wanted.is_nan()),
        };
        assert!(is_right, "element {at} is {got:e}, not {wanted:e}");
    }
    Ok(())
}

#[track_caller]
fn check_product(share: f64, inputs: impl Fn(&Device) -> Result<[Tensor; 2]>) -> Outcome {
    let inputs = |on: &Device| inputs(on).map(Vec::from);
    check_linear("matmul_cooperative", share, inputs, |it| it[0].matmul(&it[1].transpose(-2, -1)?))
}

fn the_dtypes_choose_the_kernels() -> Outcome {
    let q4 = DType::Quantised(BlockFormat::Q4_0);
    for (rows, dtypes, precision, wanted) in [
        (256, [DType::F32, DType::F32], "auto", &["matmul_workgroup"][..]),
        (256, [DType::F32, DType::F32], "high", &["narrow", "matmul_cooperative"]),
        (256, [DType::F32, DType::BF16], "auto", &["narrow", "matmul_cooperative"]),
        (256, [DType::F32, q4], "auto", &["narrow", "matmul_cooperative"]),
        (256, [DType::F16, DType::F16], "auto", &["matmul_cooperative"]),
        (256, [DType::F16, DType::F16], "highest", &["matmul_workgroup"]),
        (1, [DType::F32, q4], "auto", &["matvec_bytes"]),
        (1, [DType::F32, q4], "high", &["matvec"]),
        (32, [DType::F32, q4], "auto", &["matvec_bytes"]),
        (32, [DType::F32, DType::BF16], "auto", &["matvec"]),
    ] {
        let got = kernels(|on| {
            on.set_matmul_precision(precision.parse()?);
            let zeros = Arc::new(vec![0; 4 * 256 * 256]);
            let stored =
                |rows, dtype| Tensor::from_source(zeros.clone(), 0, [rows, 256], dtype, on);
            stored(rows, dtypes[0])?.linear(&stored(256, dtypes[1])?, None)
        })?;
        assert_eq!(got, wanted, "{dtypes:?} at {precision}");
    }
    Ok(())
}

fn products_in_any_layout() -> Outcome {
    let turned = |shape: [usize; 2], seed, dtype, on: &Device| {
        noise(&[shape[1], shape[0]], seed).tensor(dtype, on)?.transpose(0, 1)
    };
    // No size is a multiple of anything.
    let odd = |dtype, columns, on: &Device| -> Result<_> {
        Ok([turned([133, 261], 1, dtype, on)?, noise(&[columns, 261], 2).tensor(DType::BF16, on)?])
    };
    check_product(F16, |on| odd(DType::F32, 131, on))?;
    check_product(BF16, |on| odd(DType::BF16, 132, on))?;
    // These results share words across rows. That takes atomics, which a shader for matrix units cannot have.
    let inputs = |on: &Device| odd(DType::BF16, 131, on).map(Vec::from);
    check_linear("matmul_workgroup", BF16, inputs, |it| it[0].linear(&it[1], None))?;
    // The result is in f16, and neither factor needs a copy.
    check_product(F16, |on| {
        Ok([
            noise(&[130, 264], 1).tensor(DType::F16, on)?,
            noise(&[132, 264], 2).tensor(DType::F16, on)?,
        ])
    })?;
    // Batches share the left operand, or have their own.
    for batch in [[1, 3], [2, 1]] {
        check_product(F16, |on| {
            let right = noise(&[2, 3, 100, 96], 2).tensor(DType::BF16, on)?.transpose(2, 3)?;
            Ok([noise(&[batch[0], batch[1], 80, 100], 1).on(on)?, right])
        })?;
    }
    // It is cut along its depth.
    check_product(F16, |on| {
        Ok([noise(&[33, 8192], 1).on(on)?, noise(&[64, 8192], 2).tensor(DType::BF16, on)?])
    })
}

fn products_by_every_format() -> Outcome {
    for &format in BlockFormat::ALL {
        // With an odd number of blocks, every other row starts in the middle of a word.
        let depth = if format.block_len() == 32 { 800 } else { 768 };
        check_product(F16, |on| {
            Ok([noise(&[33, depth], 1).on(on)?, blocks(format, [700, depth], 1.0, on)?])
        })?;
    }
    check_product(F16, |on| {
        let weights = blocks(BlockFormat::Q4K, [700, 768], 1.0, on)?;
        Ok([noise(&[33, 700], 1).on(on)?, weights.transpose(0, 1)?])
    })
}

/// Its lines have these sizes in turn.
fn uneven(shape: [usize; 2], sizes: &[f64], seed: u64) -> Array {
    let plain = noise(&shape, seed);
    Array::from_fn(&shape, |at| plain.at(at) * sizes[at[0] % sizes.len()])
}

fn lines_far_beyond_the_range_of_f16() -> Outcome {
    let left = uneven([33, 800], &[1e5, 1e-8, 1.0, 0.0, 1e15, 1e-15], 1);
    let right = uneven([700, 800], &[1.0, 1e5, 1e-8, 0.0, 1e-18, 1e18, 1e-3], 2);
    check_product(F16, |on| Ok([left.on(on)?, right.tensor(DType::BF16, on)?]))?;
    // The scales are subnormal, or the weights too large for f16.
    for reach in [1e-5, 3e5] {
        check_product(F16, |on| {
            Ok([left.on(on)?, blocks(BlockFormat::Q4_0, [700, 800], reach, on)?])
        })?;
    }
    Ok(())
}

fn what_is_not_finite_stays_in_its_lines() -> Outcome {
    let spoilt = |rows, seed| {
        let plain = noise(&[rows, 800], seed);
        Array::from_fn(&plain.shape, |at| match (at[0], at[1]) {
            (1, 799) => f64::NAN,
            (2, 799) => f64::INFINITY,
            _ => plain.at(at),
        })
    };
    check_product(F16, |on| Ok([spoilt(33, 1).on(on)?, spoilt(700, 2).tensor(DType::BF16, on)?]))
}

/// The gradients of a layer for its first two inputs, end to end. The third is that of its result.
fn gradients(it: &[Tensor], layer: impl Fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let [x, weight] = [it[0].detach().with_grad()?, it[1].detach().with_grad()?];
    let loss = layer(&x, &weight)?.mul(&it[2])?.sum((), false)?;
    let all = grad(&loss, &[&x, &weight])?;
    Tensor::cat(&[all[0].flatten(0, -1)?, all[1].flatten(0, -1)?], 0)
}

fn in_bf16(arrays: &[Array], on: &Device) -> Result<Vec<Tensor>> {
    arrays.iter().map(|it| it.tensor(DType::BF16, on)).collect()
}

fn tiny_gradients_survive() -> Outcome {
    let inputs =
        [uneven([160, 168], &[1e5], 1), noise(&[164, 168], 2), uneven([160, 164], &[1e-8], 3)];
    check_linear(
        "matmul_cooperative",
        BF16,
        |on| in_bf16(&inputs, on),
        |it| gradients(it, |x, weight| x.linear(weight, None)),
    )
}

fn convolutions_and_their_gradients() -> Outcome {
    let layer =
        |x: &Tensor, weight: &Tensor| x.conv2d(weight, None, &ConvOptions::default().padding(1));
    for (side, kernel) in [(26, "matmul_cooperative"), (27, "matmul_workgroup")] {
        let pull = noise(&[2, 24, side, side], 3).map(|it| it * 1e-8);
        let inputs = [noise(&[2, 16, side, side], 1), noise(&[24, 16, 3, 3], 2), pull];
        check_linear(kernel, BF16, |on| in_bf16(&inputs, on), |it| layer(&it[0], &it[1]))?;
        let backward = |it: &[Tensor]| gradients(it, layer);
        check_linear("matmul_cooperative", BF16, |on| in_bf16(&inputs, on), backward)?;
    }
    Ok(())
}

/// The queries are exact in f16, so only the weights of the values are rounded.
#[track_caller]
fn check_attention(heads: [&Array; 3], dtype: DType, options: &AttentionOptions) -> Outcome {
    let work = |on: &Device| {
        let [keys, values] = [heads[1].tensor(dtype, on)?, heads[2].tensor(dtype, on)?];
        heads[0].on(on)?.scaled_dot_product_attention(&keys, &values, options)
    };
    assert!(kernels(work)?.contains(&"attention_cooperative"));
    let largest = heads[2].values.iter().fold(0f64, |most, it| most.max(it.abs()));
    let wanted = Array::read(&work(&Setup::Cpu.shared())?.div(largest)?)?;
    wanted.assert_is(&work(&GPU)?.div(largest)?, F16 / 2.0, (&heads[0].shape, dtype, options));
    Ok(())
}

fn attention() -> Outcome {
    let heads = |tokens, keys| {
        [(6, tokens, 1), (2, keys, 2), (2, keys, 3)]
            .map(|(heads, length, seed)| Array::random(&[2, heads, length, 16], seed))
    };
    let [query, key, value] = heads(101, 130);
    for options in [
        AttentionOptions::default().scale(-0.7),
        AttentionOptions::causal_from(29),
        AttentionOptions::causal_from(20).window(37),
    ] {
        check_attention([&query, &key, &value], DType::BF16, &options)?;
    }
    // Scores rise from key to key, so the sums are rescaled again and again.
    let rising =
        Array::from_fn(&key.shape, |at| if at[3] == 0 { at[2] as f64 } else { key.at(at) });
    check_attention(
        [&query, &rising, &value],
        DType::BF16,
        &AttentionOptions::default().scale(1.0),
    )?;
    // The keys are in parts, of which the last is not seen.
    let [query, key, value] = heads(9, 1300);
    check_attention([&query, &key, &value], DType::F16, &AttentionOptions::causal_from(700))
}

fn attention_far_beyond_the_range_of_f16() -> Outcome {
    let [query, key, value] = [(6, 101, 1), (2, 130, 2), (2, 130, 3)]
        .map(|(heads, length, seed)| Array::random(&[2, heads, length, 16], seed));
    // 2^17 is over 1e5.
    for powers in [[-17, 17, 17], [17, 17, -30], [40, -40, 60]] {
        let [query, key, value] =
            [0, 1, 2].map(|at| [&query, &key, &value][at].map(|it| it * 2f64.powi(powers[at])));
        check_attention([&query, &key, &value], DType::BF16, &AttentionOptions::causal_from(29))?;
    }
    Ok(())
}

fn a_hidden_infinite_key_changes_nothing() -> Outcome {
    let [query, key, value] = [(6, 101, 1), (2, 130, 2), (2, 130, 3)]
        .map(|(heads, length, seed)| Array::random(&[2, heads, length, 16], seed));
    let spoilt =
        Array::from_fn(&key.shape, |at| if at[2] == 129 { f64::INFINITY } else { key.at(at) });
    let [wanted, got] = [&key, &spoilt].map(|key| {
        let [keys, values] = [key.tensor(DType::BF16, &GPU)?, value.tensor(DType::BF16, &GPU)?];
        let options = AttentionOptions::causal_from(29);
        query.on(&GPU)?.scaled_dot_product_attention(&keys, &values, &options)?.narrow(2, 0, 100)
    });
    assert_eq!(Array::read(&got?)?, Array::read(&wanted?)?);
    Ok(())
}

fn the_form_for_metal_gives_the_same_bits() -> Outcome {
    let metal = open(Setup::GpuHardware.options().webgpu_default_limits(false).as_on_metal());
    metal.set_matmul_precision(MatmulPrecision::Auto);
    let work = |on: &Device| -> Outcome<[Array; 3]> {
        let weights = noise(&[700, 800], 2).tensor(DType::BF16, on)?;
        let product = noise(&[33, 800], 1).on(on)?.linear(&weights, None)?;
        // The keys rise, so that the sums pass through memory too.
        let keys = Array::from_fn(&[2, 2, 130, 16], |at| (at[2] * at[3]) as f64)
            .tensor(DType::BF16, on)?;
        let (queries, options) =
            (noise(&[2, 6, 101, 16], 1).on(on)?.with_grad()?, AttentionOptions::default());
        let mixed = queries.scaled_dot_product_attention(&keys, &keys, &options)?;
        let pulled = grad(&mixed.square()?.sum((), false)?, &[&queries])?.remove(0);
        Ok([Array::read(&product)?, Array::read(&mixed)?, Array::read(&pulled)?])
    };
    assert!(work(&metal)? == work(&GPU)?);
    Ok(())
}

fn vectors_by_several_weights_at_once() -> Outcome {
    // Rounding to bytes costs an element half a step of 1/127 of its run's largest, which is
    // twice the mean magnitude.
    const BYTES: f64 = 1.0 / 127.0;
    let products = |it: &[Tensor]| {
        let each = it[1..]
            .iter()
            .map(|weights| it[0].linear(weights, None))
            .collect::<Result<Vec<_>>>()?;
        // With the flips, each product has a buffer of its own, and does not write into the whole.
        Tensor::cat(&each.iter().map(|it| it.flip(1)).collect::<Result<Vec<_>>>()?, 1)
    };
    for formats in BlockFormat::ALL.chunks(3) {
        // That is more than one chunk of activations, and not a whole number of them.
        let inputs = |on: &Device| -> Result<Vec<_>> {
            let weights = formats
                .iter()
                .zip([280, 264, 259])
                .map(|(&it, rows)| blocks(it, [rows, 4352], 1.0, on));
            [uneven([3, 4352], &[1e5, 1e-8, 0.0], 1).on(on)].into_iter().chain(weights).collect()
        };
        check_linear("matvec_bytes", BYTES, inputs, products)?;
        let listed = kernels(|on| products(&inputs(on)?))?;
        assert_eq!(listed.iter().filter(|it| it.starts_with("matvec")).count(), 1);
    }
    let spoilt = Array::from_fn(&[1, 256], |at| if at[1] == 250 { f64::NAN } else { 0.5 });
    let weights = blocks(BlockFormat::Q8_0, [12, 256], 1.0, &GPU)?;
    let results = spoilt.on(&GPU)?.linear(&weights, None)?.to_vec::<f32>().wait()?;
    assert!(results.iter().all(|it| it.is_nan()));
    Ok(())
}
