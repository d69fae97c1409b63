//! Attention with masks, soft caps, sinks and dropout, forwards and backwards, in every kernel.

use std::num::NonZeroU32;

use coracle::{AttentionOptions, DType, Device, Result, RngState, Tensor, autograd::grad};
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

use crate::{
    candidates,
    matrix_units::{F16, GPU, kernels},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, against_plain_loops);
    suite.add_on(Setup::FUSED, a_row_that_is_all_masked_by_a_huge_number_is_even);
    suite.add_on(Setup::FUSED, dropout_keeps_its_share);
    for &setup in Setup::FUSED {
        let name = |test| format!("attention_extras::{test}::{}", setup.name());
        suite.add_named(name("every_kernel_follows_the_definition"), setup.needs(), move || {
            every_kernel_follows_the_definition(setup)
        });
    }
    suite.add(&[Need::Gpu], in_tiles);
    suite.add(&[Need::Gpu], on_matrix_units);
    suite.add(&[Need::Gpu], gradients_far_beyond_the_range_of_f16);
    suite.add(&[], bad_settings_are_refused);
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Tokens, keys and the size of a head.
    sizes: [usize; 3],
    dtype: DType,
    mask: Option<DType>,
    cap: Option<f32>,
    has_sinks: bool,
    dropout: f64,
    window: Option<usize>,
    /// What the queries, keys, values and the result's gradient are multiplied by, as powers of two.
    powers: [i32; 4],
}

const PLAIN: Case = Case {
    sizes: [37, 70, 8],
    dtype: DType::F32,
    mask: None,
    cap: None,
    has_sinks: false,
    dropout: 0.0,
    window: None,
    powers: [0; 4],
};
const ALL: Case = Case {
    mask: Some(DType::F32),
    cap: Some(0.75),
    has_sinks: true,
    dropout: 0.3,
    window: Some(50),
    ..PLAIN
};
const HEADS: [usize; 2] = [4, 2];

impl Case {
    fn inputs(self) -> [Array; 4] {
        let [tokens, keys, size] = self.sizes;
        [(0, HEADS[0], tokens), (1, HEADS[1], keys), (2, HEADS[1], keys), (3, HEADS[0], tokens)]
            .map(|(at, heads, length)| {
                Array::random(&[2, heads, length, size], at as u64 + 1)
                    .map(|it| it * 2f64.powi(self.powers[at]))
            })
    }

    /// What is added to each score. The first token of the second batch sees nothing.
    fn biases(self) -> Array {
        let plain = Array::random(&[2, 1, self.sizes[0], self.sizes[1]], 5);
        Array::from_fn(&plain.shape, |at| match plain.at(at) {
            value if value < -0.5 || (at[0], at[2]) == (1, 0) => f64::NEG_INFINITY,
            _ if self.mask == Some(DType::Bool) => 0.0,
            value => 2.0 * value,
        })
    }

    fn sinks() -> Array {
        Array { shape: vec![HEADS[0]], values: vec![0.5, 3.0, -200.0, 200.0] }
    }

    /// The result, and then the gradients of the queries, keys, values and sinks.
    fn run(self, on: &Device) -> Result<Vec<Tensor>> {
        let ([query, key, value, pull], [tokens, keys, _]) = (self.inputs(), self.sizes);
        let mut leaves =
            vec![query.on(on)?, key.tensor(self.dtype, on)?, value.tensor(self.dtype, on)?];
        leaves.extend(self.has_sinks.then(|| Self::sinks().on(on)).transpose()?);
        let leaves = leaves.iter().map(Tensor::with_grad).collect::<Result<Vec<_>>>()?;
        let mut options = AttentionOptions::causal_from(keys - tokens)
            .window(self.window)
            .soft_cap(self.cap)
            .dropout(self.dropout);
        if let Some(dtype) = self.mask {
            let biases = self.biases().on(on)?;
            options = options.mask(&if dtype == DType::Bool {
                biases.isfinite()?
            } else {
                biases.to_dtype(dtype)?
            });
        }
        options = leaves[3..].iter().fold(options, AttentionOptions::sinks);
        let attend = || leaves[0].scaled_dot_product_attention(&leaves[1], &leaves[2], &options);
        let mixed = on.with_rng_state(RngState { seed: 7, draws: 0 }, attend)?;
        let grads =
            grad(&mixed.mul(pull.on(on)?)?.sum((), false)?, &leaves.iter().collect::<Vec<_>>())?;
        Ok([vec![mixed.detach()], grads].concat())
    }

    fn end_to_end(self, on: &Device) -> Result<Tensor> {
        let flat = self
            .run(on)?
            .iter()
            .map(|it| it.to_dtype(DType::F32)?.flatten(0, -1))
            .collect::<Result<Vec<_>>>()?;
        Tensor::cat(&flat, 0)
    }
}

fn against_plain_loops(device: &Device) -> Outcome {
    for case in [Case { dropout: 0.0, ..ALL }, Case { mask: Some(DType::Bool), ..PLAIN }] {
        let ([query, key, value, _], [tokens, keys, size], biases) =
            (case.inputs(), case.sizes, case.biases());
        let wanted = Array::from_fn(&query.shape, |at| {
            let (&[batch, head, token, column], end) =
                (at.first_chunk().unwrap(), keys - tokens + at[2] + 1);
            let weight = |seen| {
                let terms = (0..size).map(|it| {
                    query.at(&[batch, head, token, it]) * key.at(&[batch, head / 2, seen, it])
                });
                let score = terms.sum::<f64>() / (size as f64).sqrt();
                let score = case.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                (score + biases.at(&[batch, 0, token, seen])).exp()
            };
            let seen = end.saturating_sub(case.window.unwrap_or(end))..end;
            let sink =
                if case.has_sinks { Case::sinks().values[head].exp() } else { f64::MIN_POSITIVE };
            let total = sink + seen.clone().map(weight).sum::<f64>();
            seen.map(|it| weight(it) * value.at(&[batch, head / 2, it, column])).sum::<f64>()
                / total
        });
        wanted.assert_is(&case.run(device)?[0], 2e-5, case);
    }
    Ok(())
}

fn every_kernel_follows_the_definition(setup: Setup) -> Outcome {
    let device = open(setup.options());
    // The last has its keys in parts.
    for case in [
        ALL,
        Case { mask: Some(DType::Bool), ..PLAIN },
        Case { sizes: [2, 1100, 8], window: None, ..ALL },
    ] {
        candidates::check(&device, case, |on| case.end_to_end(on))?;
    }
    Ok(())
}

fn in_tiles() -> Outcome {
    let device = open(Setup::GpuHardware.options().tiles_of(NonZeroU32::new(1500).unwrap()));
    Array::read(&ALL.end_to_end(&Setup::CpuUnfused.shared())?)?.assert_is(
        &ALL.end_to_end(&device)?,
        2e-5,
        "tiles",
    );
    Ok(())
}

/// Models hide padding by adding the lowest float, beside which the scores vanish.
fn a_row_that_is_all_masked_by_a_huge_number_is_even(device: &Device) -> Outcome {
    const KEYS: usize = 700;
    let (query, value) =
        (Array::random(&[1, 1, 1, 8], 1).on(device)?, Array::random(&[1, 1, KEYS, 8], 2));
    let (leaf, mask) =
        (value.on(device)?.with_grad()?, Tensor::full(1, f32::MIN, DType::F32, device)?);
    let mixed = query.scaled_dot_product_attention(
        &leaf.detach(),
        &leaf,
        &AttentionOptions::default().mask(&mask),
    )?;
    let mean = |at: &[usize]| {
        (0..KEYS).map(|key| value.at(&[0, 0, key, at[3]])).sum::<f64>() / KEYS as f64
    };
    Array::from_fn(&[1, 1, 1, 8], mean).assert_is(&mixed, 1e-6, "result");
    value.map(|_| 1.0).assert_is(
        &grad(&mixed.sum((), false)?, &[&leaf])?[0].mul(KEYS as f64)?,
        1e-5,
        "gradient",
    );
    Ok(())
}

fn dropout_keeps_its_share(device: &Device) -> Outcome {
    // The weights are even, and each value shows one of them.
    let (zeros, values) = (
        Tensor::zeros([4, 512, 64], DType::F32, device)?,
        Array::from_fn(&[64, 64], |at| f64::from(at[0] == at[1])),
    );
    let attend = || {
        zeros.scaled_dot_product_attention(
            &zeros.narrow(1, 0, 64)?,
            &values.on(device)?,
            &AttentionOptions::default().dropout(0.25),
        )
    };
    let weights =
        Array::read(&device.with_rng_state(RngState { seed: 1, draws: 0 }, attend)?.mul(48)?)?
            .values;
    assert!(weights.iter().all(|&it| it == 0.0 || (it - 1.0).abs() < 1e-5));
    // Neither neighbouring keys nor neighbouring queries go together. Each bound is over four standard deviations.
    for (apart, wanted) in [(0, 0.75), (1, 0.5625), (2, 0.5625), (32, 0.5625), (64, 0.5625)] {
        let both: f64 = weights.iter().zip(&weights[apart..]).map(|(a, b)| a * b).sum();
        assert!((both / (weights.len() - apart) as f64 - wanted).abs() < 0.008, "{apart}: {both}");
    }
    Ok(())
}

/// Each result is held to a share of its own largest element. The weights and their gradients are rounded to f16.
#[track_caller]
fn check_matrix_units(case: Case) -> Outcome {
    let listed = kernels(|on| case.end_to_end(on))?;
    assert!(
        listed.contains(&"attention_cooperative")
            && listed.contains(&"attention_backward_cooperative"),
        "{listed:?}"
    );
    assert!(!listed.iter().any(|it| it.starts_with("matmul")), "{listed:?}");
    let exact = Case { dtype: DType::F32, ..case }.run(&Setup::CpuUnfused.shared())?;
    for (number, (wanted, got)) in exact.iter().zip(case.run(&GPU)?).enumerate() {
        let wanted = Array::read(wanted)?;
        let largest = wanted.values.iter().fold(0f64, |most, it| most.max(it.abs()));
        let share = if got.dtype() == DType::BF16 { 1.0 / 256.0 + F16 } else { 2.0 * F16 };
        assert!(largest > 0.0 && largest.is_finite());
        assert_eq!(
            wanted.mismatch(&Array::read(&got)?, share * largest, 0.0),
            None,
            "result {number} of {case:?}"
        );
    }
    Ok(())
}

fn on_matrix_units() -> Outcome {
    let (sizes, dtype) = ([131, 150, 16], DType::BF16);
    check_matrix_units(Case { sizes, dtype, ..ALL })?;
    check_matrix_units(Case {
        sizes: [9, 1300, 32],
        dtype: DType::F16,
        mask: Some(DType::Bool),
        has_sinks: true,
        ..PLAIN
    })?;
    check_matrix_units(Case { sizes: [33, 40, 256], dtype, ..PLAIN })
}

fn gradients_far_beyond_the_range_of_f16() -> Outcome {
    // 2^17 is over 1e5, and 2^-27 is under 1e-8.
    let case = |powers| Case { sizes: [131, 150, 16], dtype: DType::BF16, powers, ..PLAIN };
    [[-17, 17, 17, -27], [17, -17, -30, 17]]
        .into_iter()
        .try_for_each(|powers| check_matrix_units(case(powers)))
}

fn bad_settings_are_refused() -> Outcome {
    let x = Array::random(&[2, 3, 4], 1).on(&Device::cpu())?;
    let attend = |options| x.scaled_dot_product_attention(&x, &x, &options);
    assert_refused(attend(AttentionOptions::default().soft_cap(0.0)), &["soft cap", "positive"]);
    assert_refused(attend(AttentionOptions::default().sinks(&x)), &["sinks", "2 heads"]);
    assert_refused(attend(AttentionOptions::default().dropout(1.5)), &["1.5"]);
    Array::read(&x)?.map(|_| 0.0).assert_is(
        &attend(AttentionOptions::default().dropout(1.0))?,
        0.0,
        "all dropped",
    );
    Ok(())
}
