//! The examples of a run, which must be those that its checkpoint had.

use anyhow::{Result, ensure};
use coracle::{
    formats::Files,
    models::{LanguageModel, Tokenizer, Version1Tokenizer},
};

use super::{
    Finetune,
    data::{Examples, Layouts, Reader, Source, version_1},
    folder::{CHECKPOINT, RunFolder},
};
use crate::{
    Wait,
    cli::{input, output::note},
    distributed::World,
};

const DATA: &str = "data with the hash";
const VALIDATION: &str = "--validation with the hash";
/// The note of the time that the chat template shows throughout the run.
const TIME: &str = "template time";

/// Those to train on, and those to validate on.
pub fn read_data(
    arguments: &Finetune,
    (base, model): (&dyn Files, &LanguageModel),
    (seq_len, seed): (usize, u64),
    folder: &mut RunFolder<'_>,
    world: &World,
) -> Result<(Examples, Option<Examples>)> {
    // mpirun gives its first rank a pipe, whether or not it has anything for it.
    if world.size() == 1 {
        let uses = [&arguments.data]
            .into_iter()
            .chain(&arguments.validation)
            .filter(|it| input::is_named_by(it));
        input::account_for(uses.count(), "pass --data - to train on it")?;
    }
    let (source, saved_time) = (Source::read(&arguments.data)?, folder.saved::<i64>(TIME)?);
    ensure!(
        !source.is_empty() || world.rank() == 0,
        "{} is empty on this rank; mpirun gives standard input to the first alone, so name a file",
        source.name
    );
    let given_columns =
        (!arguments.column.is_empty()).then(|| serde_json::json!(arguments.column).to_string());
    let columns = folder
        .option("--column", given_columns)?
        .map_or(Ok(Vec::new()), |it| serde_json::from_str(&it))?;
    let is_raw = folder.option("--raw", arguments.raw.then_some(true))?.is_some();
    let mut held_out = None;
    let (mut examples, time) = if folder.version == 1 {
        folder
            .option(VALIDATION, arguments.validation.as_ref().map(|it| it.display().to_string()))?;
        let tokenizer = Version1Tokenizer::load(base).wait()?;
        let (path, hash) = (arguments.out.join(CHECKPOINT), folder.saved::<String>(DATA)?);
        let run = (path.as_path(), hash.as_deref().unwrap_or_default(), saved_time);
        version_1::read_as_it_was(&source, &tokenizer, seq_len, run)?
    } else {
        let tokenizer = Tokenizer::load(base).wait()?;
        let own_time = saved_time.or(tokenizer.template_time());
        let of_first_rank = world.mean(own_time.unwrap_or(0) as f64, (world.rank() == 0).into());
        let time = own_time.map(|_| of_first_rank as i64);
        let tokenizer = time.into_iter().fold(tokenizer, Tokenizer::with_template_time);
        let layouts = Layouts { columns: &columns, is_raw, is_version_2: folder.version == 2 };
        let reader = Reader::new(model, &tokenizer, layouts, seq_len);
        if let Some(file) = &arguments.validation {
            let source = Source::read(file)?;
            held_out.insert(reader.read(&source)?).report(&source, seq_len)?;
        }
        (reader.read(&source)?, time)
    };
    examples.report(&source, seq_len)?;
    folder.setting(DATA, Some(examples.fingerprint()), String::new())?;
    let has_chats = examples.has_chats || held_out.as_ref().is_some_and(|it| it.has_chats);
    time.filter(|_| has_chats).into_iter().for_each(|time| folder.keep(TIME, time));

    let had_file =
        folder.option(VALIDATION, held_out.as_ref().map(Examples::fingerprint))?.is_some();
    ensure!(had_file == held_out.is_some(), "the run had --validation; pass that file again");
    if let Some(share) =
        folder.option("--validation-share", arguments.validation_share)?.filter(|&it| it > 0.0)
    {
        held_out = Some(examples.set_aside(share, seed)?);
    }
    if let Some(held_out) = &held_out {
        note(format!(
            "{} examples are trained on, and {} validate",
            examples.all.len(),
            held_out.all.len()
        ));
    }
    Ok((examples, held_out))
}
