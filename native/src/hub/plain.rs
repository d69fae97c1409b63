//! Downloads from outside the hub.

use std::{io::Read, path::Path, time::Duration};

use coracle::{Error, Result};

use super::http::agent;
use crate::write_atomically;

/// Downloads a file that fits in memory, such as a small dataset. It appears whole or not at all.
pub fn download_file(url: &str, path: impl AsRef<Path>) -> Result<()> {
    let failure = |cause: String| Error::file(url, format!("cannot download it ({cause})"));
    let response =
        agent(Duration::from_secs(30)).get(url).call().map_err(|it| failure(it.to_string()))?;
    if !response.status().is_success() {
        return Err(failure(format!("the server answered {}", response.status())));
    }
    let mut bytes = Vec::new();
    response
        .into_body()
        .into_reader()
        .read_to_end(&mut bytes)
        .map_err(|it| failure(it.to_string()))?;
    write_atomically(path, &bytes)
}
