//! `strftime_now`: Python's `strftime` for a time without a zone, as it is on Linux.

use chrono::{DateTime, Datelike, Local, NaiveDateTime, Timelike};

const DAYS: &str = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday";
const MONTHS: &str =
    "January February March April May June July August September October November December";

/// What the local clock shows, in microseconds from the start of 1970 on that clock.
pub fn local_time() -> i64 {
    Local::now().naive_local().and_utc().timestamp_micros()
}

enum Field {
    Text(String),
    /// With its usual width, and what that is filled with.
    Number(i64, usize, char),
}

fn field(directive: char, time: i64) -> Option<Field> {
    let at: NaiveDateTime = DateTime::from_timestamp_micros(time)?.naive_utc();
    let text = |text: &str| Field::Text(text.into());
    let composite = |pattern| Field::Text(format(pattern, time));
    let zeros = |number: u32, width| Field::Number(number.into(), width, '0');
    let spaces = |number: u32| Field::Number(number.into(), 2, ' ');
    let (weekday, iso) = (at.weekday().num_days_from_sunday(), at.iso_week());
    let day = DAYS.split(' ').nth(weekday as usize)?;
    let month = MONTHS.split(' ').nth(at.month0() as usize)?;
    let (year, iso_year) = (at.year().cast_unsigned(), iso.year().cast_unsigned());
    let (is_afternoon, hour) = at.hour12();
    Some(match directive {
        'a' => text(&day[..3]),
        'A' => text(day),
        'b' | 'h' => text(&month[..3]),
        'B' => text(month),
        'c' => composite("%a %b %e %T %Y"),
        'C' => zeros(year / 100, 2),
        'd' => zeros(at.day(), 2),
        'D' | 'x' => composite("%m/%d/%y"),
        'e' => spaces(at.day()),
        'f' => zeros(at.nanosecond() / 1000, 6),
        'F' => composite("%Y-%m-%d"),
        'g' => zeros(iso_year % 100, 2),
        'G' => zeros(iso_year, 1),
        'H' => zeros(at.hour(), 2),
        'I' => zeros(hour, 2),
        'j' => zeros(at.ordinal(), 3),
        'k' => spaces(at.hour()),
        'l' => spaces(hour),
        'm' => zeros(at.month(), 2),
        'M' => zeros(at.minute(), 2),
        'n' => text("\n"),
        'p' => text(if is_afternoon { "PM" } else { "AM" }),
        'P' => text(if is_afternoon { "pm" } else { "am" }),
        'r' => composite("%I:%M:%S %p"),
        'R' => composite("%H:%M"),
        's' => Field::Number(at.and_local_timezone(Local).earliest()?.timestamp(), 1, ' '),
        'S' => zeros(at.second(), 2),
        't' => text("\t"),
        'T' | 'X' => composite("%H:%M:%S"),
        'u' => zeros(at.weekday().number_from_monday(), 1),
        'U' => zeros((at.ordinal0() + 7 - weekday) / 7, 2),
        'V' => zeros(iso.week(), 2),
        'w' => zeros(weekday, 1),
        'W' => zeros((at.ordinal0() + 7 - (weekday + 6) % 7) / 7, 2),
        'y' => zeros(year % 100, 2),
        'Y' => zeros(year, 1),
        'z' | 'Z' => text(""),
        '%' => text("%"),
        _ => return None,
    })
}

/// The text of the directive that `pattern` starts with, after its `%`, and the rest of the pattern.
fn directive(pattern: &str, time: i64) -> Option<(String, &str)> {
    let rest = pattern.trim_start_matches(['-', '_', '0', '^', '#']);
    let flags = &pattern[..pattern.len() - rest.len()];
    let (width, rest) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
    let width = if width.is_empty() { 0 } else { width.parse::<u8>().ok()?.into() };
    // The alternative forms are the usual ones in the C locale.
    let rest = rest.strip_prefix(['E', 'O']).unwrap_or(rest);
    let mut rest = if rest.starts_with(":z") { &rest[1..] } else { rest }.chars();
    let (name, padding) = (rest.next()?, flags.chars().rfind(|it| "-_0".contains(*it)));
    let (text, width, usual_fill) = match field(name, time)? {
        Field::Number(number, _, _) if padding == Some('-') => (number.to_string(), width, ' '),
        Field::Number(number, usual, fill) => (number.to_string(), usual.max(width), fill),
        Field::Text(text) if name == 'P' || name == 'p' && flags.contains('#') => {
            (text.to_ascii_lowercase(), width, ' ')
        }
        Field::Text(text)
            if flags.contains('^') || flags.contains('#') && "aAbBh".contains(name) =>
        {
            (text.to_ascii_uppercase(), width, ' ')
        }
        Field::Text(text) => (text, width, ' '),
    };
    let fill = padding.map_or(usual_fill, |it| if it == '0' { '0' } else { ' ' });
    Some((fill.to_string().repeat(width.saturating_sub(text.len())) + &text, rest.as_str()))
}

/// `time` is a [`local_time`]. What is no directive stays as it is.
pub fn format(mut pattern: &str, time: i64) -> String {
    let mut out = String::new();
    while let Some((before, after)) = pattern.split_once('%') {
        let text;
        (text, pattern) = directive(after, time).unwrap_or(("%".into(), after));
        out.extend([before, &text]);
    }
    out + pattern
}
