//! Every candidate of each kernel on the same cases, against the ops' definitions on the CPU.
//!
//! Those in `subgroups` have candidates that use them, and are run at several widths.

use coracle::{
    AttentionOptions, BlockFormat, ConvOptions, DType, Device, MatmulPrecision, Result, Tensor,
    autograd::grad,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    blocks::quantised,
    devices::{Setup, open},
    harness::{Outcome, Suite, name_of},
};

use crate::matmul::{Stored, stored};

pub fn register(suite: &mut Suite) {
    fn add(suite: &mut Suite, test: impl Fn(&Device) -> Outcome + Copy + Send + 'static) {
        for setup in [Setup::GpuSoftware, Setup::GpuHardware] {
            let name = format!("{}::{}", name_of(&test), setup.name());
            let options = setup.options().webgpu_default_limits(false);
            suite.add_named(name, setup.needs(), move || test(&open(options)));
        }
    }
    add(suite, subgroups::products);
    add(suite, subgroups::matrix_vector_products);
    add(suite, subgroups::quantised_matrix_vector_products);
    add(suite, subgroups::rows);
    add(suite, attention);
    add(suite, convolutions);
    add(suite, transposes);
}

/// Returns how many candidates there were.
#[track_caller]
pub fn check(
    device: &Device,
    case: impl std::fmt::Debug,
    compute: impl Fn(&Device) -> Result<Tensor>,
) -> Outcome<usize> {
    let wanted = Array::read(&compute(&Setup::CpuUnfused.shared())?)?;
    let (mut place, mut count) = (0, 1);
    device.use_candidate(0).wait();
    while place < count {
        // A reused buffer would hold the last candidate's results.
        device.release_memory(None);
        wanted.assert_is(&compute(device)?, 2e-5, (&case, "candidate", place));
        place += 1;
        count = count.max(device.use_candidate(place).wait());
    }
    Ok(count)
}

fn random(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Array::random(shape, seed).on(device)
}

mod subgroups {
    use super::*;

    /// The inputs are exact in f16, so every precision must give the same sums.
    pub fn products(device: &Device) -> Outcome {
        for (precision, [m, k, n], ways, dtype) in [
            (MatmulPrecision::Highest, [67, 40, 132], [Stored::Rows, Stored::Rows], DType::F32),
            (MatmulPrecision::High, [130, 35, 9], [Stored::Columns, Stored::Scattered], DType::F32),
            (MatmulPrecision::Medium, [35, 72, 70], [Stored::Rows, Stored::Columns], DType::BF16),
        ] {
            device.set_matmul_precision(precision);
            let count = check(device, (precision, m, k, n), |on| {
                let a = stored(&Array::random(&[m, k], 1), ways[0], DType::F32, on)?;
                let b = stored(&Array::random(&[k, n], 2), ways[1], dtype, on)?;
                a.expand([2, m, k])?.matmul(&b.expand([2, k, n])?)?.add(random(&[2, 1, n], 3, on)?)
            })?;
            assert!(count >= 2);
        }
        Ok(())
    }

    pub fn matrix_vector_products(device: &Device) -> Outcome {
        for (shape @ [m, k, n], way) in [
            ([1, 1032, 10], Stored::Columns),
            ([3, 37, 72], Stored::Rows),
            ([19, 72, 70], Stored::Columns),
        ] {
            check(device, shape, |on| {
                let weight = |seed| stored(&Array::random(&[k, n], seed), way, DType::F16, on);
                let x = random(&[m, k], 1, on)?;
                let once = x.matmul(&weight(2)?)?;
                if m == 1 { once.sub(x.matmul(&weight(3)?)?) } else { Ok(once) }
            })?;
        }
        Ok(())
    }

    /// Each run of the vector is exact in signed bytes.
    pub fn quantised_matrix_vector_products(device: &Device) -> Outcome {
        device.set_matmul_precision(MatmulPrecision::Medium);
        let bytes = Array::random(&[19, 768], 1);
        let x = Array::from_fn(&bytes.shape, |at| match at[1] % 32 {
            5 => 127.0 / 512.0,
            _ => bytes.at(at).max(-0.99).mul_add(128.0, 0.0).round() / 512.0,
        });
        for (format, rows) in
            [(BlockFormat::Q8_0, 2), (BlockFormat::Q6K, 2), (BlockFormat::Q4_0, 19)]
        {
            check(device, format, |on| {
                x.on(on)?.narrow(0, 0, rows)?.linear(&quantised(format, &[7, 768], 2, on)?, None)
            })?;
        }
        Ok(())
    }

    pub fn rows(device: &Device) -> Outcome {
        let plain = Array::random(&[5, 600], 1);
        let odd = Array::from_fn(&plain.shape, |at| match (at[0], at[1]) {
            (1, 333) => f64::NAN,
            (2, 1..) | (3, _) => f64::NEG_INFINITY,
            (4, 77) => f64::INFINITY,
            _ => 30.0 * plain.at(at),
        });
        check(device, "sum", |on| plain.on(on)?.sum(1, false))?;
        check(device, "columns", |on| plain.on(on)?.reshape([300, 10])?.sum(0, false))?;
        check(device, "amax", |on| odd.on(on)?.amax(1, false))?;
        check(device, "amin", |on| {
            plain.map(|it| it * 128.0).tensor(DType::I32, on)?.amin(1, false)
        })?;
        check(device, "layer norm", |on| {
            plain.on(on)?.layer_norm(600, Some(&random(&[600], 2, on)?), None, 1e-5)
        })?;
        check(device, "gradients of norms", |on| {
            let x = plain.on(on)?.with_grad()?;
            let all = x
                .layer_norm(600, None, None, 1e-5)?
                .add(x.rms_norm(600, None, 1e-5)?)?
                .add(x.softmax(1)?.mul(100)?)?;
            Ok(grad(&all.mul(random(&[5, 600], 2, on)?)?.sum((), false)?, &[&x])?.remove(0))
        })?;
        check(device, "lone row", |on| random(&[1, 300], 1, on)?.rms_norm(300, None, 1e-5))?;
        check(device, "softmax", |on| odd.on(on)?.softmax(1)?.mul(100))?;
        check(device, "masked", |on| Tensor::full([2, 40], f32::MIN, DType::F32, on)?.softmax(1))
            .map(drop)
    }
}

fn attention(device: &Device) -> Outcome {
    check(device, "gradients", |on| {
        let leaf = |heads, length, seed| random(&[2, heads, length, 40], seed, on)?.with_grad();
        let [query, key, value] = [leaf(4, 35, 1)?, leaf(2, 45, 2)?, leaf(2, 45, 3)?];
        let options = AttentionOptions::causal_from(7).window(20);
        let loss =
            query.scaled_dot_product_attention(&key, &value, &options)?.square()?.sum((), false)?;
        Tensor::cat(
            &grad(&loss, &[&query, &key, &value])?
                .iter()
                .map(|it| it.flatten(1, 2))
                .collect::<Result<Vec<_>>>()?,
            1,
        )
    })?;
    for ([tokens, keys, size], options) in [
        ([37, 70, 8], AttentionOptions::default()),
        ([70, 75, 8], AttentionOptions::causal_from(5).window(40)),
        ([5, 1100, 40], AttentionOptions::causal_from(600)),
        ([12, 33, 128], AttentionOptions::causal()),
    ] {
        check(device, [tokens, keys, size], |on| {
            let [key, value] = [2, 3].map(|seed| random(&[2, 1, keys, size], seed, on));
            random(&[2, 3, tokens, size], 1, on)?
                .scaled_dot_product_attention(&key?, &value?, &options)
        })?;
    }
    Ok(())
}

/// With both gradients, which are the transposed convolution and the one that sums positions.
fn convolutions(device: &Device) -> Outcome {
    for (filters, options) in [
        ([4, 1, 3, 3], ConvOptions::default().padding(1).groups(4)),
        ([6, 4, 2, 3], ConvOptions::default().stride([2, 1]).dilation([1, 2]).padding([0, 2])),
    ] {
        check(device, filters, |on| {
            let [x, w] =
                [random(&[2, 4, 9, 7], 1, on)?.with_grad()?, random(&filters, 2, on)?.with_grad()?];
            let y = x.conv2d(&w, None, &options)?;
            let mut all = grad(&y.mul(random(y.shape(), 3, on)?)?.sum((), false)?, &[&x, &w])?;
            all.push(y.detach());
            Tensor::cat(&all.iter().map(|it| it.flatten(0, -1)).collect::<Result<Vec<_>>>()?, 0)
        })?;
    }
    Ok(())
}

fn transposes(device: &Device) -> Outcome {
    for (order, dtype) in
        [([0, 2, 1], DType::F32), ([2, 0, 1], DType::BF16), ([2, 1, 0], DType::F16)]
    {
        check(device, order, |on| {
            let turned = Array::random(&[3, 45, 70], 1).tensor(dtype, on)?.permute(order)?;
            turned.add(Array::random(turned.shape(), 2).tensor(dtype, on)?)
        })?;
    }
    Ok(())
}
