//! Ops whose definition has an intermediate that is far larger than their result: their values
//! against that definition, and the memory that they take.

use coracle::{
    AttentionOptions, ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    autograd::{Backward, grad},
    eval,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, distances_have_the_gradients_of_their_definition);
    suite.add_on(Setup::BOTH, broadcast_products_have_the_gradients_of_expanded_ones);
    suite.add_on(Setup::BOTH, attention_in_blocks_is_its_definition);
    suite.add(&[], dropout_in_blocks_is_the_same_backwards);
    suite.add_on_both(backward_passes_are_lean);
    suite.add_on_both(attention_is_lean);
    suite.add(&[], an_intermediate_may_pass_2_to_the_31);
    suite.add(&[Need::Gpu, Need::Full], also_on_a_gpu_under_a_budget);
}

fn leaf(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Array::random(shape, seed).on(device)?.with_grad()
}

/// Compares two ways to a result, and their gradients.
#[track_caller]
fn assert_alike(results: [Tensor; 2], inputs: &[&Tensor], case: impl std::fmt::Debug) -> Outcome {
    let weights = Array::random(results[0].shape(), 9).on(results[0].device())?;
    let [got, wanted] = results.map(|it| {
        let gradients = Backward::weighted(&[(&it, &weights)])?.retain_graph().grad(inputs)?;
        Result::<_>::Ok([vec![it], gradients].concat())
    });
    for (at, (got, wanted)) in got?.iter().zip(wanted?).enumerate() {
        Array::read(&wanted)?.assert_is(got, 1e-4, (&case, at));
    }
    Ok(())
}

fn distances_have_the_gradients_of_their_definition(device: &Device) -> Outcome {
    let (a, b) = (leaf(&[2, 1, 4, 5], 1, device)?, leaf(&[3, 6, 5], 2, device)?);
    for p in [1.0, 2.0, 3.5] {
        for (a, b) in [(&a, &b), (&b, &a), (&a, &a)] {
            let plain = a.unsqueeze(-2)?.sub(b.unsqueeze(-3)?)?.vector_norm(p, -1, false)?;
            assert_alike([a.cdist(b, p)?, plain], &[a, b], p)?;
        }
    }
    Ok(())
}

fn broadcast_products_have_the_gradients_of_expanded_ones(device: &Device) -> Outcome {
    for (left, right) in [
        (&[3, 2, 1, 9][..], &[1, 2, 9, 8][..]),
        (&[9, 8], &[2, 3, 8, 1]),
        (&[3, 1, 9, 8], &[1, 4, 8, 2]),
        (&[4, 7, 2], &[1, 2, 3]),
    ] {
        let (a, b) = (leaf(left, 1, device)?, leaf(right, 2, device)?);
        let plain = || a.unsqueeze(-1)?.mul(b.unsqueeze(-3)?)?.sum(-2, false);
        assert_alike([a.matmul(&b)?, plain()?], &[&a, &b], left)?;
        assert_alike(
            [Tensor::einsum("...ik,...kj->...ij", &[&a, &b])?, plain()?],
            &[&a, &b],
            left,
        )?;
    }
    Ok(())
}

fn attention_in_blocks_is_its_definition(device: &Device) -> Outcome {
    const TOKENS: usize = 300;
    let query = leaf(&[2, 4, TOKENS, 6], 1, device)?;
    let (key, value) = (leaf(&[2, 2, TOKENS, 6], 2, device)?, leaf(&[2, 2, TOKENS, 3], 3, device)?);
    let is_past = Tensor::ones([TOKENS; 2], DType::Bool, device)?.tril(0)?;
    for shape in [&[4, TOKENS, TOKENS][..], &[2, 1, 1, TOKENS]] {
        let bias = leaf(shape, 4, device)?;
        let [keys, values] = [&key, &value].map(|it| it.repeat_interleave(2, 1));
        let scores = query.matmul(&keys?.transpose(2, 3)?)?.mul(0.5)?.add(&bias)?;
        let plain = is_past.where_cond(scores, f32::NEG_INFINITY)?.softmax(-1)?.matmul(&values?)?;
        let options = AttentionOptions::causal().scale(0.5).mask(&bias);
        let got = query.scaled_dot_product_attention(&key, &value, &options)?;
        assert_alike([got, plain], &[&query, &key, &value, &bias], shape)?;
    }
    Ok(())
}

/// The result is linear in the values, so it is their product with their gradient.
fn dropout_in_blocks_is_the_same_backwards() -> Outcome {
    let device = Device::cpu();
    let [query, key, value] = [1, 2, 3].map(|seed| leaf(&[1, 2, 600, 4], seed, &device));
    let (value, options) = (value?, AttentionOptions::default().dropout(0.5));
    let total = query?.scaled_dot_product_attention(&key?, &value, &options)?.sum((), false)?;
    let again = grad(&total, &[&value])?[0].mul(&value)?.sum((), false)?;
    Array::read(&total)?.assert_is(&again, 1e-4, "dropout");
    Ok(())
}

/// `forbidden` is the size of the intermediate, which the peak must stay far below.
#[track_caller]
fn assert_lean(
    choice: DeviceChoice,
    shapes: &[&[usize]],
    forbidden: ByteSize,
    compute: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let inputs = shapes.iter().map(|it| leaf(it, 1, &device)).collect::<Result<Vec<_>>>()?;
    inputs[0].sum((), false)?.item::<f32>().wait()?;
    let before = device.stats().peak;
    let total = compute(&inputs)?.square()?.sum((), false)?;
    let gradients = grad(&total, &inputs.iter().collect::<Vec<_>>())?;
    eval(&gradients.iter().collect::<Vec<_>>()).wait()?;
    let taken = ByteSize(device.stats().peak - before);
    assert!(taken.0 < forbidden.0 / 2, "{shapes:?} take {taken}");
    Ok(())
}

fn backward_passes_are_lean(choice: DeviceChoice) -> Outcome {
    let forbidden = ByteSize::mib(64);
    for p in [1.0, 2.0, 3.0, f64::INFINITY] {
        assert_lean(choice, &[&[4, 128, 128], &[256, 128]], forbidden, |it| {
            it[0].cdist(&it[1], p)
        })?;
    }
    let (batch, shared): (&[_], &[_]) = (&[64, 4, 1, 256], &[1, 4, 256, 256]);
    assert_lean(choice, &[batch, shared], forbidden, |it| it[0].matmul(&it[1]))?;
    assert_lean(choice, &[&[256, 256], &[256, 256, 1]], forbidden, |it| it[0].matmul(&it[1]))?;
    assert_lean(choice, &[batch, shared], forbidden, |it| {
        Tensor::einsum("bhij,bhjk->bhik", &[&it[0], &it[1]])
    })?;
    // From left to right, its first product would be [4096, 4096].
    assert_lean(choice, &[&[4096, 4], &[4096, 4], &[4096, 2]], forbidden, |it| {
        Tensor::einsum("ik,jk,jl->il", &[&it[0], &it[1], &it[2]])
    })
}

fn attention_is_lean(choice: DeviceChoice) -> Outcome {
    let (heads, scores) = (&[1, 2, 4096, 2][..], ByteSize::mib(128));
    let attend =
        |it: &[Tensor], options| it[0].scaled_dot_product_attention(&it[1], &it[2], &options);
    assert_lean(choice, &[heads; 3], scores, |it| attend(it, AttentionOptions::causal()))?;
    assert_lean(choice, &[heads, heads, heads, &[4096]], scores, |it| {
        attend(it, AttentionOptions::default().mask(&it[3]).dropout(0.1))
    })
}

/// The differences have 2^31 + 2^16 elements, and a handle to them is held.
fn check_many_differences(device: &Device) -> Outcome {
    let (rows, columns) =
        (Tensor::arange((1 << 15) + 1, device)?, Tensor::arange(1 << 16, device)?);
    let differences = columns.sub(rows.unsqueeze(1)?)?;
    let wanted: Vec<i32> = (0..=1 << 15).map(|row| 65_535 - row).collect();
    assert_eq!(differences.amax(1, false)?.to_vec::<i32>().wait()?, wanted);
    assert_refused(differences.eval().wait(), &["2147483647 elements"]);
    let repeated = Tensor::from_slice(&[1u8, 2], [2, 1], device)?.expand([2, (1 << 30) + 1])?;
    assert_eq!(repeated.amax(1, false)?.to_vec::<u8>().wait()?, [1, 2]);
    let points = |count| Tensor::arange(count, device)?.to_dtype(DType::F32)?.unsqueeze(1);
    // It is lazy, so this only shows that the shapes are taken.
    assert_eq!(points(50_000)?.cdist(&points(50_001)?, 2.0)?.amin(1, false)?.shape(), [50_000]);
    assert!(device.stats().peak < ByteSize::mib(64).0);
    Ok(())
}

fn an_intermediate_may_pass_2_to_the_31() -> Outcome {
    // The peak of `Device::cpu()` is that of all tests together.
    check_many_differences(&open(DeviceOptions::new(DeviceChoice::Cpu)))
}

fn also_on_a_gpu_under_a_budget() -> Outcome {
    check_many_differences(&open(budgeted(DeviceChoice::Gpu(0), ByteSize::mib(60))))
}
