//! Embedding models and cross-encoders against sentence-transformers.

use std::path::Path;

use coracle::{
    ByteSize, Device,
    models::{CrossEncoder, EmbeddingModel},
};
use coracle_native::{Folder, Hub, Wait};
use coracle_tests::{
    devices::Setup,
    harness::{Need, Outcome, Suite, assert_refused, run_python},
    tiny::Tiny,
};
use serde::Deserialize;

use crate::paging::within;

const PUBLISHED: [&str; 3] = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
];

pub fn register(suite: &mut Suite) {
    const NEEDS: &[Need] = &[Need::Python, Need::Reference, Need::Gpu];
    suite.add(NEEDS, random_models_of_each_type);
    for model in PUBLISHED {
        suite.add_named(format!("encoders::{model}"), NEEDS, move || {
            let answer: Answer =
                serde_json::from_slice(&run_python("encoders.py", &[".", model].map(Path::new))?)?;
            let devices = [Setup::Cpu.shared(), within(ByteSize::mib(64))];
            devices.iter().try_for_each(|it| answer.check(&Hub::from_env().open(model)?, it))
        });
    }
    suite.add(&[], a_score_is_the_classifier_of_a_pair);
}

/// A line of `encoders.py`.
#[derive(Deserialize)]
struct Answer {
    model: String,
    texts: Option<Vec<String>>,
    pairs: Option<Vec<(String, String)>>,
    rows: Vec<Vec<f32>>,
}

impl Answer {
    fn check(&self, files: &dyn coracle::formats::Files, device: &Device) -> Outcome {
        let (rows, warnings): (Vec<_>, _) = if let Some(pairs) = &self.pairs {
            let model = CrossEncoder::load(files, device).wait()?;
            (
                model.score(pairs).wait()?.into_iter().map(|it| it.values).collect(),
                model.warnings().to_vec(),
            )
        } else {
            let (model, texts) = (
                EmbeddingModel::load(files, device).wait()?,
                self.texts.as_deref().unwrap_or_default(),
            );
            (
                model.embed(texts).wait()?.into_iter().map(|it| it.vector).collect(),
                model.warnings().to_vec(),
            )
        };
        assert_eq!((rows.len(), warnings), (self.rows.len(), Vec::new()), "{}", self.model);
        for (at, (got, wanted)) in rows.iter().zip(&self.rows).enumerate() {
            let error = got.iter().zip(wanted).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
            assert!(
                got.len() == wanted.len() && error < Some(1e-4),
                "row {at} of {} on {device} is off by {error:?}",
                self.model
            );
        }
        Ok(())
    }
}

fn random_models_of_each_type() -> Outcome {
    let folder = tempfile::tempdir()?;
    let printed = String::from_utf8(run_python("encoders.py", &[folder.path()])?)?;
    assert_eq!(printed.lines().count(), 13);
    let devices = [Setup::Cpu.shared(), Setup::GpuHardware.shared(), within(ByteSize::mib(4))];
    for line in printed.lines() {
        let answer: Answer = serde_json::from_str(line)?;
        devices.iter().try_for_each(|it| answer.check(&Folder::new(&answer.model), it))?;
    }
    Ok(())
}

fn a_score_is_the_classifier_of_a_pair() -> Outcome {
    let (tiny, cpu) = (Tiny::bert(), Device::cpu());
    assert_refused(
        CrossEncoder::load(&Folder::new(tiny.write()?.path()), &cpu).wait(),
        &["no cross-encoder", "coracle embed"],
    );
    let folder = Tiny::cross_encoder().write()?;
    let model = CrossEncoder::load(&Folder::new(folder.path()), &cpu).wait()?;
    let long = "b".repeat(90);
    let scores =
        model.score(&[("a", "boat"), ("ab", "oat"), ("a", &long), ("a", &long[..39])]).wait()?;
    assert_eq!(model.labels(), ["relevant"]);
    assert_eq!(
        scores.iter().map(|it| it.is_truncated).collect::<Vec<_>>(),
        [false, false, true, false]
    );
    // The first two differ only in the types of their tokens.
    assert!(scores[0].values != scores[1].values && scores[2].values == scores[3].values);
    assert_refused(EmbeddingModel::load(&Folder::new(folder.path()), &cpu).wait(), &["rerank"]);
    Ok(())
}
