//! Lays out one value, by Python's format specification.

use minijinja::{Error, State, Value, value::ValueKind};

use super::{arguments::repeat, invalid, printing};

/// No float has more digits than this.
const MAX_PRECISION: i64 = 1100;

pub struct Field {
    pub fill: char,
    /// One of `<>^`, or `=` for the fill to follow the sign.
    pub align: Option<char>,
    /// What a number starts with if it is not negative.
    pub sign: Option<char>,
    pub is_alternate: bool,
    pub width: i64,
    /// What goes between groups of digits.
    pub separator: Option<char>,
    pub precision: Option<i64>,
    pub kind: Option<char>,
}

/// Takes the next character, if it is one of these.
pub fn take(rest: &mut &str, any_of: &str) -> Option<char> {
    let next = rest.chars().next().filter(|&it| any_of.contains(it))?;
    *rest = &rest[next.len_utf8()..];
    Some(next)
}

/// No digits are zero.
pub fn take_number(rest: &mut &str) -> i64 {
    let digits = std::iter::from_fn(|| take(rest, "0123456789")?.to_digit(10));
    digits.fold(0, |number, digit| number.saturating_mul(10).saturating_add(digit.into()))
}

impl Field {
    /// From what follows the colon in a field of `str.format`.
    pub fn parse(layout: &str) -> Result<Self, Error> {
        let mut chars = layout.chars();
        let fill = chars.next().filter(|_| chars.as_str().starts_with(['<', '>', '^', '=']));
        let rest = &mut if fill.is_some() { chars.as_str() } else { layout };
        let (align, sign) = (take(rest, "<>^="), take(rest, "+- ").filter(|&it| it != '-'));
        let (is_alternate, zero) = (take(rest, "#").is_some(), take(rest, "0"));
        let field = Self {
            fill: fill.or(zero).unwrap_or(' '),
            align,
            sign,
            is_alternate,
            width: take_number(rest),
            separator: take(rest, ",_"),
            precision: take(rest, ".").map(|_| take_number(rest)),
            kind: take(rest, "sbcdoxXeEfFgG%"),
        };
        let unknown = || invalid(format!("the format {layout:?} is not supported"));
        rest.is_empty().then_some(field).ok_or_else(unknown)
    }

    /// Without the flags that `%` applies only to numbers.
    pub fn for_text(self) -> Self {
        let align = self.align.filter(|&it| it == '<').or(Some('>'));
        Self { fill: ' ', align, kind: None, ..self }
    }

    pub fn show(&self, state: &State<'_, '_>, value: &Value) -> Result<String, Error> {
        if let (Some(text), None | Some('s')) = (value.as_str(), self.kind) {
            let kept = self.precision.and_then(|it| usize::try_from(it).ok());
            let text: String = text.chars().take(kept.unwrap_or(usize::MAX)).collect();
            return self.padded(state, "", &text, '<');
        }
        let number =
            if value.kind() == ValueKind::Bool { &u8::from(value.is_true()).into() } else { value };
        let unfit = || invalid(format!("{value:?} does not fit its format"));
        if !number.is_number() || self.precision > Some(MAX_PRECISION) {
            return Err(unfit());
        }
        match (self.kind, number.is_integer()) {
            (Some('c'), true) => {
                let c = char::from_u32(number.clone().try_into()?).ok_or_else(unfit)?;
                self.padded(state, "", &c.to_string(), '>')
            }
            (None | Some('b' | 'd' | 'o' | 'x' | 'X'), true) => {
                self.integer(state, number.clone().try_into()?)
            }
            (Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | '%'), true) => {
                self.float(state, i128::try_from(number.clone())? as f64)
            }
            (None | Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | '%'), false) => {
                self.float(state, number.clone().try_into()?)
            }
            _ => Err(unfit()),
        }
    }

    fn integer(&self, state: &State<'_, '_>, number: i128) -> Result<String, Error> {
        let size = number.unsigned_abs();
        let (base, digits) = match self.kind {
            Some('b') => ("0b", format!("{size:b}")),
            Some('o') => ("0o", format!("{size:o}")),
            Some('x') => ("0x", format!("{size:x}")),
            Some('X') => ("0X", format!("{size:X}")),
            _ => ("", size.to_string()),
        };
        let digits =
            repeat(state, "0", self.precision.unwrap_or(0) - digits.len() as i64)? + &digits;
        let start = self.sign_for(number < 0) + if self.is_alternate { base } else { "" };
        self.number(state, &start, [&digits, ""], if base.is_empty() { 3 } else { 4 })
    }

    fn float(&self, state: &State<'_, '_>, number: f64) -> Result<String, Error> {
        let is_percent = self.kind == Some('%');
        let size = number.abs() * if is_percent { 100.0 } else { 1.0 };
        let mut text = if size.is_finite() { self.digits(size) } else { printing::float(size) };
        if matches!(self.kind, Some('E' | 'F' | 'G')) {
            text.make_ascii_uppercase();
        }
        text.extend(is_percent.then_some('%'));
        let parts = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
        let start = self.sign_for(number.is_sign_negative() && !number.is_nan());
        self.number(state, &start, parts.into(), 3)
    }

    /// A finite float that is not negative.
    fn digits(&self, size: f64) -> String {
        let precision = self.precision.unwrap_or(6) as usize;
        let scientific = |decimals: usize| {
            let text = format!("{size:.decimals$e}");
            let (digits, exponent) = text.split_once('e').unwrap_or_default();
            (digits.to_string(), exponent.parse::<i64>().ok())
        };
        let (mut digits, exponent) = match (self.kind, self.precision) {
            (Some('e' | 'E'), _) => scientific(precision),
            (Some('f' | 'F' | '%'), _) => (format!("{size:.precision$}"), None),
            (None, None) => {
                let text = printing::float(size);
                let (digits, exponent) = text.split_once('e').unwrap_or((&text, ""));
                (digits.into(), exponent.parse().ok())
            }
            (kind, _) => {
                let decimals = precision.max(1) - 1;
                // With no type, there must be room for a digit after the point.
                let plain = -4..=decimals as i64 - i64::from(kind.is_none());
                let (mut digits, exponent) = match scientific(decimals) {
                    (_, Some(exponent)) if plain.contains(&exponent) => {
                        (format!("{size:.*}", (decimals as i64 - exponent) as usize), None)
                    }
                    other => other,
                };
                if !self.is_alternate && digits.contains('.') {
                    digits.truncate(digits.trim_end_matches('0').trim_end_matches('.').len());
                }
                if kind.is_none() && exponent.is_none() && !digits.contains('.') {
                    digits += ".0";
                }
                (digits, exponent)
            }
        };
        if self.is_alternate && !digits.contains('.') {
            digits.push('.');
        }
        digits + &exponent.map(|it| format!("e{it:+03}")).unwrap_or_default()
    }

    fn sign_for(&self, is_negative: bool) -> String {
        is_negative.then_some('-').or(self.sign).into_iter().collect()
    }

    /// `whole` has the digits before the point, which are grouped.
    fn number(
        &self,
        state: &State<'_, '_>,
        start: &str,
        [whole, rest]: [&str; 2],
        group: i64,
    ) -> Result<String, Error> {
        let align = self.align.unwrap_or(if self.fill == '0' { '=' } else { '>' });
        let mut digits = whole.to_string();
        if let Some(separator) = self.separator.filter(|_| !whole.is_empty()) {
            // Zeros that fill the field are grouped too.
            if (self.fill, align) == ('0', '=') {
                let room = self.width - (start.len() + rest.len()) as i64;
                let count = room - (room - 1) / (group + 1);
                digits = repeat(state, "0", count - whole.len() as i64)? + whole;
            }
            let groups = digits.as_bytes().rchunks(group as usize).rev();
            digits = groups
                .map(String::from_utf8_lossy)
                .collect::<Vec<_>>()
                .join(&separator.to_string());
        }
        self.padded(state, start, &(digits + rest), align)
    }

    fn padded(
        &self,
        state: &State<'_, '_>,
        start: &str,
        text: &str,
        usual_align: char,
    ) -> Result<String, Error> {
        state.consume_fuel(text.len() as u64 / 8)?;
        let lacking = (self.width - (start.len() + text.chars().count()) as i64).max(0);
        let [before, within, after] = match self.align.unwrap_or(usual_align) {
            '<' => [0, 0, lacking],
            '^' => [lacking / 2, 0, lacking - lacking / 2],
            '=' => [0, lacking, 0],
            _ => [lacking, 0, 0],
        }
        .map(|count| repeat(state, &self.fill.to_string(), count));
        Ok(before? + start + &within? + text + &after?)
    }
}
