//! Fetches one file by range. Its data never enters wasm memory.

use js_sys::{Array, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::{Blob, ReadableStreamDefaultReader, ReadableStreamReadResult, Response};

use crate::{
    js::{Thrown, describe, ignore, settled_within, sleep},
    request::{Client, PATIENCE_SECONDS, discard},
};

/// A download gives up after so many requests in a row that bring nothing new.
const FRUITLESS_REQUESTS: u32 = 4;

/// What a server says of a file.
pub(crate) enum Answer {
    Absent,
    /// A web page came in its place.
    Page,
    /// With the status.
    Refused(u16),
    Present(Version),
}

pub(crate) struct Version {
    /// Whatever the server tells of `ETag` and `Last-Modified`.
    validators: [Option<String>; 2],
    pub size: Option<u64>,
}

impl Version {
    fn of(response: &Response) -> Self {
        let header = |name: &str| response.headers().get(name).ok().flatten();
        let in_range = header("content-range").and_then(|it| it.rsplit('/').next()?.parse().ok());
        let length = header("content-length").and_then(|it| it.parse().ok());
        Self {
            // A proxy that compresses a file marks its tag as weak.
            validators: ["etag", "last-modified"]
                .map(|name| Some(header(name)?.trim_start_matches("W/").into())),
            size: in_range.or(length).filter(|_| header("content-encoding").is_none()),
        }
    }

    /// It differs between versions of the file.
    pub fn stamp(&self) -> String {
        let [tag, date] = self.validators.each_ref().map(Option::as_deref);
        format!("{} {}", self.size.unwrap_or(0), tag.or(date).unwrap_or_default())
    }

    fn contradicts(&self, other: &Self) -> bool {
        let mut pairs = self.validators.iter().zip(&other.validators);
        pairs.find_map(|(a, b)| Some(a.as_ref()? != b.as_ref()?)).unwrap_or(false)
    }
}

impl Client {
    /// It fails if the server cannot be reached, or is out of order. Beside the answer is the commit,
    /// if the server is a hub and tells it.
    pub async fn ask(&self, url: &str) -> Thrown<(Answer, Option<String>)> {
        let response = match self.request("HEAD", url, Some(0)).await {
            Ok(response) if response.ok() || matches!(response.status(), 404 | 429) => response,
            // A server that stayed silent gets no second wait.
            Err(silence) if silence.is_string() => return Err(silence),
            // Signed addresses, and some small servers, take nothing but GET.
            _ => self.request("GET", url, Some(0)).await.inspect(discard)?,
        };
        // Development servers answer with the app's page for any file that they lack.
        let is_page =
            response.headers().get("content-type")?.is_some_and(|it| it.contains("text/html"));
        let answer = match response.status() {
            404 | 410 => Answer::Absent,
            200 | 206 if is_page => Answer::Page,
            // Where the range is hidden, the length may be that of a first part alone.
            206 if !response.headers().has("content-range")? => {
                let (part, whole) = (Version::of(&response), self.request("HEAD", url, None).await);
                let size = whole.ok().filter(Response::ok).and_then(|it| Version::of(&it).size);
                // Without a range it may be compressed, which makes a tiny file longer.
                let size = part.size.max(size.filter(|&size| size > 4096));
                Answer::Present(Version { size, ..part })
            }
            200 | 206 => Answer::Present(Version::of(&response)),
            416 => Answer::Present(Version { size: Some(0), ..Version::of(&response) }),
            status @ (401 | 403) => Answer::Refused(status),
            status => return Err(format!("the server answered {status}").into()),
        };
        Ok((answer, response.headers().get("x-repo-commit")?))
    }
}

/// The body of one response.
struct Body {
    reader: ReadableStreamDefaultReader,
    /// Where in the file its next byte lies.
    position: u64,
    is_whole_file: bool,
}

impl Drop for Body {
    fn drop(&mut self) {
        ignore(self.reader.cancel());
    }
}

pub(crate) struct Download<'a> {
    client: &'a Client,
    url: &'a str,
    version: &'a Version,
    /// How many of the file's bytes have come.
    pub position: u64,
    body: Option<Body>,
    /// What has come but was not taken yet.
    chunks: Array,
    pub held: u64,
    fruitless_requests: u32,
}

impl<'a> Download<'a> {
    pub fn new(client: &'a Client, url: &'a str, version: &'a Version, position: u64) -> Self {
        let chunks = Array::new();
        Self { client, url, version, position, body: None, chunks, held: 0, fruitless_requests: 0 }
    }

    /// Waits for more data, and returns false at the file's end. A connection that breaks is made
    /// again.
    pub async fn advance(&mut self) -> Result<bool, String> {
        loop {
            let cause = match self.read().await {
                Ok(has_more) => return Ok(has_more),
                Err(thrown) => describe(&thrown),
            };
            self.body = None;
            self.fruitless_requests += 1;
            if self.fruitless_requests >= FRUITLESS_REQUESTS || self.client.is_aborted() {
                return Err(format!("the download broke after {} bytes ({cause})", self.position));
            }
            if self.fruitless_requests > 1 {
                sleep((self.fruitless_requests - 1).pow(2)).await;
            }
        }
    }

    async fn read(&mut self) -> Thrown<bool> {
        let body = match &mut self.body {
            Some(body) => body,
            None if Some(self.position) == self.version.size => return Ok(false),
            None => match self.connect().await? {
                Some(body) => self.body.insert(body),
                None => return Ok(false),
            },
        };
        let next = settled_within::<ReadableStreamReadResult>(PATIENCE_SECONDS, body.reader.read())
            .await?
            .get_value();
        if let Some(chunk) = next.dyn_ref::<Uint8Array>() {
            // A server without ranges sends again what is here already.
            let known = (self.position - body.position).min(chunk.length().into()) as u32;
            let new = u64::from(chunk.length() - known);
            body.position += u64::from(chunk.length());
            if new > 0 {
                self.chunks.push(&chunk.subarray(known, chunk.length()));
                (self.position, self.held) = (self.position + new, self.held + new);
                self.fruitless_requests = 0;
            }
            return Ok(true);
        }
        match self.version.size {
            Some(size) if self.position >= size => Ok(false),
            None if body.is_whole_file && body.position == self.position => Ok(false),
            _ => Err("the server sent only a part of the file".into()),
        }
    }

    /// `None` if nothing is left.
    async fn connect(&self) -> Thrown<Option<Body>> {
        let response = self.client.request("GET", self.url, Some(self.position)).await?;
        // Another site's server may hide this header, and is then trusted.
        let range = response.headers().get("content-range")?;
        let start = range.and_then(|it| it.strip_prefix("bytes ")?.split('-').next()?.parse().ok());
        let problem = match (response.status(), start.unwrap_or(self.position), response.body()) {
            (416, ..) if self.version.size.is_none() => return Ok(None),
            (200 | 206, ..) if self.version.contradicts(&Version::of(&response)) => {
                "the file changed on the server".into()
            }
            (status @ (200 | 206), start, Some(body)) if start <= self.position => {
                let (reader, is_whole_file) = (body.get_reader().unchecked_into(), status == 200);
                let position = if is_whole_file { 0 } else { start };
                return Ok(Some(Body { reader, position, is_whole_file }));
            }
            (206, ..) => "the server sent another range than it was asked for".into(),
            (status, ..) => format!("the server answered {status}"),
        };
        discard(&response);
        Err(problem.into())
    }

    /// At most so many of the bytes that it holds. Call it as soon as it holds that many.
    pub fn take(&mut self, bytes: u64) -> Thrown<Blob> {
        let all = Blob::new_with_u8_array_sequence(&self.chunks)?;
        let taken = bytes.min(self.held);
        self.held -= taken;
        // What is over came with the last chunk.
        let last: Uint8Array = self.chunks.pop().unchecked_into();
        self.chunks = Array::new();
        if self.held > 0 {
            self.chunks.push(&last.subarray(last.length() - self.held as u32, last.length()));
        }
        all.slice_with_f64_and_f64(0.0, taken as f64)
    }
}
