//! The tests that failed in a run of the checks, for its summary. Their own output is far above it,
//! among that of other stages.
//!
//! Test programs append to one log. A line has a test's name and its message.

use std::{fs, path::PathBuf};

use anyhow::Result;

use crate::shell::root;

const MOST_TESTS: usize = 12;
const MOST_CHARACTERS: usize = 700;

pub fn log() -> PathBuf {
    root().join("target/tmp/failures.log")
}

pub fn start() -> Result<()> {
    fs::create_dir_all(root().join("target/tmp"))?;
    Ok(fs::write(log(), "")?)
}

/// The lines to print. There are none if no test failed.
pub fn summary() -> Result<Vec<String>> {
    let failures = fs::read_to_string(log())?;
    let count = failures.lines().count();
    let head = (count > 0).then(|| format!("Failed ({count}), as {} lists:", log().display()));
    let shown = failures.lines().take(MOST_TESTS).map(|it| format!("    {it:.MOST_CHARACTERS$}"));
    Ok(head.into_iter().chain(shown).collect())
}
