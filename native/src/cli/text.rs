//! Text files, as people save them.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, bail};

use crate::cli::input::DASH;

/// A line that is not blank.
pub struct Line {
    /// As an editor counts it.
    pub number: usize,
    pub text: String,
}

impl Line {
    pub fn place(&self, file: &Path) -> String {
        format!("{}, line {}", name(file), self.number)
    }
}

/// What to call a file in a message.
pub fn name(file: &Path) -> String {
    if file == Path::new(DASH) { "standard input".into() } else { file.display().to_string() }
}

/// All of a file, or for a dash of standard input, as [`from_bytes`] gives it.
pub fn read(file: &Path) -> Result<String> {
    let mut piped = Vec::new();
    let bytes = match file == Path::new(DASH) {
        true => io::stdin().read_to_end(&mut piped).map(|_| piped),
        false => fs::read(file),
    };
    from_bytes(&bytes.with_context(|| format!("cannot read {}", name(file)))?, &name(file))
}

/// Takes UTF-8, or UTF-16 with a byte order mark, and gives `\n` for any kind of line end.
pub fn from_bytes(bytes: &[u8], name: &str) -> Result<String> {
    let (text, is_whole) = decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if !is_whole {
        let number = text.split('\n').count();
        bail!("{name}, line {number}: this is not UTF-8 text; save the file as UTF-8");
    }
    // Files that were joined have a byte order mark in the middle.
    let lines: Vec<_> = text.split('\n').map(|line| line.trim_start_matches('\u{feff}')).collect();
    Ok(lines.join("\n"))
}

/// The lines of what [`read`] gives, without the blank ones.
pub fn read_lines(file: &Path) -> Result<Vec<Line>> {
    let text = read(file)?;
    let lines = (1..).zip(text.split('\n')).filter(|(_, line)| !line.trim().is_empty());
    Ok(lines.map(|(number, text)| Line { number, text: text.into() }).collect())
}

/// The text up to the first thing that is none, and whether that is all.
fn decode(bytes: &[u8]) -> (String, bool) {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text: String =
            char::decode_utf16(pairs.iter().copied().map(unit)).map_while(Result::ok).collect();
        let is_whole = rest.is_empty() && text.encode_utf16().count() == pairs.len();
        (text, is_whole)
    };
    let (text, is_whole) = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => {
            let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            (valid.into(), valid.len() == bytes.len())
        }
    };
    // UTF-16 without a mark would otherwise pass for UTF-8.
    match text.split_once('\0') {
        Some((before, _)) => (before.into(), false),
        None => (text, is_whole),
    }
}
