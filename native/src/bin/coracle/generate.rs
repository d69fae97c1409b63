//! `coracle generate`

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coracle::models::Generator;
use serde_json::json;

use crate::{
    arguments::Generate,
    devices::Devices,
    output::print_text,
    reply::Reply,
    setup::{self, Loaded},
    text,
};

/// A prefix of this length runs the same kernels as any longer prompt.
const WARM_UP_TOKENS: usize = 256;

pub fn run(arguments: &Generate, devices: &mut Devices<'_>, json: bool) -> Result<()> {
    if let Some(file) = &arguments.prompts {
        return run_batches(arguments, file, devices, json);
    }
    let Loaded { model, tokenizer, sampling, mut conversation } =
        setup::load(&arguments.generation, devices, 1)?;
    let (text, max_tokens) =
        (arguments.prompt.as_deref().unwrap_or_default(), arguments.generation.max_tokens);
    let prompt = conversation.ask(text, &tokenizer, model.context_len(), 0)?;
    if json {
        // The rates leave out loading and compilation, and drivers put off some of both until a
        // kernel first runs.
        let mut rehearsal = Generator::new(model.clone(), sampling.clone());
        let prefix = prompt[..prompt.len().min(WARM_UP_TOKENS)].to_vec();
        Reply::generate(&mut rehearsal, (&tokenizer, devices), prefix, max_tokens.min(2), false)?;
    }
    let mut generator = Generator::new(model, sampling);
    let reply = Reply::generate(&mut generator, (&tokenizer, devices), prompt, max_tokens, !json)?;
    if json {
        devices.print_result(reply.to_json(), reply.uploaded_last_step)?;
    }
    Ok(())
}

fn run_batches(
    arguments: &Generate,
    file: &Path,
    devices: &mut Devices<'_>,
    json: bool,
) -> Result<()> {
    let lines = text::read_lines(file)?;
    ensure!(!lines.is_empty(), "{} has no prompt; put one on each line", file.display());
    let Loaded { model, tokenizer, sampling, conversation } =
        setup::load(&arguments.generation, devices, lines.len().min(arguments.batch_size))?;
    let encode = |line: &text::Line| {
        let prompt = conversation.clone().ask(&line.text, &tokenizer, model.context_len(), 0);
        prompt.with_context(|| line.place(file))
    };
    let prompts = lines.iter().map(encode).collect::<Result<Vec<_>>>()?;

    let (mut results, mut uploaded_last_step) = (Vec::new(), 0);
    for (batch, lines) in
        prompts.chunks(arguments.batch_size).zip(lines.chunks(arguments.batch_size))
    {
        // Each prompt gets the reply that it would get alone.
        let mut generators: Vec<_> =
            batch.iter().map(|_| Generator::new(model.clone(), sampling.clone())).collect();
        let replies = Reply::generate_all(
            &mut generators,
            (&tokenizer, devices),
            batch,
            arguments.generation.max_tokens,
            false,
        )?;
        uploaded_last_step =
            replies.iter().max_by_key(|it| it.steps()).map_or(0, |it| it.uploaded_last_step);
        for (reply, line) in replies.iter().zip(lines) {
            match json {
                true => results.push(reply.to_json()),
                false => print_text(&format!("> {}\n{}\n\n", line.text, reply.text))?,
            }
        }
    }
    if json {
        devices.print_result(json!({ "results": results }), uploaded_last_step)?;
    }
    Ok(())
}
