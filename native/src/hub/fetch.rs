//! Brings all that a model reads into the cache, from one commit.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
};

use coracle::{
    BoxFuture, ByteSource, ErrorKind, Result,
    formats::{Files, SafeTensors},
    models::{embedding_files, optional_files},
};

use super::{
    CONFIG, Hub, MODULES, TOKENIZER, WEIGHTS,
    cache::Repository,
    client::{Client, Description},
    download, gguf, stays_inside,
};
use crate::{Folder, Wait, sync::lock};

impl Hub {
    /// Returns the snapshot of the revision.
    pub(super) fn fetch_newest(
        &self,
        client: &Client<'_>,
        repository: &Repository,
        verify: bool,
    ) -> Result<PathBuf> {
        let Description::Present(config) = client.describe(&repository.revision, CONFIG)? else {
            return Err(gguf::why_no_config(client, repository));
        };
        self.fetch(client, repository, &config.commit, verify)?;
        repository.set_commit(&config.commit)?;
        Ok(repository.snapshot(&config.commit))
    }

    pub(super) fn fetch(
        &self,
        client: &Client<'_>,
        repository: &Repository,
        commit: &str,
        verify: bool,
    ) -> Result<()> {
        let files = Fetching {
            hub: self,
            client,
            repository,
            commit,
            verify,
            folder: Folder::new(repository.snapshot(commit)),
            asked: Mutex::default(),
            listing: OnceLock::new(),
        };
        files.need(CONFIG)?;
        let optional = optional_files(&files).wait()?;
        files.need(TOKENIZER)?;
        optional.iter().try_for_each(|file| files.get(file).map(drop))?;
        if !files.get(WEIGHTS)? {
            let shards = SafeTensors::shard_files(&files).wait()?;
            shards
                .unwrap_or_else(|| vec![WEIGHTS.into()])
                .iter()
                .try_for_each(|it| files.need(it))?;
        }
        // A language model may be saved for embeddings.
        if files.listed().is_none_or(|it| it.contains(MODULES))
            && files.ask_for(MODULES)? == Presence::Present
        {
            embedding_files(&files)
                .wait()
                .unwrap_or_default()
                .iter()
                .try_for_each(|it| files.get(it).map(drop))?;
        }
        files.finish();
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Present,
    Absent,
    /// The server did not send it, and did not say that there is none.
    Doubtful,
}

/// A snapshot whose files are downloaded as they are opened, since one file may name others.
struct Fetching<'a> {
    hub: &'a Hub,
    client: &'a Client<'a>,
    repository: &'a Repository,
    commit: &'a str,
    verify: bool,
    folder: Folder,
    asked: Mutex<BTreeMap<String, Presence>>,
    listing: OnceLock<Option<BTreeSet<String>>>,
}

impl Fetching<'_> {
    fn asked(&self) -> MutexGuard<'_, BTreeMap<String, Presence>> {
        lock(&self.asked)
    }

    fn need(&self, file: &str) -> Result<()> {
        let model = &self.repository.id;
        let lack = format!("{model} has no {file}; choose a version of the model that has");
        if self.get(file)? { Ok(()) } else { Err(ErrorKind::Model(lack).into()) }
    }

    /// Says whether the file is now in the snapshot.
    fn get(&self, file: &str) -> Result<bool> {
        let known = self.asked().get(file).copied();
        let presence = known.map_or_else(|| self.ask_for(file), Ok)?;
        self.asked().insert(file.into(), presence);
        Ok(presence == Presence::Present)
    }

    fn ask_for(&self, file: &str) -> Result<Presence> {
        let Self { client, repository, commit, .. } = *self;
        if !stays_inside(file) {
            return Ok(Presence::Absent);
        }
        match client.describe(commit, file)? {
            Description::Present(remote) => {
                download::ensure(client, repository, &remote, self.verify, &self.hub.on_progress)?;
                Ok(Presence::Present)
            }
            Description::Absent => {
                repository.mark_absent(commit, file);
                Ok(Presence::Absent)
            }
            Description::NotServed => match self.listing(client)? {
                Some(listed) if listed.contains(file) => {
                    repository.unmark(commit, file);
                    Err(client.withheld(file))
                }
                Some(_) => Ok(Presence::Absent),
                None if self.folder.path().join(file).is_file() => Ok(Presence::Present),
                None => Ok(Presence::Doubtful),
            },
        }
    }

    /// The commit's files. The cache keeps the list, so that it knows of files that nobody asked for.
    fn listing(&self, client: &Client<'_>) -> Result<Option<&BTreeSet<String>>> {
        if self.listing.get().is_none() {
            let listed = client.list(self.commit)?.filter(|files| files.contains(CONFIG));
            listed.iter().for_each(|files| self.repository.record_listing(self.commit, files));
            self.listing.get_or_init(|| listed);
        }
        Ok(self.listing.get().and_then(Option::as_ref))
    }

    /// The same, if the server gives them at once.
    fn listed(&self) -> Option<&BTreeSet<String>> {
        self.listing(&self.client.hasty())
            .inspect_err(|error| tracing::debug!("the files are not listed: {error}"))
            .ok()?
    }

    fn finish(self) {
        let asked = self.asked();
        let doubtful =
            asked.iter().filter(|(file, it)| **it == Presence::Doubtful && *file != WEIGHTS);
        let doubtful: Vec<_> = doubtful.map(|(file, _)| file.as_str()).collect();
        if !doubtful.is_empty() {
            tracing::warn!(
                "{} runs without {}: the server answers 404, but does not confirm that the model lacks them",
                self.repository.id,
                doubtful.join(", ")
            );
        }
    }
}

impl Files for Fetching<'_> {
    fn name(&self) -> &str {
        self.folder.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        match self.get(file) {
            Ok(true) => self.folder.open(file),
            outcome => Box::pin(std::future::ready(outcome.map(|_| None))),
        }
    }
}
