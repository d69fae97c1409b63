//! Sentence embeddings against transformers.

use std::{fs, path::Path};

use coracle::{
    ByteSize, Device,
    models::{Embedding, EmbeddingModel, LanguageModel},
};
use coracle_native::{Folder, Hub, Wait};
use coracle_tests::{
    devices::Setup,
    harness::{Need, Outcome, Suite, assert_refused, reference},
    tiny::Tiny,
};
use serde_json::{Value, json};

use crate::paging::{assert_kept_its_budget, within};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Setup::ALL[..4], texts_of_several_lengths_share_a_batch);
    suite.add(&[], the_first_token_of_a_cut_text);
    suite.add(&[], an_encoder_generates_no_text);
    suite.add(&[Need::Gpu], batches_shrink_to_a_budget);
    suite.add(&[Need::Reference, Need::Gpu], minilm_gives_the_reference);
}

const TEXT: &str = "Pack_my_box_with_five_dozen_liquor_jugs!";

/// The recorded vectors have length 1.
fn embed(folder: &Path, texts: &[&str], device: &Device) -> coracle::Result<Vec<Embedding>> {
    EmbeddingModel::load(&Folder::new(folder), device).wait()?.normalized().embed(texts).wait()
}

#[track_caller]
fn assert_close<'a>(got: &[Embedding], want: impl IntoIterator<Item = &'a Vec<f64>>) {
    let want: Vec<_> = want.into_iter().collect();
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        let is_close = |(&got, want): (&f32, &f64)| (f64::from(got) - want).abs() < 1e-5;
        assert!(got.vector.len() == want.len() && got.vector.iter().zip(want).all(is_close));
    }
}

fn texts_of_several_lengths_share_a_batch(device: &Device) -> Outcome {
    let (tiny, longer) = (Tiny::bert(), format!("{TEXT} and more"));
    let got = embed(tiny.write()?.path(), &[&TEXT[..17], &longer, &TEXT[..1], TEXT], device)?;
    assert_close(&got, [1, 2, 0, 2].map(|at| &tiny.logits[at]));
    assert_eq!(
        got.iter().map(|it| it.is_truncated).collect::<Vec<_>>(),
        [false, true, false, false]
    );
    Ok(())
}

fn the_first_token_of_a_cut_text() -> Outcome {
    let tiny = Tiny::bert();
    let folder = tiny.write_with(&json!({
        "modules.json": [
            { "type": "sentence_transformers.models.Transformer", "path": "" },
            { "type": "sentence_transformers.models.Pooling", "path": "1_Pooling" },
        ],
        "1_Pooling/config.json": { "pooling_mode": "cls" },
        "sentence_bert_config.json": { "max_seq_length": 17 },
    }))?;
    assert_close(&embed(folder.path(), &[TEXT], &Device::cpu())?, [&tiny.logits[4]]);
    assert_refused(embed(folder.path(), &["a", ""], &Device::cpu()), &["text 2 has no tokens"]);
    Ok(())
}

fn an_encoder_generates_no_text() -> Outcome {
    let (bert, cpu) = (Tiny::bert().write()?, Device::cpu());
    assert_refused(LanguageModel::load(&Folder::new(bert.path()), &cpu).wait(), &["embeddings"]);
    Ok(())
}

fn batches_shrink_to_a_budget() -> Outcome {
    let (tiny, device) = (Tiny::bert(), within(ByteSize::mib(2)));
    assert_close(&embed(tiny.write()?.path(), &[TEXT; 60], &device)?, [&tiny.logits[2]; 60]);
    assert_kept_its_budget(&device);
    Ok(())
}

fn minilm_gives_the_reference() -> Outcome {
    let text = fs::read_to_string(reference("conformance/models.jsonl"))?;
    let mut lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    lines.retain(|line| line["embedding"].is_array());
    assert!(!lines.is_empty());
    for device in [Device::cpu(), within(ByteSize::mib(16))] {
        for line in &lines {
            let text = |key: &str| line[key].as_str().unwrap_or_default();
            let model =
                EmbeddingModel::load(&Hub::from_env().open(text("model"))?, &device).wait()?;
            assert_eq!(model.warnings(), [""; 0]);
            let got = model.embed(&[text("text")]).wait()?;
            assert_close(&got, [&serde_json::from_value(line["embedding"].clone())?]);
        }
    }
    Ok(())
}
