//! The operators that do something else to strings in Jinja than in minijinja.

use std::sync::LazyLock;

use minijinja::{AutoEscape, Environment, Error, Expression, State, Value, value::ValueKind};

use super::{format, invalid, markup, printing::text};

type Operator = fn(&State<'_, '_>, &Value, &Value) -> Result<Value, Error>;

/// Each sign, the name of the filter that takes its place, and that filter.
pub const OPERATORS: [(&str, &str, Operator); 3] =
    [("+", "__add", add), ("~", "__join", join), ("%", "__remainder", remainder)];

/// The method that takes the place of `[]`.
pub const SUBSCRIPT: &str = "__subscript";

/// One of the engine's own operators, for the operands `a`, `b`, `c` and `d`.
type Usual = LazyLock<Expression<'static, 'static>>;

static SUM: Usual = LazyLock::new(|| compiled("a + b"));
static REMAINDER: Usual = LazyLock::new(|| compiled("a % b"));
static SLICE: Usual = LazyLock::new(|| compiled("a[b:c:d]"));

fn compiled(source: &'static str) -> Expression<'static, 'static> {
    static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(Environment::empty);
    ENGINE.compile_expression(source).expect("the syntax is right")
}

fn usual(operator: &Usual, operands: &[&Value]) -> Result<Value, Error> {
    let named = ["a", "b", "c", "d"].into_iter().zip(operands.iter().copied().cloned());
    // The error would name a line of that expression, and not of the template.
    let unplaced = |error: Error| invalid(error.detail().unwrap_or("an operand is undefined"));
    operator.eval(Value::from_pairs(named)).map_err(unplaced)
}

fn add(state: &State<'_, '_>, a: &Value, b: &Value) -> Result<Value, Error> {
    match (a.as_str(), b.as_str()) {
        (Some(_), Some(_)) if a.is_safe() || b.is_safe() => markup::joined(a, b),
        (Some(a), Some(b)) => Ok([a, b].concat().into()),
        _ => {
            state
                .consume_fuel([a, b].iter().filter_map(|it| it.len()).sum::<usize>() as u64 / 4)?;
            usual(&SUM, &[a, b])
        }
    }
}

fn join(state: &State<'_, '_>, a: &Value, b: &Value) -> Result<Value, Error> {
    if !matches!(state.auto_escape(), AutoEscape::None) && (a.is_safe() || b.is_safe()) {
        return markup::joined(a, b);
    }
    Ok((text(a)? + &text(b)?).into())
}

fn remainder(state: &State<'_, '_>, a: &Value, b: &Value) -> Result<Value, Error> {
    if a.as_str().is_some() {
        format::with_percent(state, a, b)
    } else {
        usual(&REMAINDER, &[a, b])
    }
}

/// Each part of the subscript is a list, which is empty if a slice leaves that part out.
pub fn subscript(state: &State<'_, '_>, value: &Value, parts: &[Value]) -> Result<Value, Error> {
    let part = |at: usize| {
        let given = parts.get(at).and_then(|it| it.try_iter().ok()?.next());
        given.unwrap_or(Value::from(()))
    };
    // A range or another lazy list is walked from its start.
    if value.kind() == ValueKind::Iterable {
        state.consume_fuel(value.len().unwrap_or_default() as u64 / 2)?;
    }
    let result = match parts {
        [_] => value.get_item(&part(0))?,
        _ => usual(&SLICE, &[value, &part(0), &part(1), &part(2)])?,
    };
    markup::like(value, result)
}
