//! Downloads models from the Hugging Face hub, into the cache that other programs use too.

mod cache;
mod client;
mod download;
mod gguf;
mod plain;

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use coracle::{ErrorKind, Result, formats::SafeTensors, models::optional_files};

pub use self::plain::download_file;
use self::{cache::Repository, client::Client};
use crate::{
    Folder, LocalModel, Wait,
    places::{caches_on, path_variable},
};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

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
    endpoint: String,
    token: Option<String>,
    cache: Option<PathBuf>,
    offline: bool,
    timeout: Duration,
    on_progress: Box<dyn Fn(Progress<'_>) + Send + Sync>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Hub {
    /// Follows `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` (or the token that `hf auth
    /// login` saved), `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`. It trusts the system's
    /// certificates, and uses the usual proxy variables.
    pub fn from_env() -> Self {
        // Hugging Face's tools keep to Linux's place on every system.
        let usual =
            || Some(caches_on("linux", &path_variable, env::home_dir())?.join("huggingface"));
        let home = path_variable("HF_HOME").or_else(usual);
        let saved_token = || {
            let path =
                path_variable("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let is_true =
            |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let seconds =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: variable("HF_TOKEN").or_else(saved_token),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
            timeout: Duration::from_secs(seconds.unwrap_or(30).max(1).into()),
            cache: path_variable("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))),
            on_progress: Box::new(|_| {}),
        }
    }

    /// Calls `report` as each file downloads.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// The files of a model, given as a folder, a GGUF file, or a hub id such as `owner/name`. With a
    /// tag, as in `owner/name:Q4_K_M`, the id names a GGUF file. A model that is cached whole needs no
    /// network.
    pub fn open(&self, model: &str) -> Result<LocalModel> {
        self.find(model, false)
    }

    /// Like [`open`](Self::open), but it asks for the newest revision, and checks cached weights
    /// against their hashes. Damaged files are downloaded again.
    pub fn download(&self, model: &str) -> Result<LocalModel> {
        self.find(model, !self.offline)
    }

    /// A folder that has these files of a model, given as a folder or a hub id. Only they are
    /// downloaded, so it serves for any kind of model, such as `onnx/model.onnx`.
    pub fn files(&self, model: &str, names: &[&str]) -> Result<Folder> {
        if Path::new(model).is_dir() {
            return Ok(Folder::new(model));
        }
        let repository = self.repository(model)?;
        let has_all = |it: &PathBuf| names.iter().all(|name| it.join(name).is_file());
        if let Some(cached) = repository.main().map(|it| repository.snapshot(&it)).filter(has_all) {
            return Ok(Folder::new(cached));
        }
        let (client, mut commit) = (self.client(model)?, String::from("main"));
        for name in names {
            let is_plain =
                name.split(['/', '\\']).all(|it| !it.is_empty() && it != ".." && !it.contains(':'));
            let remote = if is_plain { client.describe(&commit, name)? } else { None };
            let remote =
                remote.ok_or_else(|| ErrorKind::Model(format!("{model} has no {name}")))?;
            download::ensure(&client, &repository, &remote, false, &self.on_progress)?;
            // Every file comes from one commit.
            commit = remote.commit;
        }
        names.first().map_or(Ok(()), |_| repository.set_main(&commit))?;
        Ok(Folder::new(repository.snapshot(&commit)))
    }

    fn find(&self, model: &str, refreshes: bool) -> Result<LocalModel> {
        let (path, tagged) = (Path::new(model), model.split_once(':').filter(|it| it.0.len() > 1));
        let is_gguf = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"));
        if path.is_dir() || (is_gguf && (path.exists() || tagged.is_none())) {
            return LocalModel::open(path);
        }
        let repository = self.repository(tagged.map_or(model, |(id, _)| id))?;
        match tagged {
            Some((_, tag)) => LocalModel::open(self.gguf(&repository, tag, refreshes)?),
            None if refreshes => LocalModel::open(self.fetch(&repository, true)?.path()),
            None => LocalModel::open(self.cached_or_fetched(&repository)?.path()),
        }
    }

    fn cached_or_fetched(&self, repository: &Repository) -> Result<Folder> {
        let model = &repository.id;
        let Some((folder, is_whole)) = cached(repository) else {
            return self.fetch(repository, false);
        };
        if is_whole || self.offline {
            return Ok(folder);
        }
        // Another program cached it, and did not record which optional files the model lacks.
        self.fetch(repository, false).or_else(|error| {
            tracing::warn!("using the cached files of {model}: {error}");
            Ok(folder)
        })
    }

    fn repository(&self, model: &str) -> Result<Repository> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if Path::new(model).exists()
            || model.split('/').count() > 2
            || !model.split('/').all(is_name)
        {
            return Err(ErrorKind::Model(format!(
                "{model:?} is neither a folder nor a hub id; name the folder that holds config.json, \
                 a .gguf file, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )).into());
        }
        let no_home =
            || ErrorKind::Model("there is no home folder for the model cache; set HF_HOME".into());
        Ok(Repository::new(self.cache.as_ref().ok_or_else(no_home)?, model))
    }

    fn client<'a>(&'a self, model: &'a str) -> Result<Client<'a>> {
        if self.offline {
            return Err(ErrorKind::Model(format!(
                "{model} is not cached, and HF_HUB_OFFLINE is set; unset it, or download the model first"
            )).into());
        }
        Ok(Client::new(&self.endpoint, model, self.token.clone(), self.timeout))
    }

    fn fetch(&self, repository: &Repository, verify: bool) -> Result<Folder> {
        let (model, client) = (&repository.id, self.client(&repository.id)?);
        let commit = client
            .describe("main", CONFIG)?
            .ok_or_else(|| gguf::why_no_config(&client, model))?
            .commit;
        let folder = Folder::new(repository.snapshot(&commit));
        // Every file comes from one commit, even if the branch moves meanwhile.
        let get = |file: &str| match client.describe(&commit, file)? {
            Some(remote) => {
                download::ensure(&client, repository, &remote, verify, &self.on_progress)
                    .map(|()| true)
            }
            None => repository.mark_absent(&commit, file).map(|()| false),
        };
        let need = |file: &str| match get(file)? {
            true => Result::<_>::Ok(()),
            false => Err(ErrorKind::Model(format!(
                "{model} has no {file}; choose a version of the model that has"
            ))
            .into()),
        };

        need(CONFIG)?;
        let optional = optional_files(&folder).wait()?;
        need(TOKENIZER)?;
        optional.iter().try_for_each(|file| get(file).map(drop))?;
        if !get(WEIGHTS)? {
            get(WEIGHTS_INDEX)?;
            let shards = SafeTensors::shard_files(&folder).wait()?;
            shards
                .unwrap_or_else(|| vec![WEIGHTS.into()])
                .iter()
                .try_for_each(|file| need(file))?;
        }
        repository.set_main(&commit)?;
        Ok(folder)
    }
}

/// The cached snapshot if it can run, and whether all its optional files are accounted for.
fn cached(repository: &Repository) -> Option<(Folder, bool)> {
    let commit = repository.main()?;
    let folder = Folder::new(repository.snapshot(&commit));
    let has = |file: &str| folder.path().join(file).is_file();
    let has_shards = || {
        let shards = SafeTensors::shard_files(&folder).wait().ok().flatten();
        shards.is_some_and(|shards| shards.iter().all(|file| has(file)))
    };
    // A config that cannot be used is for the loader to report.
    let optional = optional_files(&folder).wait().unwrap_or_default();
    let is_whole = optional.iter().all(|file| has(file) || repository.is_absent(&commit, file));
    (has(CONFIG) && has(TOKENIZER) && (has(WEIGHTS) || has_shards())).then_some((folder, is_whole))
}
