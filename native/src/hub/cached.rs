//! Whether a snapshot has all that its model reads.
//!
//! Other programs fetch only what they read themselves, so a file that is not in a snapshot may
//! well be on the hub.

use std::collections::BTreeSet;

use coracle::{
    formats::{SafeTensors, read_json},
    models::{embedding_files, optional_files},
};
use serde_json::Value;

use super::{CONFIG, MODULES, TOKENIZER, WEIGHTS, cache::Repository, integrity};
use crate::{Folder, Wait};

const GENERATION: &str = "generation_config.json";
const READER_SETTINGS: &str = "sentence_bert_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The files that are neither cached nor known to be absent.
#[derive(Default)]
pub(super) struct Gaps {
    /// The model must not run without them.
    pub needed: Vec<String>,
    /// Few models have them, or they repeat what the cached files say. A program that fetched the
    /// whole model may not have looked for them.
    pub unlikely: Vec<String>,
    /// Hardly any model has them, so they are asked for, but not worth a warning.
    pub rare: Vec<String>,
}

pub(super) struct Cached<'a> {
    repository: &'a Repository,
    commit: &'a str,
    folder: Folder,
    listing: Option<BTreeSet<String>>,
}

impl<'a> Cached<'a> {
    pub fn new(repository: &'a Repository, commit: &'a str) -> Self {
        let folder = Folder::new(repository.snapshot(commit));
        Self { repository, commit, folder, listing: repository.listing(commit) }
    }

    pub fn gaps(&self) -> Gaps {
        let is_sound = |file: &str| integrity::is_sound(&self.folder.path().join(file));
        let mut required = vec![CONFIG.into(), TOKENIZER.into()];
        required.extend(self.weights());
        required.retain(|file: &String| !is_sound(file));
        let mut gaps = Gaps { needed: required, ..Gaps::default() };

        let mut optional: Vec<String> = match optional_files(&self.folder).wait() {
            Ok(files) => files.iter().map(ToString::to_string).collect(),
            // A model that cannot be used is for the loader to report, unless damage is the cause.
            Err(_) => crate::model::files_under(self.folder.path(), 1),
        };
        let generates = optional.iter().any(|file| file == GENERATION);
        if generates && self.exists(MODULES) == Some(true) {
            optional.extend(
                embedding_files(&self.folder)
                    .wait()
                    .unwrap_or_default()
                    .iter()
                    .map(ToString::to_string),
            );
        }
        for file in optional.into_iter().filter(|file| !is_sound(file)) {
            match self.exists(&file) {
                Some(false) => {}
                None if self.is_rare(&file, generates) => gaps.rare.push(file),
                None if !self.is_decisive(&file, generates) => gaps.unlikely.push(file),
                _ if gaps.needed.contains(&file) => {}
                _ => gaps.needed.push(file),
            }
        }
        gaps
    }

    fn weights(&self) -> Vec<String> {
        let has = |file: &str| self.folder.path().join(file).is_file();
        if has(WEIGHTS) || !has(WEIGHTS_INDEX) {
            return vec![WEIGHTS.into()];
        }
        let shards = SafeTensors::shard_files(&self.folder).wait().ok().flatten();
        shards.unwrap_or_else(|| vec![WEIGHTS_INDEX.into()])
    }

    /// Whether the commit has a file, if that is known.
    fn exists(&self, file: &str) -> Option<bool> {
        let in_snapshot = |file: &str| self.folder.path().join(file).symlink_metadata().is_ok();
        // It is damaged, or its blob is gone.
        if in_snapshot(file) {
            return Some(true);
        }
        // No loader reads this file, so the whole repository was downloaded.
        let is_whole_copy = in_snapshot(".gitattributes");
        let is_absent = self.repository.is_absent(self.commit, file);
        match &self.listing {
            Some(listed) => Some(listed.contains(file)),
            None => (is_absent || is_whole_copy).then_some(false),
        }
    }

    /// Whether a file has the settings of one of an embedder's modules of some kind.
    fn configures(&self, file: &str, kind: &str) -> bool {
        let is_it = |module: &Value| {
            module["type"].as_str().is_some_and(|it| it.ends_with(kind))
                && module["path"].as_str().is_some_and(|it| file == format!("{it}/{CONFIG}"))
        };
        self.json(MODULES).as_array().is_some_and(|all| all.iter().any(is_it))
    }

    fn is_rare(&self, file: &str, generates: bool) -> bool {
        file.starts_with("additional_chat_templates/")
            || file.starts_with("chat_template.") && !generates
            || file.starts_with("sentence_") && file != READER_SETTINGS
            || self.configures(file, "Normalize")
    }

    /// Whether the lack of a file would change the results of a usual model.
    fn is_decisive(&self, file: &str, generates: bool) -> bool {
        match file {
            TOKENIZER_CONFIG | GENERATION => true,
            "chat_template.jinja" => {
                generates && self.json(TOKENIZER_CONFIG)["chat_template"].is_null()
            }
            MODULES => !generates,
            READER_SETTINGS | "config_sentence_transformers.json" => !self.json(MODULES).is_null(),
            _ => self.configures(file, "Pooling"),
        }
    }

    fn json(&self, file: &str) -> Value {
        read_json(&self.folder, file).wait().ok().flatten().unwrap_or_default()
    }
}
