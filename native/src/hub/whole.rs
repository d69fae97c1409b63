//! Downloads a repository that holds no model which coracle loads by itself, such as one of timm's.

use std::{collections::BTreeSet, path::PathBuf};

use coracle::{Result, models::optional_files};

use super::{CONFIG, Hub, TOKENIZER, cache::Repository};
use crate::{Folder, Wait};

/// Beside safetensors, these have the same weights again.
const OTHER_WEIGHTS: [&str; 7] = [".bin", ".ckpt", ".h5", ".msgpack", ".ot", ".pt", ".pth"];

impl Hub {
    /// [Downloads](Self::download) a model of any kind, and says where it is. Of one that coracle cannot load, it takes
    /// all files but for second copies of the weights.
    pub fn download_any(&self, model: &str) -> Result<PathBuf> {
        let refusal = match self.download(model) {
            Ok(model) => return Ok(model.path().into()),
            Err(refusal) => refusal,
        };
        let Some((repository, listed)) = self.listing_if_foreign(model) else {
            return Err(refusal);
        };
        let has_safetensors = listed.iter().any(|it| it.ends_with(".safetensors"));
        let is_copy =
            |name: &str| has_safetensors && OTHER_WEIGHTS.iter().any(|it| name.ends_with(it));
        let names: Vec<_> = listed
            .iter()
            .map(String::as_str)
            .filter(|it| !is_copy(it) && !it.starts_with('.'))
            .collect();
        let folder = self.download_files(model, &names)?;
        repository.commit().inspect(|commit| repository.record_listing(commit, &listed));
        Ok(folder.path().into())
    }

    /// It is `None` if the download failed for another reason than the kind of the model.
    fn listing_if_foreign(&self, model: &str) -> Option<(Repository, BTreeSet<String>)> {
        let repository = self.repository(model).ok()?;
        let listed = match self.client(&repository, None) {
            Ok(client) => client.hasty().list(&repository.revision).ok()??,
            Err(_) => repository.listing(&repository.commit()?)?,
        };
        let has = |ending: &str| listed.iter().any(|it| it.ends_with(ending));
        let is_unknown = |snapshot: &PathBuf| {
            snapshot.join(CONFIG).is_file()
                && optional_files(&Folder::new(snapshot)).wait().is_err()
        };
        let is_foreign = match listed.contains(CONFIG) {
            true => {
                !listed.contains(TOKENIZER)
                    || !has(".safetensors")
                    || repository.snapshots().iter().any(is_unknown)
            }
            // Nobody wants all of them.
            false => !has(".gguf") && !listed.is_empty(),
        };
        is_foreign.then_some((repository, listed))
    }
}
