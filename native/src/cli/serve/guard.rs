//! Who may use the server.
//!
//! Any page that a user opens can send requests to that user's own machine, and can read the answers if its
//! name is made to point there. So a request must name this machine, and must not come from another site.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use axum::{
    extract::Request,
    http::{StatusCode, uri::Authority},
};
use sha2::{Digest, Sha256};

use super::error::ApiError;
use crate::cli::arguments::Serve;

pub struct Guard {
    /// Hashes are compared, so that the time which that takes tells nothing of the key.
    key_hash: Option<[u8; 32]>,
    is_local: bool,
    other_hosts: Vec<String>,
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|it| it.to_str().unwrap_or_default())
}

fn without_brackets(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

impl Guard {
    /// It comes with the address to listen on.
    pub fn new(arguments: &Serve) -> Result<(Self, SocketAddr)> {
        let Serve { host, port, api_key, .. } = arguments;
        let found = (without_brackets(host), *port).to_socket_addrs().ok().and_then(Iterator::min);
        let address = found.with_context(|| format!("--host {host} is no address"))?;
        let is_local = address.ip().is_loopback();
        ensure!(api_key.as_deref().is_none_or(|it| !it.trim().is_empty()), "--api-key is empty");
        ensure!(
            is_local || api_key.is_some() || arguments.no_api_key,
            "others can reach {host}; pass --api-key, or --no-api-key to let anyone use the model"
        );
        let key_hash = api_key.as_ref().map(|it| Sha256::digest(it.trim()).into());
        Ok((Self { key_hash, is_local, other_hosts: arguments.allow_host.clone() }, address))
    }

    fn is_own(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = without_brackets(authority.host());
        let mut names = self.other_hosts.iter().map(String::as_str).chain(["localhost"]);
        name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
            || names.any(|it| it.eq_ignore_ascii_case(name))
    }

    pub fn check_origin(&self, request: &Request) -> Result<(), ApiError> {
        let refuse = |problem| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", problem));
        let host = header(request, "host").unwrap_or_default();
        if self.is_local && !self.is_own(host) {
            return refuse("this server answers to localhost alone; --allow-host adds a name");
        }
        let is_foreign = |origin: &str| {
            origin.split_once("://").is_none_or(|(_, it)| !it.eq_ignore_ascii_case(host))
        };
        let follows_link =
            request.uri().path() == "/" && header(request, "sec-fetch-mode") == Some("navigate");
        let is_of_other_site =
            header(request, "sec-fetch-site").is_some_and(|it| it.ends_with("-site"));
        if header(request, "origin").is_some_and(is_foreign) || (is_of_other_site && !follows_link)
        {
            return refuse("this server takes no request from the pages of other sites");
        }
        Ok(())
    }

    pub fn check_key(&self, request: &Request) -> Result<(), ApiError> {
        let given = header(request, "authorization").and_then(|it| it.split_once(' '));
        let given = given.filter(|it| it.0.eq_ignore_ascii_case("bearer"));
        if self.key_hash.is_none()
            || self.key_hash == given.map(|it| Sha256::digest(it.1.trim()).into())
        {
            return Ok(());
        }
        let problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", problem))
    }
}
