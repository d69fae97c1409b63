//! A folder on a server, whose files go through the cache.

use std::{
    cell::{OnceCell, RefCell},
    sync::Arc,
};

use coracle::{BoxFuture, ByteSource, Error, ErrorKind, Result, formats::Files};
use js_sys::Array;
use web_sys::{AbortSignal, Blob};

use crate::{
    BlobSource,
    cache::{self, Entry, PART_BYTES, Record, Taken},
    download::{Answer, Download, Version},
    js::{Thrown, describe},
    request::Client,
    revision::Branch,
};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that are here, with those of an earlier visit.
    pub done: u64,
    /// The file's size, if the server tells it.
    pub total: Option<u64>,
    /// Why the file will not be there at the next visit, if so.
    pub cache_error: Option<&'a str>,
}

/// The files under a URL. Opening one downloads it into the [`cache`], unless that has
/// the version which the server has, or the server cannot be reached.
///
/// On a hub, every file comes from the commit that the first came from. To follow the branch, make
/// a new folder.
///
/// Where the cache is missing or full, the browser holds the data as a `Blob` until it is dropped.
#[must_use]
pub struct RemoteFolder {
    url: String,
    client: Client,
    is_cached: bool,
    on_progress: Box<dyn Fn(Progress<'_>)>,
    /// The folder at one commit, or `None` if the server has no commits.
    pinned: OnceCell<Option<String>>,
    /// The files of that commit, once they are needed.
    listed: OnceCell<Vec<String>>,
    taken: RefCell<Vec<Taken>>,
    /// Why a file came from the cache unchecked. The rest then do too, as the server's may be newer.
    outage: OnceCell<String>,
}

/// A file's entry in the cache, or why it has none.
type Keeping = Result<Entry, String>;

impl RemoteFolder {
    /// `url` is absolute, and the files' names are appended to its path.
    pub fn new(url: &str) -> Self {
        let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
        Self {
            url: format!("{}/{query}", path.trim_end_matches('/')),
            client: Client::default(),
            is_cached: true,
            on_progress: Box::new(|_| {}),
            pinned: OnceCell::new(),
            listed: OnceCell::new(),
            taken: RefCell::default(),
            outage: OnceCell::new(),
        }
    }

    /// A model on the Hugging Face hub, by an id such as `owner/name`.
    pub fn on_hub(id: &str) -> Self {
        Self::new(&format!("https://huggingface.co/{id}/resolve/main"))
    }

    /// Calls `report` as each file downloads, and once for a file that is cached.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + 'static) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// Sends a header, such as `Authorization`, with every request to the folder's origin, and to no other.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.client.headers.push((name.into(), value.into()));
        self
    }

    /// Stops downloading when the signal is aborted. What has come so far stays cached.
    pub fn signal(mut self, signal: AbortSignal) -> Self {
        self.client.signal = Some(signal);
        self
    }

    /// Neither reads nor writes the cache.
    pub fn without_cache(self) -> Self {
        Self { is_cached: false, ..self }
    }

    /// The names of the files in a folder on a hub. If that does not answer, those that are cached.
    pub async fn file_names(&self) -> Result<Vec<String>> {
        let cached = if self.is_cached { cache::file_names(self.name()).await } else { Vec::new() };
        let client = Client { is_hasty: !cached.is_empty(), ..self.client.clone() };
        let listed = match Branch::of(self.name()) {
            Some(branch) => branch.files(&client).await,
            None => Err("it is not on a hub".into()),
        };
        listed.or_else(|thrown| match cached.is_empty() {
            false => Ok(cached),
            true => Err(ErrorKind::Model(format!(
                "cannot list the files of {} ({}); check the name and the network, or give the file's URL",
                self.name(),
                describe(&thrown)
            ))
            .into()),
        })
    }

    fn url_of(&self, file: &str) -> String {
        let (folder, query) =
            (self.pinned().unwrap_or(self.name()), &self.url[self.name().len()..]);
        format!("{folder}{}{query}", escaped(file))
    }

    /// The first answer from a hub's branch pins the folder to its commit.
    async fn ask(&self, client: &Client, file: &str) -> Thrown<Answer> {
        let (mut answer, mut commit) = client.ask(&self.url_of(file)).await?;
        if let Some(branch) = Branch::of(self.name()).filter(|_| self.pinned.get().is_none()) {
            let folder = match &commit {
                Some(commit) => branch.at(commit),
                // A large file redirects to storage, and a browser hides what the hub said on the way.
                None => branch.look_up(client).await,
            };
            if self.pinned.get_or_init(|| folder).is_some() && commit.is_none() {
                (answer, commit) = client.ask(&self.url_of(file)).await?;
            }
        }
        // A 404 that names no commit may come from a proxy.
        if matches!(answer, Answer::Absent)
            && commit.is_none()
            && self.is_listed(client, file).await
        {
            return Err("the hub lists it, but the answer is 404".into());
        }
        Ok(answer)
    }

    fn pinned(&self) -> Option<&str> {
        self.pinned.get()?.as_deref()
    }

    async fn is_listed(&self, client: &Client, file: &str) -> bool {
        if let Some(commit) =
            self.pinned().and_then(Branch::of).filter(|_| self.listed.get().is_none())
        {
            let files = commit.files(client).await;
            self.listed.get_or_init(|| files.unwrap_or_default());
        }
        self.listed.get().is_some_and(|files| files.iter().any(|it| it == file))
    }

    fn take(&self, file: &str, stamp: Option<&str>) {
        let mut taken = self.taken.borrow_mut();
        taken.retain(|it| it.file != file);
        taken.push(Taken { file: file.into(), stamp: stamp.map(Into::into) });
    }

    async fn fetch(&self, file: &str) -> Result<Option<Vec<Blob>>, String> {
        let mut keeping = match self.is_cached {
            true => Entry::open(self.name(), file, self.client.signal.as_ref()).await,
            false => Err("the cache is turned off".into()),
        }
        .map_err(|thrown| describe(&thrown));
        if let Some(problem) = self.outage.get() {
            return self.without_server(file, &keeping, problem).await;
        }

        let record = keeping.as_ref().ok().and_then(Entry::record);
        let was_present = matches!(record, Some(Record::Present { .. }));
        let has_served = self.taken.borrow().iter().any(|it| it.stamp.is_some());
        // A busy server is not waited for if the cache will do.
        let is_hasty = record.is_some() && keeping.as_ref().is_ok_and(Entry::is_settled);
        let answer = self.ask(&Client { is_hasty, ..self.client.clone() }, file).await;
        let is_hub = self.pinned().is_some();
        let problem = match answer {
            Ok(Answer::Present(version)) => {
                let parts = self.download(file, &self.url_of(file), &version, keeping).await?;
                self.take(file, Some(&version.stamp()));
                return Ok(Some(parts));
            }
            Ok(Answer::Refused(status)) if was_present || is_hub || !has_served => {
                let advice = match status {
                    403 => {
                        "if the model is gated, ask for access on its page, and send a token in an Authorization header"
                    }
                    _ => {
                        "check the name, or send an Authorization header if it is private or gated"
                    }
                };
                format!("the server refuses access ({status}); {advice}")
            }
            Ok(Answer::Page) if was_present => "the server sent a web page in its place".into(),
            // Object stores refuse, so as not to tell which files they lack.
            Ok(Answer::Absent | Answer::Page | Answer::Refused(_)) => {
                self.note(&mut keeping, Record::Absent).await;
                self.take(file, None);
                return Ok(None);
            }
            Err(thrown) => {
                let advice = "check the network, and that the server allows this site (CORS)";
                format!("cannot fetch it ({}); {advice}", describe(&thrown))
            }
        };
        let cached = self.without_server(file, &keeping, &problem).await?;
        self.outage.get_or_init(|| problem);
        Ok(cached)
    }

    /// What the cache knows of a file, if that is all of it. Otherwise it fails with the `problem`.
    async fn without_server(
        &self,
        file: &str,
        keeping: &Keeping,
        problem: &str,
    ) -> Result<Option<Vec<Blob>>, String> {
        let is_usable = |entry: &&Entry| entry.has_files() && !self.client.is_aborted();
        let entry = keeping.as_ref().ok().filter(is_usable).ok_or(problem)?;
        if entry.was_never_read() && !self.taken.borrow().is_empty() {
            return Ok(None);
        }
        let stamp = entry.record().ok_or(problem)?.stamp();
        if !entry.belongs_with(&self.taken.borrow()) {
            return Err(format!("{problem}; the cached file is from another version of the model"));
        }
        let (parts, is_whole) = entry.parts().await.unwrap_or_default();
        if stamp.is_some() && !is_whole {
            return Err(problem.into());
        }
        self.take(file, stamp);
        Ok(stamp.map(|_| {
            self.report(file, size_of(&parts), Some(size_of(&parts)), keeping);
            parts
        }))
    }

    async fn note(&self, keeping: &mut Keeping, record: Record) {
        let taken = self.taken.borrow().clone();
        if let Ok(entry) = keeping
            && let Err(thrown) = entry.set_record(record, &taken).await
        {
            *keeping = Err(describe(&thrown));
        }
    }

    async fn download(
        &self,
        file: &str,
        url: &str,
        version: &Version,
        mut keeping: Keeping,
    ) -> Result<Vec<Blob>, String> {
        let stamp = version.stamp();
        let (mut parts, is_whole) = match keeping.as_ref().map(|it| (it, it.record())) {
            Ok((entry, Some(Record::Present { stamp: kept, .. }))) if *kept == stamp => {
                entry.parts().await.unwrap_or_default()
            }
            _ => Default::default(),
        };
        let mut download = Download::new(&self.client, url, version, size_of(&parts));
        if !is_whole {
            self.note(&mut keeping, Record::Present { stamp: stamp.clone(), size: None }).await;
            let mut has_more = true;
            while has_more {
                if Some(download.position) != version.size {
                    self.report(file, download.position, version.size, &keeping);
                }
                has_more = download.advance().await?;
                while download.held >= if has_more { PART_BYTES } else { 1 } {
                    let part = download.take(PART_BYTES).map_err(|thrown| describe(&thrown))?;
                    parts.push(keep(&mut keeping, parts.len(), part).await);
                }
            }
        }
        self.note(&mut keeping, Record::Present { stamp, size: Some(download.position) }).await;
        self.report(file, download.position, Some(download.position), &keeping);
        Ok(parts)
    }

    fn report(&self, file: &str, done: u64, total: Option<u64>, keeping: &Keeping) {
        let cache_error = keeping.as_ref().err().map(String::as_str);
        (self.on_progress)(Progress { file, done, total, cache_error });
    }
}

fn escaped(file: &str) -> String {
    String::from(js_sys::encode_uri_component(file)).replace("%2F", "/")
}

fn size_of(parts: &[Blob]) -> u64 {
    parts.iter().map(|part| part.size() as u64).sum()
}

/// The part on disk, or as it is if it cannot be written.
async fn keep(keeping: &mut Keeping, number: usize, part: Blob) -> Blob {
    let Ok(entry) = keeping else { return part };
    entry.write_part(number, &part).await.unwrap_or_else(|thrown| {
        *keeping = Err(describe(&thrown));
        part
    })
}

impl Files for RemoteFolder {
    /// The URL without its query, which may hold a secret that changes.
    fn name(&self) -> &str {
        self.url.split('?').next().unwrap_or_default()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async move {
            let name = format!("{}{}", self.name(), escaped(file));
            let parts = self.fetch(file).await.map_err(|cause| Error::file(&name, cause))?;
            let Some(parts) = parts else { return Ok(None) };
            // This copies nothing: the new blob refers to the parts.
            let whole = Blob::new_with_blob_sequence(&parts.iter().collect::<Array>());
            let whole = whole.map_err(|thrown| Error::file(&name, describe(&thrown)))?;
            Ok(Some(Arc::new(BlobSource::new(name, whole)) as _))
        })
    }
}
