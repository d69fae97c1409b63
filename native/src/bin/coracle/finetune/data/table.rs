//! Tells a table from prose, for data whose name does not say.

/// Enough of the text to judge by.
const SAMPLE_BYTES: usize = 1 << 20;
const SAMPLE_ROWS: usize = 200;
/// A header may lie below so many rows of titles.
const TITLE_ROWS: usize = 5;
const USUAL_COLUMNS: &str = "answer completion content id input instruction label messages output \
                             prompt question response role sentence text title";

/// The fields of the first rows that are not blank, each with its quotes.
fn rows(text: &str, separator: char) -> Vec<Vec<&str>> {
    let (mut rows, mut row, mut start, mut is_quoted) = (Vec::new(), Vec::new(), 0, false);
    let end = (text.len() <= SAMPLE_BYTES).then_some((text.len(), '\n'));
    for (at, c) in text.char_indices().take_while(|it| it.0 < SAMPLE_BYTES).chain(end) {
        if c == '"' && text[start..].starts_with('"') {
            is_quoted = !is_quoted;
        } else if !is_quoted && (c == separator || c == '\n') {
            row.push(&text[start..at]);
            start = at + 1;
            if c == '\n' {
                let row = std::mem::take(&mut row);
                rows.extend(row.iter().any(|it| !it.trim().is_empty()).then_some(row));
            }
        }
    }
    rows.truncate(SAMPLE_ROWS);
    rows
}

fn is_header(row: &[&str]) -> bool {
    let names = || row.iter().map(|it| it.trim().trim_matches('"').to_lowercase());
    let is_name = |it: String| it.split(' ').count() <= 3 && !it.ends_with(['.', '?', '!']);
    names().all(is_name) && names().any(|name| USUAL_COLUMNS.split(' ').any(|it| it == name))
}

fn is_table(rows: &[Vec<&str>], separator: char) -> bool {
    let is_even = |rows: &[Vec<&str>]| {
        let alike = rows.iter().filter(|it| it.len() == rows[0].len()).count();
        rows.len() > 1 && rows[0].len() > 1 && alike * 10 >= rows.len() * 9
    };
    // Under a header, a separator that is left unquoted in a text does not make it prose.
    let has_header = |at: usize| {
        let (header, body) = (&rows[at], &rows[at + 1..]);
        let filled = body.iter().filter(|it| it.len() >= header.len()).count();
        let is_lone_text = at == 0 && matches!(header[..], ["text" | "\"text\""]);
        is_header(header)
            && (header.len() > 1 || is_lone_text)
            && (filled * 2 > body.len() || rows.len() == 1)
    };
    // In prose a space follows a comma, and a tab or a semicolon may start or end each line.
    let has_fields = |row: &&Vec<&str>| {
        let is_tight = separator == '\t' || row[1..].iter().all(|it| !it.starts_with(' '));
        is_tight && row.iter().filter(|it| !it.trim().is_empty()).count() > 1
    };
    (0..rows.len().min(TITLE_ROWS + 1)).any(has_header)
        || is_even(rows) && rows.iter().filter(has_fields).count() * 10 >= rows.len() * 8
}

/// What lies between the fields, if the text is a table.
pub fn separator(text: &str) -> Option<char> {
    [',', '\t', ';', '|'].into_iter().find(|&it| is_table(&rows(text, it), it))
}
