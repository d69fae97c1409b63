//! Standard input, for the commands that take texts.
//!
//! It is read only where the arguments call for it. A script may well hand on a pipe that stays
//! open, or whose lines are meant for its own loop.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::Path,
};

use anyhow::{Result, ensure};

use crate::cli::{output::note, text};

/// What stands for it in place of a text or a file.
pub const DASH: &str = "-";

/// For a command that was given no text, and so takes it from there.
pub fn require_piped(flag: &str) -> Result<()> {
    ensure!(!io::stdin().is_terminal(), "give {flag}, or pipe the text to standard input");
    note(format!("(there is no {flag}, so the text comes from standard input)"));
    Ok(())
}

/// Checks that it is asked for at most once. If it is not, says so where it may have something.
pub fn account_for(uses: usize, remedy: &str) -> Result<()> {
    ensure!(uses <= 1, "only one argument can be {DASH}, which stands for standard input");
    if uses == 0 && may_have_text().unwrap_or(false) {
        note(format!("(standard input is not read; {remedy})"));
    }
    Ok(())
}

/// Whether a file's name is one of those for it.
pub fn is_named_by(file: &Path) -> bool {
    [DASH, "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].iter().any(|it| file == Path::new(it))
}

/// The text of an argument. For a dash that is all of the input, less the end of its last line.
pub fn text_of(argument: &str) -> Result<String> {
    if argument != DASH {
        return Ok(argument.into());
    }
    let text = text::read(DASH.as_ref())?;
    ensure!(!text.trim().is_empty(), "standard input has no text");
    Ok(text.strip_suffix('\n').unwrap_or(&text).into())
}

/// Whether it is a pipe, or a file that is not empty.
#[cfg(unix)]
fn may_have_text() -> io::Result<bool> {
    use std::os::{fd::AsFd, unix::fs::FileTypeExt};
    let facts = File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()?;
    Ok(facts.len() > 0 || facts.file_type().is_fifo() || facts.file_type().is_socket())
}

/// The null device has no metadata there.
#[cfg(windows)]
fn may_have_text() -> io::Result<bool> {
    use std::os::windows::io::AsHandle;
    File::from(io::stdin().as_handle().try_clone_to_owned()?).metadata()?;
    Ok(!io::stdin().is_terminal())
}

/// The values of --text, with the lines of standard input for a dash. A blank line counts too, so that each line has its result
/// in the same place.
pub fn texts(given: &[String], verb: &str) -> Result<Vec<String>> {
    let mut given = given.to_vec();
    if given.is_empty() {
        require_piped("--text")?;
        given.push(DASH.into());
    }
    let dashes = given.iter().filter(|&it| it == DASH).count();
    account_for(dashes, &format!("to {verb} its lines too, add --text -"))?;
    if let Some(at) = given.iter().position(|it| it == DASH) {
        let piped = text::read(DASH.as_ref())?;
        ensure!(!piped.is_empty(), "standard input has no text");
        given.splice(at..=at, piped.lines().map(Into::into));
    }
    Ok(given)
}
