//! Finds and downloads the GGUF file that a tag names.

use std::path::PathBuf;

use coracle::{Error, ErrorKind, Result, formats::Gguf};

use super::{Hub, cache::Repository, client::Client, download};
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
            repository.snapshots().into_iter().find_map(whole_in).filter(|_| !refreshes)
        {
            return Ok(path);
        }
        let client = self.client(model)?;
        let file = Gguf::choose(model, &client.list()?, Some(tag))?;
        // Every part comes from one commit, even if the branch moves meanwhile.
        let mut commit = String::from("main");
        for part in Gguf::part_names(&file) {
            let remote = client.describe(&commit, &part)?;
            let remote = remote.ok_or_else(|| client.unexpected(format!("it has no {part}")))?;
            download::ensure(&client, repository, &remote, refreshes, &self.on_progress)?;
            commit = remote.commit;
        }
        repository.set_main(&commit)?;
        Ok(repository.snapshot(&commit).join(file))
    }
}

/// A repository of GGUF files has no config.json.
pub(super) fn why_no_config(client: &Client<'_>, model: &str) -> Error {
    let mut files = client.list().unwrap_or_default();
    files.retain(|it| it.ends_with(".gguf"));
    if files.is_empty() {
        return client.unknown_model();
    }
    let list = files.join(", ");
    ErrorKind::Model(format!(
        "{model} has GGUF files; name one by its tag, as in {model}:Q4_K_M. It has {list}"
    ))
    .into()
}
