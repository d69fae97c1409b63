//! Arguments as Python takes them: by their places, or by their names.

use minijinja::{Error, ErrorKind, State, Value};

use super::invalid;

/// Those given by their places, and a map of the others, which is undefined if there are none.
pub fn split_named(given: &[Value]) -> (&[Value], &Value) {
    match given.split_last() {
        Some((last, others)) if last.is_kwargs() => (others, last),
        _ => (given, &Value::UNDEFINED),
    }
}

/// The argument for each name. One that was not given is undefined.
pub fn bind<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (placed, named) = split_named(given);
    if placed.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound: [Value; N] =
        std::array::from_fn(|at| placed.get(at).cloned().unwrap_or_default());
    for name in named.try_iter()? {
        let at = names.iter().position(|&it| name.as_str() == Some(it));
        let at = at.ok_or_else(|| invalid(format!("there is no argument named {name}")))?;
        bound[at] = named.get_item(&name)?;
    }
    Ok(bound)
}

pub fn is_absent(value: &Value) -> bool {
    value.is_undefined() || value.is_none()
}

pub fn string(value: &Value) -> Result<&str, Error> {
    value.as_str().ok_or_else(|| invalid(format!("{value:?} is not a string")))
}

pub fn optional_string(value: &Value) -> Result<Option<&str>, Error> {
    (!is_absent(value)).then(|| string(value)).transpose()
}

pub fn integer(value: &Value, default: i64) -> Result<i64, Error> {
    if is_absent(value) { Ok(default) } else { value.clone().try_into() }
}

/// `count` copies of a text, paid for first, since a template may ask for any number.
pub fn repeat(state: &State<'_, '_>, text: &str, count: i64) -> Result<String, Error> {
    let count = count.max(0).cast_unsigned();
    state.consume_fuel(count.saturating_mul(text.len() as u64) / 8)?;
    Ok(text.repeat(count as usize))
}

/// An indent is a string, or a number of spaces.
pub fn indent(state: &State<'_, '_>, width: &Value) -> Result<String, Error> {
    width.as_str().map_or_else(|| repeat(state, " ", integer(width, 4)?), |it| Ok(it.into()))
}
