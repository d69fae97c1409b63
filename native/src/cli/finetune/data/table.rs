//! Tells a table from prose, for data whose name does not say.

use std::collections::BTreeSet;

/// Enough of the text to judge by.
const SAMPLE_BYTES: usize = 1 << 20;
const SAMPLE_ROWS: usize = 200;
/// A header may lie below so many rows of titles.
const TITLE_ROWS: usize = 5;
const USUAL_COLUMNS: &str = "answer category comment completion content context description id input \
                             instruction label messages output prompt query question rating response \
                             review role score sentence sentiment stars summary target text title tweet \
                             内容 回答 文本 标签 答案 评论 问题";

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

fn name_in(field: &str) -> &str {
    field.trim().trim_matches('"')
}

fn is_usual(field: &str) -> bool {
    let name = name_in(field).to_lowercase();
    USUAL_COLUMNS.split(' ').any(|it| it == name)
}

fn is_header(row: &[&str]) -> bool {
    let is_name = |it: &str| it.split(' ').count() <= 3 && !it.ends_with(['.', '?', '!']);
    row.iter().all(|it| is_name(name_in(it))) && row.iter().any(|it| is_usual(it))
}

/// Whether a row has only names such as programs give, whatever they mean.
fn has_identifiers(row: &[&str]) -> bool {
    let is_identifier = |name: &str| {
        name.starts_with(|it: char| it.is_ascii_lowercase())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
    };
    row.iter().all(|it| is_identifier(name_in(it)))
        && distinct(row.iter().map(|it| name_in(it))) == row.len()
}

/// A heading has a capital, and other headings may follow it.
fn is_lone_column(rows: &[Vec<&str>]) -> bool {
    let is_lone_name = |row: &Vec<&str>| row.len() == 1 && is_usual(row[0]);
    let Some((first, body)) = rows.split_first() else { return false };
    let name = name_in(first[0]);
    let is_for_text = ["text", "sentence"].iter().any(|it| it.eq_ignore_ascii_case(name));
    is_lone_name(first)
        && (is_for_text || has_identifiers(first))
        && (name == "text" || !body.iter().any(is_lone_name))
}

fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> usize {
    items.collect::<BTreeSet<_>>().len()
}

/// Whether at least so many tenths of the rows pass a test.
fn most(rows: &[Vec<&str>], tenths: usize, test: impl Fn(&[&str]) -> bool) -> bool {
    rows.iter().filter(|it| test(it)).count() * 10 >= rows.len() * tenths
}

/// Whether a column has few values for its rows, as one of labels or of speakers does.
fn repeats(rows: &[Vec<&str>], column: usize) -> bool {
    distinct(rows.iter().filter_map(|it| it.get(column))) * 2 <= distinct(rows.iter())
}

/// In a play a name and a tab come before each speech.
fn is_dialogue(rows: &[Vec<&str>]) -> bool {
    let speakers_return = repeats(rows, 0);
    let is_speaker = |name: &str| {
        name.starts_with(char::is_uppercase)
            && name.split(' ').count() <= 3
            && name.chars().all(|it| it.is_alphabetic() || " .:'-".contains(it))
            && (speakers_return || name.ends_with(':') || !name.contains(char::is_lowercase))
    };
    let is_speech = |text: &str| text.contains(char::is_alphabetic);
    most(rows, 8, |row| matches!(row, [name, text] if is_speaker(name) && is_speech(text)))
        && most(rows, 5, |row| row.last().is_some_and(|it| it.contains([' ', '.', '?', '!'])))
}

/// Chinese and Japanese have no space after a comma, so each one lies between two letters.
fn is_unspaced_prose(rows: &[Vec<&str>]) -> bool {
    let is_letter = |it: char| matches!(it, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}');
    let runs_on = |pair: &[&str]| {
        pair[0].ends_with(is_letter) && (pair[1].is_empty() || pair[1].starts_with(is_letter))
    };
    most(rows, 8, |row| row.windows(2).all(runs_on))
        && !(0..rows[0].len()).any(|at| !rows[0][at].is_empty() && repeats(rows, at))
}

fn is_table(rows: &[Vec<&str>], separator: char) -> bool {
    // Under a header, a separator that is left unquoted in a text does not make it prose.
    let has_header = |at: usize| {
        let (header, body) = (&rows[at], &rows[at + 1..]);
        let filled = body.iter().filter(|it| it.len() >= header.len()).count();
        header.len() > 1 && is_header(header) && (filled * 2 > body.len() || rows.len() == 1)
    };
    if (0..rows.len().min(TITLE_ROWS + 1)).any(has_header) || is_lone_column(rows) {
        return true;
    }
    let Some(first) = rows.first().filter(|it| rows.len() > 1 && it.len() > 1) else {
        return false;
    };
    // In prose a space follows a comma, and a tab or a semicolon may start or end each line.
    let has_fields = |row: &[&str]| {
        let is_tight = separator == '\t' || row[1..].iter().all(|it| !it.starts_with(' '));
        is_tight && row.iter().filter(|it| !it.trim().is_empty()).count() > 1
    };
    let is_even = most(rows, 9, |row| row.len() == first.len());
    let is_filled = has_fields(first) && most(rows, 9, |row| row.len() >= first.len());
    let is_prose = match separator {
        '\t' => is_dialogue(rows),
        _ => is_unspaced_prose(rows),
    };
    has_identifiers(first) && (is_even || is_filled)
        || is_even && most(rows, 8, has_fields) && !is_prose
}

/// What lies between the fields, if the text is a table.
pub fn separator(text: &str) -> Option<char> {
    [',', '\t', ';', '|'].into_iter().find(|&it| is_table(&rows(text, it), it))
}
