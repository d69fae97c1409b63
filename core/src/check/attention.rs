//! Checks of attention and its gradient.

use super::case::{Case, Data, Sample, dot, softmax};
use crate::{AttentionOptions, Device, Result, Tensor, autograd::Backward};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("attention, long prompt", |on| attention([130, 135, 8], false, on)),
        Case::new("attention, short prompt", |on| attention([70, 75, 8], false, on))
            .defaults_only(),
        Case::new("attention, one token", |on| attention([1, 1100, 8], false, on)),
        Case::new("attention, wide heads", |on| attention([1, 70, 64], false, on)).defaults_only(),
        Case::new("attention on matrix units", |on| attention([260, 520, 16], false, on))
            .rounded_to_f16(),
        Case::new("attention, backward", |on| attention([35, 45, 8], true, on)).defaults_only(),
        Case::new("attention, backward on matrix units", |on| attention([260, 520, 16], true, on))
            .rounded_to_f16(),
        Case::new("attention to pages", in_pages).defaults_only(),
    ]
}

/// A new key goes into the pool, and two sequences then each see two of its four slots.
fn in_pages(on: &Device) -> Result<Sample> {
    let (query, mut pool) = (Data::random(&[2, 1, 1, 8], 1), Data::random(&[4, 1, 8], 2));
    let list = |values: &[i32]| Tensor::from_slice(values, values.len(), on);
    let stored = pool
        .on(on)?
        .with_rows(&list(&[3])?, &query.on(on)?.select(0, 0)?)?
        .reshape([2, 2, 1, 8])?;
    let (table, options) =
        (list(&[1, 0])?.unsqueeze(1)?, AttentionOptions::default().scale(1.0).soft_cap(2.0));
    let result =
        query.on(on)?.paged_attention(&stored, &stored, &table, &list(&[1, 1])?, &options)?;
    pool.values[24..].copy_from_slice(&query[..8]);
    let mixed = query.rows().zip(pool.chunks(16).rev()).flat_map(|(query, page)| {
        let weights = softmax(
            &page.chunks(8).map(|key| 2.0 * (dot(query, key) / 2.0).tanh()).collect::<Vec<_>>(),
        );
        (0..8).map(move |at| dot(&weights, &[page[at], page[8 + at]]))
    });
    Sample::of(result, mixed)
}

/// One causal head, whose last token sees all keys.
fn attention([tokens, keys, size]: [usize; 3], is_backward: bool, on: &Device) -> Result<Sample> {
    let [query, key, value, grad] = [(tokens, 1), (keys, 2), (keys, 3), (tokens, 4)]
        .map(|(rows, seed)| Data::random(&[1, 1, rows, size], seed));
    let (position, scale) = (keys - tokens, (size as f64).sqrt().recip());

    let [mut mixed, mut by_query, mut by_key, mut by_value] =
        [tokens, tokens, keys, keys].map(|rows| vec![0.0; rows * size]);
    let add = |sums: &mut [f64], row: usize, factor: f64, values: &[f64]| {
        sums[row * size..].iter_mut().zip(values).for_each(|(sum, it)| *sum += factor * it);
    };
    for (token, (query, grad)) in query.rows().zip(grad.rows()).enumerate() {
        let seen = key.rows().take(position + token + 1);
        let weights = softmax(&seen.map(|key| scale * dot(query, key)).collect::<Vec<_>>());
        let pulls: Vec<f64> = value.rows().map(|value| dot(grad, value)).collect();
        let mean_pull = dot(&weights, &pulls);
        for (at, (&weight, (key, value))) in
            weights.iter().zip(key.rows().zip(value.rows())).enumerate()
        {
            let slope = scale * weight * (pulls[at] - mean_pull);
            add(&mut mixed, token, weight, value);
            add(&mut by_query, token, slope, key);
            add(&mut by_key, at, slope, query);
            add(&mut by_value, at, weight, grad);
        }
    }

    let input = |data: &Data| if is_backward { data.on(on)?.with_grad() } else { data.on(on) };
    let (query, key, value) = (input(&query)?, input(&key)?, input(&value)?);
    let options = AttentionOptions::causal_from(position);
    let result = query.scaled_dot_product_attention(&key, &value, &options)?;
    if !is_backward {
        return Sample::of(result, mixed);
    }
    let grads = Backward::weighted(&[(&result, &grad.on(on)?)])?.grad(&[&query, &key, &value])?;
    Ok(Sample(grads, [by_query, by_key, by_value].concat()))
}
