//! The text of `--data`, and what kind of text it is.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, bail};
use flate2::read::MultiGzDecoder;

use super::table;
use crate::cli::{input::DASH, text};

const GZIP: &[u8] = b"\x1f\x8b";
/// How files start that hold no text as they are.
const OTHER_FORMATS: [(&[u8], &str); 8] = [
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"PK\x03\x04", "a compressed ZIP archive, such as an .xlsx or .docx file"),
    (b"PAR1\x15", "a Parquet file"),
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
            bail!("{name} is {format}; give plain text, JSON or JSONL, as it is or gzipped");
        }
        let text = text::from_bytes(&bytes, &name)?;
        let plain = name.to_lowercase();
        let extension = Path::new(plain.trim_end_matches(".gz")).extension().unwrap_or_default();
        Ok(Self { extension: extension.to_string_lossy().into(), text, name })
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
            lists.all(|it: serde_json::Result<Vec<serde_json::Value>>| it.is_ok())
        };
        self.is_named_json()
            || opens_record(&self.text)
            || first.iter().filter(|it| opens_record(it)).count() * 2 > first.len()
            || is_list()
    }

    pub fn refuse_table(&self) -> Result<()> {
        let (format, doubt) = match (self.extension.as_str(), table::separator(&self.text)) {
            ("tsv" | "tab", _) => ("TSV", ""),
            ("csv", _) => ("CSV", ""),
            (_, Some('\t')) => ("TSV", ", by its content"),
            (_, Some(_)) => ("CSV", ", by its content"),
            (_, None) => return Ok(()),
        };
        bail!(
            "{} is a {format} table{doubt}, and tables such as CSV are not read; write what is to be \
             learned as JSONL, with {{\"text\": ...}} or {{\"messages\": [...]}} on each line",
            self.name
        )
    }
}

fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}
