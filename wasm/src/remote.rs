//! A folder on a server, whose files go through the cache.

use std::{cell::Cell, sync::Arc};

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};
use js_sys::Array;
use web_sys::{AbortSignal, Blob};

use crate::{
    BlobSource,
    cache::{Entry, PART_BYTES, Record},
    download::{Answer, Client, Download, Version},
    js::describe,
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

/// The files under a URL. Opening one downloads it into the [`cache`](crate::cache), unless that has
/// the version which the server has, or the server cannot be reached.
///
/// Where the cache is missing or full, the browser holds the data as a `Blob` until it is dropped.
#[must_use]
pub struct RemoteFolder {
    url: String,
    client: Client,
    is_cached: bool,
    on_progress: Box<dyn Fn(Progress<'_>)>,
    has_served_a_file: Cell<bool>,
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
            has_served_a_file: Cell::new(false),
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

    /// Sends a header, such as `Authorization`, with every request.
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

    async fn fetch(&self, file: &str, url: &str) -> Result<Option<Vec<Blob>>, String> {
        let mut keeping = match self.is_cached {
            true => Entry::open(self.name(), file, self.client.signal.as_ref()).await,
            false => Err("the cache is turned off".into()),
        }
        .map_err(|thrown| describe(&thrown));

        let record = keeping.as_ref().ok().and_then(Entry::record);
        let was_present = matches!(record, Some(Record::Present { .. }));
        let problem = match self.client.ask(url).await {
            Ok(Answer::Present(version)) => {
                self.has_served_a_file.set(true);
                return self.download(file, url, &version, keeping).await.map(Some);
            }
            Ok(Answer::Refused(status)) if was_present || !self.has_served_a_file.get() => {
                let advice = "check the name, or send an Authorization header if it is private";
                format!("the server refuses access ({status}); {advice}")
            }
            Ok(Answer::Page) if was_present => "the server sent a web page in its place".into(),
            // Object stores refuse, so as not to tell which files they lack.
            Ok(Answer::Absent | Answer::Page | Answer::Refused(_)) => {
                note(&mut keeping, Record::Absent).await;
                return Ok(None);
            }
            Err(thrown) => {
                let advice = "check the network, and that the server allows this site (CORS)";
                format!("cannot fetch it ({}); {advice}", describe(&thrown))
            }
        };
        self.without_server(file, &keeping).await.ok_or(problem)
    }

    /// What the cache knows of a file, if that is all of it.
    async fn without_server(&self, file: &str, keeping: &Keeping) -> Option<Option<Vec<Blob>>> {
        let entry = keeping.as_ref().ok().filter(|_| !self.client.is_aborted())?;
        if entry.record()? == &Record::Absent {
            return entry.has_files().then_some(None);
        }
        let (parts, _) = entry.parts().await.ok().filter(|&(_, is_whole)| is_whole)?;
        self.report(file, size_of(&parts), Some(size_of(&parts)), keeping);
        Some(Some(parts))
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
            note(&mut keeping, Record::Present { stamp: stamp.clone(), size: None }).await;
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
            note(&mut keeping, Record::Present { stamp, size: Some(download.position) }).await;
        }
        self.report(file, download.position, Some(download.position), &keeping);
        Ok(parts)
    }

    fn report(&self, file: &str, done: u64, total: Option<u64>, keeping: &Keeping) {
        let cache_error = keeping.as_ref().err().map(String::as_str);
        (self.on_progress)(Progress { file, done, total, cache_error });
    }
}

fn size_of(parts: &[Blob]) -> u64 {
    parts.iter().map(|part| part.size() as u64).sum()
}

async fn note(keeping: &mut Keeping, record: Record) {
    if let Ok(entry) = keeping
        && let Err(thrown) = entry.set_record(record).await
    {
        *keeping = Err(describe(&thrown));
    }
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
            let path = String::from(js_sys::encode_uri_component(file)).replace("%2F", "/");
            let name = format!("{}{path}", self.name());
            let url = format!("{name}{}", &self.url[self.name().len()..]);
            let parts = self.fetch(file, &url).await.map_err(|cause| Error::file(&name, cause))?;
            let Some(parts) = parts else { return Ok(None) };
            // This copies nothing: the new blob refers to the parts.
            let whole = Blob::new_with_blob_sequence(&parts.iter().collect::<Array>());
            let whole = whole.map_err(|thrown| Error::file(&name, describe(&thrown)))?;
            Ok(Some(Arc::new(BlobSource::new(name, whole)) as _))
        })
    }
}
