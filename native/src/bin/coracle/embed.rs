//! `coracle embed`

use anyhow::{Result, ensure};
use coracle::{Device, models::EmbeddingModel};
use coracle_native::Wait;
use serde_json::json;

use crate::{
    arguments::Embed,
    input::{self, DASH},
    output::{note, note_paging, print_line, print_result},
    setup, text,
};

/// A blank line counts too, so that each line has its vector in the same place.
fn texts(arguments: &Embed) -> Result<Vec<String>> {
    let mut given = arguments.text.clone();
    if given.is_empty() {
        input::require_piped("--text")?;
        given.push(DASH.into());
    }
    let dashes = given.iter().filter(|&it| it == DASH).count();
    input::account_for(dashes, "to embed its lines too, add --text -")?;
    if let Some(at) = given.iter().position(|it| it == DASH) {
        let piped = text::read(DASH.as_ref())?;
        ensure!(!piped.is_empty(), "standard input has no text");
        given.splice(at..=at, piped.lines().map(Into::into));
    }
    Ok(given)
}

pub fn run(arguments: &Embed, device: &Device, json: bool) -> Result<()> {
    let (texts, before) = (texts(arguments)?, device.stats());
    let mut model = EmbeddingModel::load(&setup::hub().open(&arguments.model)?, device).wait()?;
    if let Some(name) = &arguments.prompt_name {
        model = model.with_prompt(name)?;
    }
    if arguments.normalize {
        model = model.normalized();
    }
    let embeddings = model.embed(&texts).wait()?;
    note_paging(&before, &device.stats());
    for (number, _) in (1..).zip(&embeddings).filter(|(_, it)| it.is_truncated) {
        note(format!("(text {number} was cut to the model's {} tokens)", model.max_tokens()));
    }
    if json {
        let (vectors, truncated): (Vec<_>, Vec<_>) =
            embeddings.iter().map(|it| (&it.vector, it.is_truncated)).unzip();
        let result = json!({ "embeddings": vectors, "truncated": truncated });
        return print_result(result, device, device.stats().uploaded);
    }
    embeddings.iter().try_for_each(|embedding| {
        print_line(embedding.vector.iter().map(f32::to_string).collect::<Vec<_>>().join(" "))
    })
}
