//! `coracle generate`

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::cli::{
    arguments::Generate,
    devices::Devices,
    input::{self, DASH},
    output::{note, print_text},
    reply::Writer,
    setup::{self, Loaded},
    text,
};

pub fn run(arguments: &Generate, devices: &mut Devices<'_>, json: bool) -> Result<()> {
    let system_is_piped = usize::from(arguments.generation.system.as_deref() == Some(DASH));
    if let Some(file) = &arguments.prompts {
        let uses = system_is_piped + usize::from(input::is_named_by(file));
        input::account_for(uses, "to take the prompts from it, pass --prompts -")?;
        return run_batches(arguments, file, devices, json);
    }
    let mut parts = arguments.prompt.clone();
    if parts.is_empty() {
        input::require_piped("--prompt")?;
        parts.push(DASH.into());
    }
    let uses = system_is_piped + parts.iter().filter(|&it| it == DASH).count();
    input::account_for(uses, "to put it after the prompt, add --prompt -")?;
    let text = parts.iter().map(|it| input::text_of(it)).collect::<Result<Vec<_>>>()?.join("\n\n");

    let Loaded { model, tokenizer, sampling, mut conversation, aids } =
        setup::load(&arguments.generation, devices, 1)?;
    let mut writer = Writer::new(&arguments.generation.decoding, (&model, &tokenizer), devices)?;
    let prompt = conversation.ask(&text, &tokenizer, model.context_len(), 0)?;
    if json {
        // The rates leave out loading and compilation, and drivers put off some of both until a
        // kernel first runs. One chunk runs the same kernels as any longer prompt.
        let mut rehearsal = aids.generator(&model, sampling.clone())?;
        let prefix = prompt[..prompt.len().min(model.prompt_chunk_len())].to_vec();
        let limit = writer.max_tokens;
        writer.max_tokens = Some(limit.unwrap_or(2).min(2));
        writer.write(&mut rehearsal, prefix, false)?;
        writer.max_tokens = limit;
    }
    let mut generator = aids.generator(&model, sampling)?;
    let reply = writer.write(&mut generator, prompt, !json)?;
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
    ensure!(!lines.is_empty(), "{} has no prompt; put one on each line", text::name(file));
    if let Some((number, _)) = (1..).zip(&lines).find(|(number, line)| line.number != *number) {
        note(format!("(blank lines, such as line {number}, get no reply)"));
    }
    let Loaded { model, tokenizer, sampling, conversation, aids } =
        setup::load(&arguments.generation, devices, lines.len().min(arguments.batch_size))?;
    let encode = |line: &text::Line| {
        let prompt = conversation.clone().ask(&line.text, &tokenizer, model.context_len(), 0);
        prompt.with_context(|| line.place(file))
    };
    let prompts = lines.iter().map(encode).collect::<Result<Vec<_>>>()?;

    let writer = Writer::new(&arguments.generation.decoding, (&model, &tokenizer), devices)?;
    let (mut results, mut uploaded_last_step) = (Vec::new(), 0);
    for (batch, lines) in
        prompts.chunks(arguments.batch_size).zip(lines.chunks(arguments.batch_size))
    {
        // Each line has draws of its own, whatever the size of the batches.
        let own = |line: &text::Line| sampling.fork(line.number as u64 - 1);
        let mut generators = lines
            .iter()
            .map(|line| aids.generator(&model, own(line)))
            .collect::<Result<Vec<_>>>()?;
        let replies = writer.write_all(&mut generators, batch, false)?;
        uploaded_last_step =
            replies.iter().max_by_key(|it| it.steps()).map_or(0, |it| it.uploaded_last_step);
        for (reply, line) in replies.iter().zip(lines) {
            if json {
                let mut result = reply.to_json();
                result["line"] = line.number.into();
                results.push(result);
            } else {
                print_text(&format!("> {}\n{}\n\n", line.text, reply.text))?;
                reply.remark().inspect(|remark| note(format!("(line {}: {remark})", line.number)));
            }
        }
    }
    if json {
        devices.print_result(json!({ "results": results }), uploaded_last_step)?;
    }
    Ok(())
}
