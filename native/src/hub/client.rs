//! The hub's HTTP interface.

use std::{sync::Arc, time::Duration};

use coracle::{Error, ErrorKind, Result};
use serde_json::Value;
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::cache::is_plain;

const MAX_REDIRECTS: u32 = 8;

/// What the hub says of one file.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// The SHA-256 of a large file, and Git's hash of a small one.
    pub etag: String,
    pub size: u64,
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    model: &'a str,
    token: Option<String>,
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn agent(timeout: Duration) -> Agent {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange; the other provider adds minutes to a build"
    )]
    let crypto = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(crypto))
        .build();
    let config = Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("coracle/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(MAX_REDIRECTS)
        // Large files come from another host, which must not see the token.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout));
    config.build().into()
}

impl<'a> Client<'a> {
    pub fn new(
        endpoint: &'a str,
        model: &'a str,
        token: Option<String>,
        timeout: Duration,
    ) -> Self {
        Self { agent: agent(timeout), endpoint: endpoint.trim_end_matches('/'), model, token }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{}", self.endpoint, self.model, file.replace(' ', "%20"))
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.header("Accept-Encoding", "identity").call().map_err(|error| {
            ErrorKind::Model(format!(
                "cannot reach {} to download {} ({error}); check the network, HF_ENDPOINT and the \
                 system's certificates",
                self.endpoint, self.model
            ))
        })?;
        match response.status().as_u16() {
            // The hub does not tell a model that is private from one that does not exist.
            401 | 403 => Err(self.unknown_model()),
            ..=399 | 404 | 416 => Ok(response),
            _ => Err(self.unexpected(format!("it answered {}", response.status()))),
        }
    }

    pub fn unknown_model(&self) -> Error {
        ErrorKind::Model(format!(
            "the model {} was not found: it is no folder here, and {} has no such model that you may \
             read; check the spelling, and for a private or gated model set HF_TOKEN",
            self.model, self.endpoint
        )).into()
    }

    pub fn unexpected(&self, problem: String) -> Error {
        ErrorKind::Model(format!(
            "cannot download {} from {}: {problem}; try again later",
            self.model, self.endpoint
        ))
        .into()
    }

    /// The names of the files on the main branch.
    pub fn list(&self) -> Result<Vec<String>> {
        // Not every mirror has both forms.
        for (suffix, key) in [("", "rfilename"), ("/tree/main?recursive=true", "path")] {
            let response = self.send(
                self.agent.get(format!("{}/api/models/{}{suffix}", self.endpoint, self.model)),
            )?;
            let text = response.into_body().read_to_string().unwrap_or_default();
            let json: Value = serde_json::from_str(&text).unwrap_or_default();
            if let Some(files) = json.get("siblings").unwrap_or(&json).as_array() {
                return Ok(files.iter().filter_map(|it| Some(it[key].as_str()?.into())).collect());
            }
        }
        Err(self.unknown_model())
    }

    /// `None` if the revision has no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>> {
        let mut url = self.url(revision, file);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            if response.status() == 404 {
                return Ok(None);
            }
            // A redirect to storage carries the facts itself. Others lead to them.
            let location =
                header(&response, "location").filter(|_| response.status().is_redirection());
            if let Some(location) =
                location.filter(|_| header(&response, "x-linked-size").is_none())
            {
                url = self.follow(location)?;
                continue;
            }
            let either = |first, second| header(&response, first).or(header(&response, second));
            let etag = either("x-linked-etag", "etag")
                .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
            let commit = if revision == "main" {
                header(&response, "x-repo-commit")
            } else {
                Some(revision)
            };
            return match (commit, etag, size) {
                (Some(commit), Some(etag), Some(size)) if is_plain(commit) && is_plain(etag) => {
                    Ok(Some(RemoteFile {
                        name: file.into(),
                        commit: commit.into(),
                        etag: etag.into(),
                        size,
                    }))
                }
                _ => {
                    Err(self
                        .unexpected(format!("its answer for {file} is not that of a model hub")))
                }
            };
        }
        Err(self.unexpected("it redirects without end".into()))
    }

    /// The address that a redirect names, if it stays on the hub, since the token goes with it.
    fn follow(&self, location: &str) -> Result<String> {
        let origin = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        match location.strip_prefix(&origin).unwrap_or(location) {
            path if path.starts_with('/') => Ok(format!("{origin}{path}")),
            _ => Err(ErrorKind::Model(format!(
                "{origin} redirects to {location}; set HF_ENDPOINT to the hub itself"
            ))
            .into()),
        }
    }

    /// Asks for a file from byte `start` on. The server may answer with all of it.
    pub fn get(&self, file: &RemoteFile, start: u64) -> Result<Response<Body>> {
        let request = self.agent.get(self.url(&file.commit, &file.name));
        self.send(if start > 0 {
            request.header("Range", format!("bytes={start}-"))
        } else {
            request
        })
    }
}
