//! The contents of `--data`, and what kind of file that is.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use serde_json::Value;

use super::{json, layout::Layouts, rows, table};
use crate::cli::{input::DASH, text};

const GZIP: &[u8] = b"\x1f\x8b";
/// How a list of messages begins in CSV, which doubles its quotes.
const CHAT_IN_A_CELL: &str = r#""[{"""#;
const PARQUET: &[u8] = b"PAR1\x15";
/// How files start that hold no text as they are.
const OTHER_FORMATS: [(&[u8], &str); 7] = [
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"PK\x03\x04", "a compressed ZIP archive, such as an .xlsx or .docx file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"%PDF-", "a PDF file"),
    (b"version https://git-lfs", "a Git LFS pointer, and not the data"),
];

pub struct Source {
    /// For messages.
    pub name: String,
    /// In lower case, and without `.gz`.
    extension: String,
    /// Its lines end in "\n", whatever they did in the file.
    pub text: String,
    /// Such a file has no text.
    parquet: Option<Bytes>,
}

impl Source {
    /// `-` is standard input.
    pub fn read(file: &Path) -> Result<Self> {
        let name = text::name(file);
        let bytes = if file == Path::new(DASH) { read_all(io::stdin()) } else { fs::read(file) };
        let mut bytes = bytes.with_context(|| format!("cannot read {name}"))?;
        if bytes.starts_with(GZIP) {
            bytes = read_all(MultiGzDecoder::new(&bytes[..]))
                .with_context(|| format!("{name} is compressed with gzip, and damaged"))?;
        }
        if let Some((_, format)) = OTHER_FORMATS.iter().find(|it| bytes.starts_with(it.0)) {
            bail!(
                "{name} is {format}; give plain text, JSON, JSONL, CSV or Parquet, as it is or gzipped"
            );
        }
        let (text, parquet) = match bytes.starts_with(PARQUET) {
            true => (String::new(), Some(bytes.into())),
            false => (text::from_bytes(&bytes, &name)?, None),
        };
        let plain = name.to_lowercase();
        let extension = Path::new(plain.trim_end_matches(".gz")).extension().unwrap_or_default();
        Ok(Self { extension: extension.to_string_lossy().into(), text, name, parquet })
    }

    /// Those that are not blank.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.split('\n').filter(|it| !it.trim().is_empty())
    }

    pub fn is_named_json(&self) -> bool {
        ["jsonl", "ndjson", "json"].contains(&self.extension.as_str())
    }

    /// Also if it only tries to be, so that a fault in it is an error, and is not trained on.
    pub fn is_json(&self) -> bool {
        let opens_record = |text: &str| {
            let text = text.trim_start_matches(|it: char| it == '[' || it.is_whitespace());
            text.strip_prefix('{').is_some_and(|it| it.trim_start().starts_with(['"', '\'']))
        };
        let first: Vec<_> = self.lines().filter(|it| !it.starts_with("```")).take(20).collect();
        let is_list = || {
            let mut lists = serde_json::Deserializer::from_str(&self.text).into_iter();
            lists.all(|it: serde_json::Result<Vec<Value>>| it.is_ok())
        };
        self.is_named_json()
            || opens_record(&self.text)
            || first.iter().filter(|it| opens_record(it)).count() * 2 > first.len()
            || is_list()
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.parquet.is_none()
    }

    /// For a message about the text from there on.
    pub fn place_of(&self, rest: &str) -> String {
        let before = &self.text[..self.text.len() - rest.len()];
        format!("{}, line {}", self.name, before.matches('\n').count() + 1)
    }

    fn is_named_table(&self) -> bool {
        ["csv", "tsv", "tab"].contains(&self.extension.as_str())
    }

    /// If not, it is plain text. Only a table has columns to name.
    pub fn has_records(&self, layouts: &Layouts<'_>) -> bool {
        self.parquet.is_some()
            || self.is_named_table()
            || self.is_json()
            || !layouts.columns.is_empty()
            || self.lines().take(20).any(|it| it.contains(CHAT_IN_A_CELL))
            || table::separator(&self.text).is_some()
    }

    pub fn for_each_record(
        &self,
        layouts: &Layouts<'_>,
        take: impl FnMut(Value) -> Result<()>,
    ) -> Result<()> {
        match &self.parquet {
            Some(file) => rows::for_each_in_parquet(&self.name, file.clone(), take),
            // The cells of a table may have lines of JSON.
            None if self.is_json()
                && (!self.is_named_table() || self.text.trim_start().starts_with(['{', '['])) =>
            {
                json::for_each(self, take)
            }
            None => rows::for_each_in_csv(self, layouts, take),
        }
    }
}

fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}
