//! Requests that outlast a busy server, and keep a token from other hosts.

use std::{sync::Arc, time::Duration};

use coracle::Error;
use ureq::{
    Agent, Body,
    http::{Response, Uri},
    tls::{RootCerts, TlsConfig},
};

/// Pauses for one request, as in huggingface_hub.
const MAX_PAUSES: u32 = 5;
/// The hub counts requests over five minutes, so a server that asks for much more is not just busy.
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// Why a request failed.
pub(super) enum Failure {
    /// No answer came, and one may come at the next try.
    Unreachable(Error),
    Refused(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Unreachable(error) | Failure::Refused(error)) = failure;
        error
    }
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
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout));
    config.build().into()
}

/// The scheme, host and port.
pub(super) fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    let (scheme, host) = (url.scheme_str()?, url.host()?);
    let port = url.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some(format!("{scheme}://{host}:{port}").to_lowercase())
}

/// Where the answer to a request for `url` redirects to.
pub(super) fn redirect(url: &str, response: &Response<Body>) -> Option<String> {
    let location = header(response, "location").filter(|_| response.status().is_redirection())?;
    let base: Uri = url.parse().ok()?;
    let (scheme, host) = (base.scheme_str()?, base.authority()?);
    Some(match location {
        _ if origin(location).is_some() => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", base.path().rsplit_once('/')?.0),
    })
}

/// The seconds that a server asks a client to wait.
pub(super) fn wait_asked_for(response: &Response<Body>) -> Option<u64> {
    // As in `"resolvers";r=0;t=55`: the requests that remain, and the seconds until there are more.
    let limit = |key: &str| {
        let mut fields = header(response, "ratelimit")?.split([';', ',']);
        fields.find_map(|it| it.replace(' ', "").strip_prefix(key)?.parse::<u64>().ok())
    };
    let until_reset = limit("t=").filter(|_| response.status() == 429 && limit("r=") == Some(0));
    until_reset.or_else(|| header(response, "retry-after")?.trim().parse().ok())
}

/// How long to wait before asking again, after so many earlier pauses, if waiting may help.
pub(super) fn pause(response: &Response<Body>, earlier: u32) -> Option<Duration> {
    let is_busy = matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504);
    let pause = Duration::from_secs(wait_asked_for(response).unwrap_or(1 << earlier.min(3)));
    // The server rounds its seconds, perhaps down.
    let margin = (pause / 4).min(Duration::from_secs(1));
    (is_busy && earlier < MAX_PAUSES && pause <= MAX_PAUSE).then(|| pause + margin)
}
