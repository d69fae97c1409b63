//! Downloads models from the Hugging Face hub, into the cache that other programs use too.

mod cache;
mod cached;
mod client;
mod download;
mod fetch;
mod gguf;
mod http;
mod integrity;
mod inventory;
mod plain;
mod settings;
mod whole;

use std::path::{Path, PathBuf};

use coracle::{ErrorKind, Result};

use self::{
    cache::{MAIN, Repository},
    cached::{Cached, Gaps},
    client::{Client, Description},
    settings::Settings,
};
pub use self::{inventory::CachedModel, plain::download_file};
use crate::{Folder, LocalModel};

const CONFIG: &str = "config.json";
const MODULES: &str = "modules.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes on disk, with those of an earlier, broken download.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// Finds a model's files, and downloads those that are not cached.
#[must_use]
pub struct Hub {
    settings: Settings,
    on_progress: Box<dyn Fn(Progress<'_>) + Send + Sync>,
}

/// Whether a name, which comes from a user or a file, stays within a snapshot.
fn stays_inside(file: &str) -> bool {
    file.split(['/', '\\']).all(|it| !it.is_empty() && it != ".." && !it.contains(':'))
}

/// `owner/name@revision`, and the tag of a GGUF file, which may come before the revision or after it.
fn without_tag(model: &str) -> (String, Option<&str>) {
    // One letter is a drive of Windows.
    let Some((id, rest)) = model.split_once(':').filter(|it| it.0.len() > 1) else {
        return (model.into(), None);
    };
    let (tag, revision) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
    (format!("{id}{revision}"), Some(tag))
}

impl Hub {
    /// Follows the variables of Hugging Face's own tools, such as `HF_HOME`, `HF_ENDPOINT`,
    /// `HF_TOKEN` (or the token that `hf auth login` saved) and `HF_HUB_OFFLINE`. It trusts the
    /// system's certificates, and uses the usual proxy variables.
    pub fn from_env() -> Self {
        Self { settings: Settings::from_env(), on_progress: Box::new(|_| {}) }
    }

    /// Calls `report` as each file downloads.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// The files of a model, given as a folder, a GGUF file, or a hub id such as `owner/name`. With a
    /// tag, as in `owner/name:Q4_K_M`, the id names a GGUF file, and `owner/name@v2` pins a branch, a tag or a commit. A model that is cached whole needs no
    /// network, and one that is cached in part is an error without it.
    pub fn open(&self, model: &str) -> Result<LocalModel> {
        self.find(model, false)
    }

    /// Like [`open`](Self::open), but it asks for the newest revision, and checks cached files
    /// against their hashes. Damaged files are downloaded again.
    pub fn download(&self, model: &str) -> Result<LocalModel> {
        self.find(model, self.settings.offline_by.is_none())
    }

    /// A folder that has these files of a model, given as a folder or a hub id. Only they are
    /// downloaded, so it serves for any kind of model, such as `onnx/model.onnx`.
    pub fn files(&self, model: &str, names: &[&str]) -> Result<Folder> {
        self.find_files(model, names, false)
    }

    /// This is to [`files`](Self::files) what [`download`](Self::download) is to [`open`](Self::open).
    pub fn download_files(&self, model: &str, names: &[&str]) -> Result<Folder> {
        self.find_files(model, names, self.settings.offline_by.is_none())
    }

    fn find_files(&self, model: &str, names: &[&str], refreshes: bool) -> Result<Folder> {
        if Path::new(model).is_dir() {
            return Ok(Folder::new(model));
        }
        let repository = self.repository(model)?;
        let has_all = |snapshot: &PathBuf| {
            names.iter().all(|name| stays_inside(name) && integrity::is_sound(&snapshot.join(name)))
        };
        match repository
            .commit()
            .map(|it| repository.snapshot(&it))
            .filter(|it| !refreshes && has_all(it))
        {
            Some(cached) => Ok(Folder::new(cached)),
            None => {
                self.fetch_named(&self.client(&repository, None)?, &repository, names, refreshes)
            }
        }
    }

    fn fetch_named(
        &self,
        client: &Client<'_>,
        repository: &Repository,
        names: &[&str],
        verify: bool,
    ) -> Result<Folder> {
        let mut commit = repository.revision.clone();
        for name in names {
            let described =
                stays_inside(name).then(|| client.describe(&commit, name)).transpose()?;
            let Some(Description::Present(remote)) = described else {
                return Err(ErrorKind::Model(format!("{} has no {name}", repository.id)).into());
            };
            download::ensure(client, repository, &remote, verify, &self.on_progress)?;
            // Every file comes from one commit, even if the branch moves meanwhile.
            commit = remote.commit;
        }
        names.first().map_or(Ok(()), |_| repository.set_commit(&commit))?;
        Ok(Folder::new(repository.snapshot(&commit)))
    }

    fn find(&self, model: &str, refreshes: bool) -> Result<LocalModel> {
        let (path, (id, tag)) = (Path::new(model), without_tag(model));
        let is_gguf = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"));
        if path.is_dir() || (is_gguf && (path.exists() || tag.is_none())) {
            return LocalModel::open(path);
        }
        let repository = self.repository(&id)?;
        LocalModel::open(match tag {
            Some(tag) => self.gguf(&repository, tag, refreshes)?,
            None if refreshes => {
                self.fetch_newest(&self.client(&repository, None)?, &repository, true)?
            }
            None => self.cached_or_fetched(&repository)?,
        })
    }

    fn cached_or_fetched(&self, repository: &Repository) -> Result<PathBuf> {
        let model = &repository.id;
        let Some(commit) = repository.commit() else {
            return self.fetch_newest(&self.client(repository, None)?, repository, false);
        };
        let Gaps { needed, unlikely, rare } = Cached::new(repository, &commit).gaps();
        if !needed.is_empty() {
            let lack = format!("is cached only in part, without {}", needed.join(", "));
            let client = self.client(repository, Some(&lack))?;
            return self
                .fetch_newest(&client, repository, false)
                .map_err(|error| ErrorKind::Model(format!("{model} {lack}: {error}")).into());
        }
        if !unlikely.is_empty() || !rare.is_empty() {
            // The model can run, so the hub is not waited for, nor asked for a newer revision.
            let ask = |client: Client<'_>| self.fetch(&client.hasty(), repository, &commit, false);
            if let Err(error) = self.client(repository, None).and_then(ask) {
                tracing::debug!("{error}");
                if !unlikely.is_empty() {
                    tracing::warn!(
                        "{model} runs without {}, which it may have; run `coracle download {model}` once the hub can be reached",
                        unlikely.join(", ")
                    );
                }
            }
        }
        Ok(repository.snapshot(&commit))
    }

    fn repository(&self, model: &str) -> Result<Repository> {
        // The cache writes a slash as two dashes.
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
                && !part.contains("--")
        };
        let (id, revision) = model.split_once('@').unwrap_or((model, MAIN));
        if Path::new(model).exists()
            || id.split('/').count() > 2
            || !id.split('/').chain(revision.split('/')).all(is_name)
        {
            return Err(ErrorKind::Model(format!(
                "{model:?} is neither a folder nor a hub id; name the folder that holds config.json, \
                 a .gguf file, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )).into());
        }
        let no_home =
            || ErrorKind::Model("there is no home folder for the model cache; set HF_HOME".into());
        let cache = self.settings.cache.as_ref().ok_or_else(no_home)?;
        Ok(Repository::new(cache, (id, revision), self.settings.makes_links))
    }

    /// `lack` says why the cache will not do, if it has some of the model.
    fn client<'a>(&'a self, repository: &'a Repository, lack: Option<&str>) -> Result<Client<'a>> {
        let Some(variable) = self.settings.offline_by else {
            return Ok(Client::new(&self.settings, repository));
        };
        let Repository { id, revision, .. } = repository;
        let model = if revision == MAIN { id.clone() } else { format!("{id}@{revision}") };
        let lack = lack.unwrap_or("is not cached");
        Err(ErrorKind::Model(format!(
            "{model} {lack}, and {variable} is set; unset it, or download the model first"
        ))
        .into())
    }
}
