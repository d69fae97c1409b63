//! Whether a token's pass over the weights that exceed a GPU's budget is faster on the CPU than paged.

use anyhow::Result;
use coracle::{ByteSize, Device, DeviceKind, models::LanguageModel};

use crate::cli::{
    output::note,
    rates::{bytes, product_time, upload_time},
};

/// The most tokens in a step that checks guesses.
const WITH_GUESSES: usize = 8;

pub fn exceeds_budget(model: &LanguageModel) -> bool {
    let (stats, weights) = (model.device().stats(), model.weights().values().map(bytes));
    model.device().info().kind != DeviceKind::Cpu
        && stats.budget.is_some_and(|budget| weights.sum::<u64>() + stats.allocated > budget)
}

/// The model with what does not fit on the CPU, and the most tokens in a step for which that is faster, if it is for one.
/// It leaves room for a cache of `tokens`, and says what it found.
pub fn split_if_faster(
    cpu: &Device,
    model: &LanguageModel,
    tokens: usize,
    speculates: bool,
) -> Result<Option<(LanguageModel, usize)>> {
    let gpu = model.device();
    let split = model.split(&[gpu.clone(), cpu.clone()], tokens)?;
    let overflow =
        ByteSize(split.weights().values().filter(|it| it.device() == cpu).map(bytes).sum());
    let upload = upload_time(gpu)?;
    let times = |rows| {
        anyhow::Ok((upload + product_time(model, rows, gpu)?, product_time(model, rows, cpu)?))
    };
    let (paged, in_place) = times(1)?;
    let choice = if in_place < paged {
        "for a single token they are computed on the CPU"
    } else {
        "they are paged"
    };
    note(format!(
        "{overflow} of weights do not fit; paging runs through them at {:.2} GB/s and the CPU at {:.2} GB/s, so {choice}",
        1e-9 / paged,
        1e-9 / in_place
    ));
    if in_place >= paged {
        return Ok(None);
    }
    let takes_guesses =
        speculates && times(WITH_GUESSES).map(|(paged, in_place)| in_place < paged)?;
    Ok(Some((split, if takes_guesses { WITH_GUESSES } else { 1 })))
}

/// The most tokens for which the CPU computes an expert sooner than that is uploaded, if it does for one. It says what it found.
pub fn tokens_for_missed_experts(cpu: &Device, model: &LanguageModel) -> Result<Option<usize>> {
    let (upload, mut most) = (upload_time(model.device())?, None);
    for rows in [1, 4, 16] {
        if product_time(model, rows, cpu)? >= upload + product_time(model, rows, model.device())? {
            break;
        }
        most = Some(rows);
    }
    note(match most {
        Some(rows) => format!("the experts do not all fit; the CPU computes one that is missing, if at most {rows} of a step's tokens take it"),
        None => "the experts do not all fit; one that is missing is uploaded, which is faster than the CPU".into(),
    });
    Ok(most)
}
