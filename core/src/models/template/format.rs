//! Python's two ways to fill the fields of a string: `%` and `str.format`.

use minijinja::{Error, State, Value, value::ValueKind};

use super::{
    arguments::{integer, split_named, string},
    field::{Field, take, take_number},
    invalid, markup,
    printing::{repr, text},
};

/// What `!s`, `!r` and `!a` make of a value, and `%s`, `%r` and `%a`.
fn converted(value: &Value, conversion: char) -> Result<String, Error> {
    let in_ascii = |c: char| match u32::from(c) {
        ..0x80 => c.into(),
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x10000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    match conversion {
        's' => text(value),
        'r' => repr(value),
        'a' => Ok(repr(value)?.chars().map(in_ascii).collect()),
        _ => Err(invalid(format!("a format has the unknown conversion {conversion}"))),
    }
}

/// `pattern % given`.
pub fn with_percent(state: &State<'_, '_>, pattern: &Value, given: &Value) -> Result<Value, Error> {
    let items: Vec<_> =
        if given.is_tuple() { given.try_iter()?.collect() } else { vec![given.clone()] };
    let (mut items, mut rest, mut out) = (items.into_iter(), string(pattern)?, String::new());
    let mut next = || items.next().ok_or_else(|| invalid("a format has too few arguments"));
    while let Some((before, after)) = rest.split_once('%') {
        (out, rest) = (out + before, after);
        if take(&mut rest, "%").is_some() {
            out.push('%');
            continue;
        }
        let mut named = None;
        if let Some((key, after)) = rest.strip_prefix('(').and_then(|it| it.split_once(')')) {
            (named, rest) = (Some(lookup(given, key.into())?), after);
        }
        let mut field = percent_field(&mut rest, &mut next)?;
        let mut value = named.map_or_else(&mut next, Ok)?;
        match field.kind {
            Some(conversion @ ('s' | 'r' | 'a')) => {
                let is_escaped = pattern.is_safe() && !(value.is_safe() && conversion == 's');
                let text = converted(&value, conversion)?;
                state.consume_fuel(text.len() as u64 / 8)?;
                value = if is_escaped { markup::escape(&text) } else { text }.into();
                field = field.for_text();
            }
            Some('c') if value.as_str().is_some_and(|it| it.chars().count() == 1) => {
                field = Field { precision: None, ..field.for_text() };
            }
            Some('d' | 'i' | 'u') => {
                if value.is_number() && !value.is_integer() {
                    let whole = f64::try_from(value)?.trunc();
                    value = if whole.abs() < i128::MAX as f64 {
                        (whole as i128).into()
                    } else {
                        whole.into()
                    };
                }
                field.kind = Some('d');
            }
            Some('c' | 'o' | 'x' | 'X' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G') => {}
            _ => return Err(invalid("a format has a % that is not followed by a known type")),
        }
        out += &field.show(state, &value)?;
    }
    // Python lets whatever has keys or indices go unused.
    let may_be_unused = given.is_undefined() || given.as_object().is_some() && !given.is_tuple();
    if items.next().is_some() && !may_be_unused {
        return Err(invalid("a format has too many arguments"));
    }
    markup::like(pattern, (out + rest).into())
}

/// Reads what follows a `%` and its key. `next` gives the number for a `*`.
fn percent_field(
    rest: &mut &str,
    next: &mut impl FnMut() -> Result<Value, Error>,
) -> Result<Field, Error> {
    let flags: String = std::iter::from_fn(|| take(rest, "-+ #0")).collect();
    let mut number = |rest: &mut &str| match take(rest, "*") {
        Some(_) => integer(&next()?, 0),
        None => Ok(take_number(rest)),
    };
    let width = number(rest)?;
    let precision = take(rest, ".").map(|_| number(rest)).transpose()?;
    take(rest, "hlL");
    let (fill, align) = match flags.contains('-') || width < 0 {
        true => (' ', '<'),
        false if flags.contains('0') => ('0', '='),
        false => (' ', '>'),
    };
    Ok(Field {
        fill,
        align: Some(align),
        sign: ['+', ' '].into_iter().find(|&it| flags.contains(it)),
        is_alternate: flags.contains('#'),
        width: width.saturating_abs(),
        separator: None,
        precision: precision.map(|it| it.max(0)),
        kind: take(rest, "sracdiuoxXeEfFgG"),
    })
}

fn lookup(within: &Value, key: Value) -> Result<Value, Error> {
    let is_there = match within.kind() {
        ValueKind::Map => within.try_iter()?.any(|it| it == key),
        _ => key.as_usize().is_some_and(|at| Some(at) < within.len()),
    };
    if is_there { within.get_item(&key) } else { Err(invalid(format!("a format lacks {key:?}"))) }
}

/// `pattern.format(*arguments)`.
pub fn with_braces(
    state: &State<'_, '_>,
    pattern: &Value,
    arguments: &[Value],
) -> Result<Value, Error> {
    let (placed, named) = split_named(arguments);
    let (placed, escapes) = (placed.iter().cloned().collect(), pattern.is_safe());
    let mut braces = Braces { placed, named, escapes, count: 0 };
    markup::like(pattern, braces.fill(state, string(pattern)?, false)?.into())
}

struct Braces<'a> {
    placed: Value,
    named: &'a Value,
    escapes: bool,
    /// The fields so far that have no name.
    count: usize,
}

impl Braces<'_> {
    /// The layout of a field may have fields itself, but theirs may not.
    fn fill(
        &mut self,
        state: &State<'_, '_>,
        mut rest: &str,
        is_layout: bool,
    ) -> Result<String, Error> {
        let mut out = String::new();
        while let Some(at) = rest.find(['{', '}']) {
            let brace = &rest[at..=at];
            (out, rest) = (out + &rest[..at], &rest[at + 1..]);
            if take(&mut rest, brace).is_some() {
                out += brace;
                continue;
            }
            let mut depth = 1;
            let end = rest.bytes().position(|it| {
                depth += i32::from(it == b'{') - i32::from(it == b'}');
                depth == 0
            });
            let end = end.filter(|&end| brace == "{" && !(is_layout && rest[..end].contains('{')));
            let end = end.ok_or_else(|| invalid("the braces of a format do not match"))?;
            out += &self.field(state, &rest[..end])?;
            rest = &rest[end + 1..];
        }
        Ok(out + rest)
    }

    fn field(&mut self, state: &State<'_, '_>, inside: &str) -> Result<String, Error> {
        let (path, layout) = inside.split_once(':').unwrap_or((inside, ""));
        let (path, conversion) = path.split_once('!').unwrap_or((path, ""));
        let mut value = self.find(path)?;
        if let Some(conversion) = conversion.chars().next() {
            value = converted(&value, conversion)?.into();
        }
        // A precision may cut most of it off.
        state.consume_fuel(value.as_str().map_or(0, str::len) as u64 / 8)?;
        let shown = match self.fill(state, layout, true)?.as_str() {
            "" => text(&value)?,
            layout => Field::parse(layout)?.show(state, &value)?,
        };
        state.consume_fuel(shown.len() as u64 / 8)?;
        Ok(if self.escapes && !value.is_safe() { markup::escape(&shown) } else { shown })
    }

    /// The value at a path such as `0.name[2]`.
    fn find(&mut self, path: &str) -> Result<Value, Error> {
        let key = |it: &str| it.parse::<usize>().map_or(it.into(), Value::from);
        let mut steps = path.split(['.', '[']).map(|it| it.trim_end_matches(']'));
        let start = match steps.next().unwrap_or_default() {
            "" => {
                self.count += 1;
                lookup(&self.placed, (self.count - 1).into())
            }
            name if key(name).is_number() => lookup(&self.placed, key(name)),
            name => lookup(self.named, name.into()),
        };
        steps.try_fold(start?, |value, step| value.get_item(&key(step)))
    }
}
