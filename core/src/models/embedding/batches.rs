//! Runs texts of any lengths through a model, a batch at a time.

use crate::{
    Device, ErrorKind, Result, Tensor,
    models::{bert::Batch, not_finite},
};

/// Texts run together up to so many tokens, and fewer if the budget is too small for that.
const BATCH_TOKENS: usize = 2048;
/// Texts are padded to a multiple of this, so that few programs serve all lengths.
const LENGTH_STEP: usize = 16;

/// The tokens of a text or a pair.
pub struct Text {
    pub tokens: Vec<u32>,
    /// One for each token, or none if the model is not told.
    pub segments: Vec<u32>,
    pub is_truncated: bool,
}

/// A row of numbers for each text. `run` makes those of some texts, which are padded at their ends.
pub async fn rows(
    texts: &[Text],
    max_tokens: usize,
    device: &Device,
    run: impl Fn(&[&Text], &Batch) -> Result<Tensor>,
) -> Result<Vec<Vec<f32>>> {
    // Texts of like length share a batch, so little of it is padding.
    let mut order: Vec<_> = (0..texts.len()).collect();
    order.sort_by_cached_key(|&it| !(texts[it].tokens.len() as u128));
    let (mut waiting, mut batch_tokens, mut rows) =
        (&order[..], BATCH_TOKENS, vec![Vec::new(); texts.len()]);
    while let Some(longest) = waiting.first().map(|&it| texts[it].tokens.len()) {
        let len = longest.next_multiple_of(LENGTH_STEP).min(max_tokens).max(longest);
        let (places, rest) = waiting.split_at((batch_tokens / len).clamp(1, waiting.len()));
        let own: Vec<_> = places.iter().map(|&it| &texts[it]).collect();
        let results = run(&own, &padded(&own, len, device)?)?;
        match results.to_vec::<f32>().await {
            Err(error) if matches!(error.kind(), ErrorKind::Budget { .. }) && own.len() > 1 => {
                batch_tokens = own.len() * len / 2
            }
            numbers => {
                for (&place, row) in places.iter().zip(numbers?.chunks(results.size(1)?.max(1))) {
                    rows[place] = row.to_vec();
                }
                waiting = rest;
            }
        }
    }
    if rows.iter().flatten().all(|it| it.is_finite()) { Ok(rows) } else { Err(not_finite()) }
}

fn padded(texts: &[&Text], len: usize, device: &Device) -> Result<Batch> {
    let slots = || texts.iter().flat_map(|&text| (0..len).map(move |at| (text, at)));
    let numbers = |list: fn(&Text) -> &[u32]| {
        let all = slots().map(|(text, at)| list(text).get(at).map_or(0, |it| it.cast_signed()));
        Tensor::from_vec(all.collect(), [texts.len(), len], device)
    };
    Ok(Batch {
        tokens: numbers(|it| &it.tokens)?,
        is_real: Tensor::from_vec(
            slots().map(|(text, at)| at < text.tokens.len()).collect(),
            [texts.len(), len],
            device,
        )?,
        segments: (!texts[0].segments.is_empty())
            .then(|| numbers(|it| &it.segments))
            .transpose()?,
    })
}
