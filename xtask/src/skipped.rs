//! What a run of the checks left out, for its summary.
//!
//! Stages and test programs append to one log. A line has a check's name, a tab, and why it was
//! skipped, or nothing if it ran.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use anyhow::Result;

use crate::shell::root;

pub const NO_REFERENCE: &str = "CORACLE_REFERENCE_DIR is not set";
pub const NOT_FULL: &str = "it runs under --full";

/// The folder of reference data. Checks that need it are skipped without it.
pub fn reference_folder() -> Option<PathBuf> {
    env::var_os("CORACLE_REFERENCE_DIR").filter(|it| !it.is_empty()).map(Into::into)
}

pub fn log() -> PathBuf {
    root().join("target/tmp/checks.log")
}

pub fn start() -> Result<()> {
    fs::create_dir_all(root().join("target/tmp"))?;
    Ok(fs::write(log(), "")?)
}

pub fn note(what: &str, why: &str) -> Result<()> {
    let mut file = File::options().append(true).open(log())?;
    Ok(file.write_all(format!("{what}\t{why}\n").as_bytes())?)
}

/// The lines to print. There are none if nothing was skipped.
pub fn summary() -> Result<Vec<String>> {
    let log = fs::read_to_string(log())?;
    let entries = || log.lines().filter_map(|line| line.split_once('\t'));
    // A test that one stage ignores may run in another.
    let mut accounted: BTreeSet<_> =
        entries().filter(|it| it.1.is_empty()).map(|it| it.0).collect();
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for (what, why) in entries().filter(|(what, _)| accounted.insert(what)) {
        by_reason.entry(why).or_default().push(what);
    }
    let section = |(why, names): (&str, Vec<&str>)| {
        let head = format!("Skipped ({}), each because {why}:", names.len());
        [head].into_iter().chain(shortened(&names).into_iter().map(|it| format!("    {it}")))
    };
    Ok(by_reason.into_iter().flat_map(section).collect())
}

/// A module with many tests among them gets one line.
fn shortened<'a>(names: &[&'a str]) -> Vec<String> {
    let module = |name: &'a str| name.split_once("::").map_or(name, |it| it.0);
    let lines = |tests: &[&'a str]| match tests.len() {
        ..=3 => tests.iter().map(|&it| it.into()).collect(),
        count => vec![format!("{count} tests in {}::", module(tests[0]))],
    };
    names.chunk_by(|a, b| module(a) == module(b)).flat_map(lines).collect()
}
