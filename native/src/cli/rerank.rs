//! `coracle rerank`

use crate::Wait;
use anyhow::Result;
use coracle::{Device, models::CrossEncoder};
use serde_json::json;

use crate::cli::{
    arguments::Rerank,
    input,
    output::{note, note_paging, print_line, print_result},
    setup,
};

pub fn run(arguments: &Rerank, device: &Device, json: bool) -> Result<()> {
    let (texts, before) = (input::texts(&arguments.text, "score")?, device.stats());
    let model = CrossEncoder::load(&setup::hub().open(&arguments.model)?, device).wait()?;
    let pairs: Vec<_> = texts.iter().map(|it| (&arguments.query, it)).collect();
    let scores = model.score(&pairs).wait()?;
    note_paging(&before, &device.stats());
    for (number, _) in (1..).zip(&scores).filter(|(_, it)| it.is_truncated) {
        note(format!(
            "(the pair with text {number} was cut to the model's {} tokens)",
            model.max_tokens()
        ));
    }
    if json {
        let (values, truncated): (Vec<_>, Vec<_>) =
            scores.iter().map(|it| (&it.values, it.is_truncated)).unzip();
        let result = json!({ "labels": model.labels(), "scores": values, "truncated": truncated });
        return print_result(result, device, device.stats().uploaded);
    }
    let mut lines: Vec<_> = scores.iter().map(|it| &it.values).zip(&texts).collect();
    match model.labels() {
        [_] => lines.sort_by(|a, b| b.0[0].total_cmp(&a.0[0])),
        labels => note(format!(
            "the texts keep their order, since the model has several labels: {}",
            labels.join(", ")
        )),
    }
    lines.iter().try_for_each(|(values, text)| {
        let values: Vec<_> = values.iter().map(f32::to_string).collect();
        print_line(format!("{}\t{}", values.join(" "), text.replace(['\n', '\r'], " ")))
    })
}
