//! Finds and downloads the GGUF file that a tag names.

use std::path::PathBuf;

use coracle::{Error, ErrorKind, Result, formats::Gguf};

use super::{CONFIG, Hub, cache::Repository, client::Client};
use crate::model::files_under;

impl Hub {
    /// The path of its first part.
    pub(super) fn gguf(
        &self,
        repository: &Repository,
        tag: &str,
        refreshes: bool,
    ) -> Result<PathBuf> {
        let model = &repository.id;
        let whole_in = |snapshot: PathBuf| {
            let file = Gguf::choose(model, &files_under(&snapshot, 2), Some(tag)).ok()?;
            let is_whole = Gguf::part_names(&file).iter().all(|it| snapshot.join(it).is_file());
            is_whole.then(|| snapshot.join(file))
        };
        if let Some(path) =
            repository.candidates().into_iter().find_map(whole_in).filter(|_| !refreshes)
        {
            return Ok(path);
        }
        let client = self.client(repository, None)?;
        let listed = client.list(&repository.revision)?.ok_or_else(|| client.unknown_model())?;
        let file = Gguf::choose(model, &Vec::from_iter(listed), Some(tag))?;
        let parts = Gguf::part_names(&file);
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        Ok(self.fetch_named(&client, repository, &parts, refreshes)?.path().join(file))
    }
}

/// A repository of GGUF files has no config.json.
pub(super) fn why_no_config(client: &Client<'_>, repository: &Repository) -> Error {
    let model = &repository.id;
    let listed = client.list(&repository.revision).ok().flatten().unwrap_or_default();
    if listed.contains(CONFIG) {
        return client.withheld(CONFIG);
    }
    let files: Vec<_> = listed.into_iter().filter(|it| it.ends_with(".gguf")).collect();
    if files.is_empty() {
        return client.unknown_model();
    }
    let list = files.join(", ");
    ErrorKind::Model(format!(
        "{model} has GGUF files; name one by its tag, as in {model}:Q4_K_M. It has {list}"
    ))
    .into()
}
