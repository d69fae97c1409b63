//! `coracle embed`

use crate::Wait;
use anyhow::Result;
use coracle::{Device, models::EmbeddingModel};
use serde_json::json;

use crate::cli::{
    arguments::Embed,
    input,
    output::{note, note_paging, print_line, print_result},
    setup,
};

pub fn run(arguments: &Embed, device: &Device, json: bool) -> Result<()> {
    let (texts, before) = (input::texts(&arguments.text, "embed")?, device.stats());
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
