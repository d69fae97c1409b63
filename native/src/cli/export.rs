//! `coracle export`

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use coracle::{
    Device,
    formats::Files,
    models::{Merged, Tokenizer, WithAdapter},
};
use serde_json::json;

use crate::{
    Folder, Wait,
    cli::{
        arguments::Export,
        output::{note, print_line, print_result},
        setup,
    },
    saving::drafts,
    write_atomically, write_atomically_with,
};

/// What other programs read beside the weights, the config and [`Tokenizer::SIDE_FILES`].
const COMPANIONS: [&str; 5] =
    ["tokenizer.json", "generation_config.json", "tokenizer.model", "vocab.json", "merges.txt"];

pub fn run(arguments: &Export, device: &Device, json: bool) -> Result<()> {
    let Export { out, quantize, adapter, .. } = arguments;
    let is_gguf = out.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"));
    // The draft that an interrupted export has left is removed by the next write.
    let is_empty_folder =
        !is_gguf && fs::read_dir(out).is_ok_and(|it| it.count() == drafts(out).count());
    ensure!(
        is_empty_folder || out.symlink_metadata().is_err(),
        "{} exists already; pass another --out",
        out.display()
    );
    ensure!(is_gguf || quantize.is_none(), "--quantize needs an --out that ends in .gguf");

    ensure!(
        out.extension().is_none_or(|it| it != "safetensors"),
        "safetensors go in a folder, with the config and the tokenizer; name that"
    );
    note_a_better_step(adapter.as_deref().unwrap_or(arguments.model.as_ref()));

    let (model, tokenizer) =
        setup::open_model(&arguments.model, (None, adapter.as_deref()), device)?;
    let merged = model.merged(arguments.dtype.as_deref().map(setup::dtype_named))?;
    if is_gguf {
        write_atomically_with(out, |sink| merged.write_gguf(&tokenizer, *quantize, sink).wait())?;
    } else {
        let base = setup::hub().open(&arguments.model)?;
        match adapter.as_ref().map(Folder::new) {
            Some(adapter) => write_folder(merged, &WithAdapter::new(&base, &adapter).wait(), out)?,
            None => write_folder(merged, &base, out)?,
        }
    }
    let out = out.display().to_string();
    if json {
        print_result(json!({ "out": out }), device, device.stats().uploaded)
    } else {
        print_line(out)
    }
}

/// `finetune` keeps one beside the last step, if that is not its best.
fn note_a_better_step(run: &Path) {
    for entry in fs::read_dir(run).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("best-") && entry.path().is_dir() {
            note(format!(
                "(this is the run's last step; its best is in {})",
                entry.path().display()
            ));
        }
    }
}

/// The weights come first, since they are what may fail, and then nothing is left behind.
fn write_folder(merged: Merged, source: &dyn Files, out: &Path) -> Result<()> {
    let mut small_files = vec![("config.json", merged.config().into_bytes())];
    for name in COMPANIONS.into_iter().chain(Tokenizer::SIDE_FILES) {
        if let Some(file) = source.open(name).wait()? {
            small_files.push((name, file.read(0..file.size()).wait()?.into()));
        }
    }
    write_atomically_with(out.join("model.safetensors"), |sink| {
        merged.write_safetensors(sink).wait()
    })?;
    // Without its config, a folder that lacks another file does not pass for a model.
    let written = small_files
        .iter()
        .rev()
        .try_for_each(|(name, bytes)| write_atomically(out.join(name), bytes));
    written.with_context(|| format!("{} is not complete", out.display()))
}
