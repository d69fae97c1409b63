//! Attention and rotary embedding against plain loops.

use coracle::{AttentionOptions, DType, Device, Result, Tensor, autograd::grad, eval};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, masks_groups_and_head_sizes);
    suite.add_on(Setup::FUSED, keys_that_are_split_into_parts);
    suite.add_on(Setup::FUSED, long_gradients_match_the_definition);
    suite.add_named("attention::linear_memory::cpu".into(), &[], || {
        memory_is_linear_in_the_length(Setup::Cpu, 1024)
    });
    suite.add_named("attention::linear_memory::gpu".into(), &[Need::Gpu], || {
        memory_is_linear_in_the_length(Setup::GpuHardware, 256)
    });
    suite.add_on(Setup::ALL, rope_turns_pairs);
}

#[derive(Clone, Copy, Debug)]
struct Case {
    batches: usize,
    heads: [usize; 2],
    tokens: usize,
    keys: usize,
    size: usize,
    position: Option<usize>,
    window: Option<usize>,
    scale: f32,
    dtype: DType,
}

const PLAIN: Case = Case {
    batches: 1,
    heads: [6, 2],
    tokens: 5,
    keys: 70,
    size: 8,
    position: None,
    window: None,
    scale: 0.7,
    dtype: DType::F32,
};

fn check(case: Case, device: &Device) -> Outcome {
    let Case { batches, heads: [heads, key_heads], tokens, keys, size, .. } = case;
    let query = Array::random(&[batches, heads, tokens, size], 1);
    let [key, value] = [2, 3].map(|seed| Array::random(&[batches, key_heads, keys, size], seed));
    let mut want = Array { shape: query.shape.clone(), values: Vec::new() };
    for (index, query) in query.values.chunks(size).enumerate() {
        let first = index / tokens / (heads / key_heads) * keys;
        let end = case.position.map_or(keys, |at| keys.min(at + index % tokens + 1));
        let seen = first + end.saturating_sub(case.window.unwrap_or(end))..first + end;
        let score =
            |at: usize| query.iter().zip(&key.values[at * size..]).map(|(a, b)| a * b).sum();
        let weights: Vec<f64> =
            seen.clone().map(score).map(|it: f64| (it * f64::from(case.scale)).exp()).collect();
        want.values.extend((0..size).map(|column| {
            let terms =
                seen.clone().zip(&weights).map(|(at, it)| it * value.values[at * size + column]);
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        }));
    }
    let options =
        case.position.map_or_else(AttentionOptions::default, AttentionOptions::causal_from);
    let got = query.on(device)?.scaled_dot_product_attention(
        &key.tensor(case.dtype, device)?,
        &value.tensor(case.dtype, device)?,
        &options.window(case.window).scale(case.scale),
    )?;
    want.assert_is(&got, 2e-5, case);
    Ok(())
}

fn masks_groups_and_head_sizes(device: &Device) -> Outcome {
    let cases = [
        PLAIN,
        Case { position: Some(0), batches: 2, ..PLAIN },
        Case { position: Some(0), tokens: 9, keys: 3, ..PLAIN },
        Case { position: Some(62), window: Some(4), ..PLAIN },
        Case { position: Some(0), tokens: 150, keys: 150, window: Some(70), ..PLAIN },
        Case { position: Some(69), tokens: 1, heads: [1, 1], ..PLAIN },
        // Scores of several hundred would overflow without the running maximum.
        Case { scale: 64.0, ..PLAIN },
        Case { size: 6, position: Some(3), ..PLAIN },
        Case { size: 64, dtype: DType::BF16, position: Some(40), ..PLAIN },
        Case { size: 80, dtype: DType::F16, ..PLAIN },
        Case { size: 256, scale: 0.1, ..PLAIN },
        Case { position: Some(140), tokens: 1, keys: 150, heads: [14, 2], ..PLAIN },
        Case { position: Some(140), tokens: 2, keys: 150, heads: [19, 1], ..PLAIN },
    ];
    cases.into_iter().try_for_each(|case| check(case, device))
}

fn keys_that_are_split_into_parts(device: &Device) -> Outcome {
    let long = Case { tokens: 1, keys: 2100, heads: [2, 1], ..PLAIN };
    let cases = [
        long,
        Case { position: Some(3), ..long },
        Case { position: Some(1500), tokens: 3, window: Some(600), ..long },
        Case { keys: 70_000, ..long },
    ];
    cases.into_iter().try_for_each(|case| check(case, device))
}

fn gradients(
    lengths: [usize; 2],
    options: &AttentionOptions,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let leaf =
        |heads, length, seed| Array::random(&[1, heads, length, 8], seed).on(device)?.with_grad();
    let [query, key, value] =
        [leaf(2, lengths[0], 1)?, leaf(1, lengths[1], 2)?, leaf(1, lengths[1], 3)?];
    let mixed = query.scaled_dot_product_attention(&key, &value, options)?;
    grad(&mixed.mul(leaf(2, lengths[0], 4)?.detach())?.sum((), false)?, &[&query, &key, &value])
}

fn long_gradients_match_the_definition(device: &Device) -> Outcome {
    for (lengths, options) in [
        ([600, 600], AttentionOptions::causal()),
        ([300, 40], AttentionOptions::default()),
        ([520, 100], AttentionOptions::causal()),
        ([300, 400], AttentionOptions::causal_from(50).window(70)),
    ] {
        let wanted = gradients(lengths, &options, &Setup::CpuUnfused.shared())?;
        for (wanted, got) in wanted.iter().zip(gradients(lengths, &options, device)?) {
            Array::read(wanted)?.assert_is(&got, 2e-5, lengths);
        }
    }
    Ok(())
}

fn memory_is_linear_in_the_length(setup: Setup, length: usize) -> Outcome {
    let peak = |length| -> Outcome<u64> {
        let device = open(setup.options());
        let own_buffers = device.stats().peak;
        let grads = gradients([length; 2], &AttentionOptions::causal(), &device)?;
        eval(&grads.iter().collect::<Vec<_>>()).wait()?;
        Ok(device.stats().peak - own_buffers)
    };
    let [short, long] = [peak(length)?, peak(4 * length)?];
    assert!(long <= 4 * short + short / 4, "{short} and {long}");
    Ok(())
}

fn rope_turns_pairs(device: &Device) -> Outcome {
    let (x, angles) = (Array::random(&[3, 2, 6], 1), Array::random(&[3, 1, 3], 2));
    let want = Array::from_fn(&x.shape, |at| {
        let (sin, cos) = angles.at(&[at[0], 0, at[2] % 3]).sin_cos();
        let partner = x.at(&[at[0], at[1], (at[2] + 3) % 6]);
        x.at(at) * cos + partner * if at[2] < 3 { -sin } else { sin }
    });
    let (cos, sin) = (angles.map(f64::cos).on(device)?, angles.map(f64::sin).on(device)?);
    want.assert_is(&x.on(device)?.rope(&cos, &sin)?, 1e-6, "rope");
    Ok(())
}
