//! `coracle finetune --dry-run`

use anyhow::Result;
use coracle::{
    Device,
    models::{LanguageModel, Tokenizer},
};
use serde_json::json;

use super::{
    Finetune, USUAL_SEQ_LEN,
    data::{Examples, Layouts, Reader, Source},
};
use crate::{
    Wait,
    cli::{
        output::{note, print_line, print_text},
        setup,
    },
};

pub fn run(arguments: &Finetune, json: bool) -> Result<()> {
    let base = setup::hub().open(&arguments.model)?;
    let (model, tokenizer) =
        (LanguageModel::load(&base, &Device::cpu()).wait()?, Tokenizer::load(&base).wait()?);
    let seq_len = arguments.seq_len.unwrap_or(model.context_len().min(USUAL_SEQ_LEN));
    let layouts =
        Layouts { columns: &arguments.column, is_raw: arguments.raw, is_version_2: false };
    let reader = Reader::new(&model, &tokenizer, layouts, seq_len);
    let read = |file| {
        let source = Source::read(file)?;
        let examples = reader.read(&source)?;
        examples.report(&source, seq_len).map(|()| examples)
    };
    let mut examples = read(&arguments.data)?;
    if let Some(share) = arguments.validation_share.filter(|&it| it > 0.0) {
        note(format!(
            "{} examples validate",
            examples.set_aside(share, arguments.seed.unwrap_or(0))?.all.len()
        ));
    }
    let Examples { all, cut, empty, .. } = examples;
    arguments.validation.as_deref().map(read).transpose()?;

    let mut tokens = all[0].tokens.clone();
    tokens[0].1 = false;
    let mut marked = String::new();
    for run in tokens.chunk_by(|a, b| a.1 == b.1) {
        let bytes: Vec<_> = run.iter().flat_map(|it| tokenizer.token_bytes(it.0)).collect();
        let (text, is_trained) = (String::from_utf8_lossy(&bytes), run[0].1);
        marked += &if is_trained { format!("⟦{text}⟧") } else { text.into() };
    }
    let targets: usize = all.iter().map(|it| it.targets()).sum();
    if json {
        let (tokens, trained): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
        let example = json!({ "text": marked, "tokens": tokens, "trained": trained });
        let counts = json!({ "examples": all.len(), "trained_tokens": targets, "cut": cut, "nothing_to_learn": empty, "example": example });
        return print_line(counts);
    }
    note("the first example, with the tokens that are trained on in ⟦brackets⟧:");
    print_text(&format!("{marked}\n\n"))?;
    print_line(format!(
        "{} examples with {targets} trained tokens; {cut} were cut to --seq-len {seq_len}, and {empty} with nothing to learn are left out",
        all.len()
    ))
}
