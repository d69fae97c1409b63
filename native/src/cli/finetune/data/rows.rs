//! Records in tables: CSV with any usual separator, and Parquet.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use csv::{ReaderBuilder, StringRecord};
use parquet::{
    file::reader::SerializedFileReader,
    record::{Field, reader::RowIter},
};
use serde_json::Value;

use super::{
    layout::{Layouts, NO_LAYOUT},
    source::Source,
};

const SEPARATORS: [u8; 4] = *b",\t;|";
/// It is in no text. A table of one column is saved with no separator, and so with no quotes around one.
const NO_SEPARATOR: u8 = 0;
/// The header lies within so many rows, below any titles.
const MOST_TITLE_ROWS: usize = 20;

fn rows(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    // Rows of any length are allowed, and the text is UTF-8, so nothing fails.
    reader.into_records().flatten().filter(|row| row.iter().any(|it| !it.trim().is_empty()))
}

/// With `, ` between them, the cells begin with a space, and their quotes are not seen as such.
fn unpadded(cell: &str) -> String {
    let cell = cell.strip_prefix(' ').unwrap_or(cell);
    cell.strip_prefix('"')
        .and_then(|it| it.strip_suffix('"'))
        .map_or(cell.into(), |it| it.replace("\"\"", "\""))
}

/// The reader forgives a quote that is not closed, and then takes the following rows for a part of the cell.
fn has_sound_quotes(row: &StringRecord, text: &str) -> bool {
    let mut rest = text;
    row.iter().all(|cell| {
        let written = if rest.starts_with('"') {
            &format!("\"{}\"", cell.replace('"', "\"\""))
        } else {
            cell
        };
        rest.strip_prefix(written).map(|it| rest = it.get(1..).unwrap_or_default()).is_some()
    })
}

/// The separator, the number of rows above the header, and the names in that.
fn header(source: &Source, layouts: &Layouts<'_>) -> Result<(u8, usize, Vec<String>)> {
    let mut found = Vec::new();
    for separator in SEPARATORS.into_iter().chain([NO_SEPARATOR]) {
        for (at, row) in rows(&source.text, separator).take(MOST_TITLE_ROWS).enumerate() {
            let names: Vec<_> = row.iter().map(|it| unpadded(it).trim().to_owned()).collect();
            if (names.len() > 1 || separator == NO_SEPARATOR)
                && layouts.is_header(&names.iter().map(String::as_str).collect::<Vec<_>>())
            {
                found.push((separator, at, names));
            }
        }
    }
    // A title may be the word "Text", and a spreadsheet pads it with separators.
    let may_be_title = |names: &[String]| names.concat().eq_ignore_ascii_case("text");
    let first = source.lines().next().unwrap_or_default();
    found.into_iter().min_by_key(|it| (may_be_title(&it.2), it.1)).with_context(|| {
        format!(
            "{} is a CSV or TSV table with no header that fits, and starts with {:?}: {NO_LAYOUT}",
            source.name,
            format!("{first:.80}")
        )
    })
}

pub fn for_each_in_csv(
    source: &Source,
    layouts: &Layouts<'_>,
    mut take: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let (separator, titles, names) = header(source, layouts)?;
    let mut rows = rows(&source.text, separator).skip(titles);
    let header = rows.next().unwrap_or_default();
    let is_padded = header.len() > 1 && header.iter().skip(1).all(|it| it.starts_with(' '));
    let needed = names.iter().rposition(|it| !it.is_empty()).map_or(0, |it| it + 1);
    if let Some((_, name)) =
        names.iter().enumerate().find(|&(at, it)| !it.is_empty() && names[..at].contains(it))
    {
        bail!("{} has two columns \"{name}\"; rename one", source.name);
    }
    // Files that were joined repeat their header.
    for row in rows.filter(|it| *it != header) {
        let text = source.text[row.position().map_or(0, |it| it.byte() as usize)..]
            .trim_start_matches('\n');
        let cell = |(at, cell): (usize, &str)| {
            if is_padded && at > 0 { unpadded(cell) } else { cell.into() }
        };
        let mut read = || {
            ensure!(
                has_sound_quotes(&row, text),
                "a quote is not closed, or one within a cell is not doubled"
            );
            ensure!(
                row.len() >= needed && row.iter().skip(needed).all(|it| it.trim().is_empty()),
                "this row has {} cells, and the header {needed}; a cell with a separator or a line break needs quotes, with no space before them",
                row.len()
            );
            take(
                names
                    .iter()
                    .zip(row.iter().enumerate().map(cell))
                    .filter(|it| !it.0.is_empty())
                    .collect(),
            )
        };
        read().with_context(|| source.place_of(text))?;
    }
    Ok(())
}

/// The objects in a column share one set of keys, so each has nulls for the keys of all others.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(keys) => keys
            .into_iter()
            .filter(|it| !it.1.is_null())
            .map(|(key, it)| (key, without_nulls(it)))
            .collect(),
        other => other,
    }
}

pub fn for_each_in_parquet(
    name: &str,
    file: Bytes,
    mut take: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let damaged = || format!("{name} is a Parquet file that cannot be read");
    let cell = |(column, field): (&String, &Field)| match field {
        // Older writers do not mark their strings as such.
        Field::Bytes(bytes) => {
            (column.clone(), bytes.as_utf8().map_or_else(|_| bytes.data().into(), Value::from))
        }
        _ => (column.clone(), without_nulls(field.to_json_value())),
    };
    let file = SerializedFileReader::new(file).with_context(damaged)?;
    for (number, row) in (1..).zip(RowIter::from_file_into(Box::new(file))) {
        take(row.with_context(damaged)?.get_column_iter().map(cell).collect())
            .with_context(|| format!("{name}, row {number}"))?;
    }
    Ok(())
}
