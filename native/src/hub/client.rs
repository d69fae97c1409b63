//! The hub's HTTP interface.

use std::{collections::BTreeSet, time::Duration};

use coracle::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::{Agent, Body, http::Response};

use super::{
    cache::{MAIN, Repository, is_hash, is_plain},
    http::{self, Failure, header},
    settings::Settings,
};

const MAX_REDIRECTS: u32 = 20;
/// How long a silent server is waited for when the cache will do.
const HASTY_TIMEOUT: Duration = Duration::from_secs(10);
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// What the hub says of one file.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// The SHA-256 of a large file, and Git's hash of a small one.
    pub etag: String,
    pub size: u64,
}

pub(super) enum Description {
    Present(RemoteFile),
    /// The hub says that the commit has no such file.
    Absent,
    /// A bare 404, which may come from a proxy or a mirror, and proves nothing.
    NotServed,
}

#[derive(Clone, Copy)]
enum Request {
    Head,
    /// From this byte on.
    Get(u64),
}

#[derive(Clone)]
pub(super) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    model: &'a str,
    /// The one that the user named. The hub says which commit that is.
    revision: &'a str,
    waits_if_busy: bool,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repository: &'a Repository) -> Self {
        let (model, revision) = (&repository.id, &repository.revision);
        Self {
            agent: http::agent(settings.timeout),
            settings,
            model,
            revision,
            waits_if_busy: true,
        }
    }

    /// One for questions that can go unanswered.
    pub fn hasty(&self) -> Self {
        let agent = http::agent(self.settings.timeout.min(HASTY_TIMEOUT));
        Self { agent, waits_if_busy: false, ..*self }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let (revision, file) = (revision.replace('/', "%2F"), utf8_percent_encode(file, ESCAPED));
        format!("{}/{}/resolve/{revision}/{file}", self.settings.endpoint, self.model)
    }

    /// Large files come from other hosts, which must not see the token.
    fn is_hub(&self, url: &str) -> bool {
        http::origin(url) == http::origin(&self.settings.endpoint)
    }

    fn send_once(&self, request: Request, url: &str) -> Result<Response<Body>, Failure> {
        let mut call = match request {
            Request::Head => self.agent.head(url),
            Request::Get(0) => self.agent.get(url),
            Request::Get(start) => self.agent.get(url).header("Range", format!("bytes={start}-")),
        };
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_hub(url)) {
            call = call.header("Authorization", format!("Bearer {token}"));
        }
        let call = call.header("Accept-Encoding", "identity").config().max_redirects(0).build();
        call.call().map_err(|error| {
            let problem = format!(
                "cannot reach {} to download {} ({error}); check the network, HF_ENDPOINT and the \
                 system's certificates",
                self.settings.endpoint, self.model
            );
            Failure::Unreachable(ErrorKind::Model(problem).into())
        })
    }

    /// Follows redirects, and waits while the server is busy. Returns the last URL too.
    fn send(&self, request: Request, url: &str) -> Result<(Response<Body>, String), Failure> {
        let (mut url, mut redirects, mut pauses) = (url.to_owned(), 0, 0);
        let mut commit = None;
        while redirects <= MAX_REDIRECTS {
            let mut response = self.send_once(request, &url)?;
            commit = response.headers().get("x-repo-commit").cloned().or(commit);
            // A redirect to storage carries the file's facts itself. Others lead to them.
            let has_facts =
                matches!(request, Request::Head) && header(&response, "x-linked-size").is_some();
            if let Some(target) = http::redirect(&url, &response).filter(|_| !has_facts) {
                (url, redirects) = (target, redirects + 1);
            } else if let Some(pause) =
                http::pause(&response, pauses).filter(|_| self.waits_if_busy)
            {
                let (status, seconds) = (response.status(), pause.as_secs());
                tracing::warn!("the hub answered {status}; asking again in {seconds} s");
                std::thread::sleep(pause);
                pauses += 1;
            } else {
                if let Some(commit) = commit {
                    response.headers_mut().insert("x-repo-commit", commit);
                }
                return Ok((response, url));
            }
        }
        Err(Failure::Refused(self.unexpected("it redirects without end".into())))
    }

    /// Like `send`, but an answer that concerns the whole model, or the server, is an error.
    fn ask(&self, request: Request, url: &str) -> Result<Response<Body>, Failure> {
        let (response, url) = self.send(request, url)?;
        let (status, code) = (response.status(), header(&response, "x-error-code"));
        let remark = header(&response, "x-error-message").map(|it| format!(" ({it})"));
        let remark = remark.unwrap_or_default();
        Err(Failure::Refused(match (status.as_u16(), code) {
            (401 | 403, _) if !self.is_hub(&url) => {
                self.unexpected(format!("the host that it redirects to answered {status}"))
            }
            (403, _) | (401.., Some("GatedRepo")) => ErrorKind::Model(format!(
                "{0} is a gated model, or your token may not read it: the hub answered {status}{remark}; \
                 ask for access at {1}/{0}, and {2}",
                self.model, self.settings.endpoint, self.token_advice()
            )).into(),
            (401, _) if remark.contains("Invalid credentials") => ErrorKind::Model(format!(
                "the hub does not accept the token{remark}; correct or unset HF_TOKEN, or run `hf auth login` again"
            )).into(),
            // The hub does not tell a model that is private from one that does not exist.
            (401, _) | (404, Some("RepoNotFound")) => self.unknown_model(),
            (404, Some("RevisionNotFound")) => self.no_such_revision(),
            (..=399 | 404 | 416, _) => return Ok(response),
            _ => {
                let wait = http::wait_asked_for(&response).map(|it| format!(", and asks for {it} s of rest"));
                self.unexpected(format!("it answered {status}{remark}{}", wait.unwrap_or_default()))
            }
        }))
    }

    fn no_such_revision(&self) -> Error {
        ErrorKind::Model(format!("{} has no such revision as {}", self.model, self.revision)).into()
    }

    fn token_advice(&self) -> &str {
        match self.settings.withholds_token {
            true => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps HF_TOKEN from being sent",
            false => "set HF_TOKEN to a token that may read it",
        }
    }

    pub fn unknown_model(&self) -> Error {
        let pin = if self.revision == MAIN { String::new() } else { format!("@{}", self.revision) };
        ErrorKind::Model(format!(
            "the model {}{pin} was not found: it is no folder here, and {} has no such model that you may \
             read; check the spelling, and for a private or gated model {}",
            self.model, self.settings.endpoint, self.token_advice()
        )).into()
    }

    pub fn withheld(&self, file: &str) -> Error {
        self.unexpected(format!("it lists {file}, but it or a proxy answers 404 for that"))
    }

    pub fn unexpected(&self, problem: String) -> Error {
        ErrorKind::Model(format!(
            "cannot download {} from {}: {problem}; try again later",
            self.model, self.settings.endpoint
        ))
        .into()
    }

    /// The names of all files of a revision, unless the server has no such list.
    pub fn list(&self, revision: &str) -> Result<Option<BTreeSet<String>>> {
        // Not every mirror has every form.
        let escaped = revision.replace('/', "%2F");
        let forms = [
            (String::new(), "rfilename"),
            (format!("/revision/{escaped}"), "rfilename"),
            (format!("/tree/{escaped}?recursive=true"), "path"),
        ];
        for (suffix, key) in forms {
            let url = format!("{}/api/models/{}{suffix}", self.settings.endpoint, self.model);
            let (response, _) = self.send(Request::Get(0), &url)?;
            if response.status() == 429 || response.status().is_server_error() {
                return Err(self.unexpected(format!("it answered {}", response.status())));
            }
            let is_one_page_of_many =
                header(&response, "link").is_some_and(|it| it.contains("next"));
            let text = response.into_body().read_to_string().unwrap_or_default();
            let json: Value = serde_json::from_str(&text).unwrap_or_default();
            // The first form is that of the main branch.
            let is_as_named = revision == self.revision && (revision == MAIN || !suffix.is_empty());
            let is_other_commit =
                !is_as_named && json["sha"].as_str().is_some_and(|it| it != revision);
            let files = json.get("siblings").unwrap_or(&json).as_array();
            if let Some(files) = files.filter(|_| !is_one_page_of_many && !is_other_commit) {
                return Ok(Some(
                    files.iter().filter_map(|it| Some(it[key].as_str()?.into())).collect(),
                ));
            }
        }
        Ok(None)
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<Description> {
        let response = self.ask(Request::Head, &self.url(revision, file))?;
        let commit = header(&response, "x-repo-commit");
        if response.status() == 404 {
            let is_from_hub = header(&response, "x-error-code") == Some("EntryNotFound");
            return Ok(if is_from_hub && commit.is_some() {
                Description::Absent
            } else {
                Description::NotServed
            });
        }
        let either = |first, second| header(&response, first).or(header(&response, second));
        let etag =
            either("x-linked-etag", "etag").map(|it| it.trim_start_matches("W/").trim_matches('"'));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        match (if revision == self.revision { commit } else { Some(revision) }, etag, size) {
            // A mirror may know of one revision alone.
            (Some(commit), ..)
                if is_hash(revision) && revision.len() == 40 && commit != revision =>
            {
                Err(self.no_such_revision())
            }
            (Some(commit), Some(etag), Some(size)) if is_plain(commit) && is_plain(etag) => {
                let (name, commit, etag) = (file.into(), commit.into(), etag.into());
                Ok(Description::Present(RemoteFile { name, commit, etag, size }))
            }
            _ => Err(self.unexpected(format!("its answer for {file} is not that of a model hub"))),
        }
    }

    /// Asks for a file from byte `start` on. The server may answer with all of it.
    pub fn get(&self, file: &RemoteFile, start: u64) -> Result<Response<Body>, Failure> {
        self.ask(Request::Get(start), &self.url(&file.commit, &file.name))
    }
}
