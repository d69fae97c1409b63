//! Jinja's filters, tests and functions, where minijinja's lack one or differ.

use std::sync::Arc;

use minijinja::{
    Environment, Error, State, Value, filters as theirs,
    value::{Enumerator, Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs},
};

use super::{
    arguments::{self, bind, integer, optional_string, split_named},
    format::with_percent,
    invalid, markup, methods,
    operators::OPERATORS,
    printing::{self, text},
};

type Filter = fn(&mut State<'_, '_>, &Value, &[Value]) -> Result<Value, Error>;

const FILTERS: [(&str, Filter); 18] = [
    ("center", |state, it, arguments| as_method(state, it, "center", arguments)),
    ("d", default),
    ("default", default),
    ("e", escape),
    ("escape", escape),
    ("float", |state, it, arguments| number(state, "float", it, arguments)),
    ("forceescape", |state, it, arguments| escape(state, &text(it)?.into(), arguments)),
    ("format", format),
    ("indent", indent),
    ("int", |state, it, arguments| number(state, "int", it, arguments)),
    ("join", join),
    ("last", |state, it, _| markup::like(it, builtin(state, "last", std::slice::from_ref(it))?)),
    ("safe", |_, it, _| Ok(Value::from_safe_string(text(it)?))),
    ("string", |_, it, _| as_string(it)),
    ("tojson", |state, it, arguments| printing::to_json(state, it, arguments)),
    ("trim", |state, it, arguments| as_method(state, it, "strip", arguments)),
    ("truncate", truncate),
    ("wordcount", |_, it, _| {
        let is_gap = |c: char| !c.is_alphanumeric() && c != '_';
        Ok(text(it)?.split(is_gap).filter(|it| !it.is_empty()).count().into())
    }),
];

pub fn add_to(environment: &mut Environment<'static>) {
    for (name, filter) in FILTERS {
        let call = move |state: &mut State<'_, '_>, it: &Value, rest: Rest<ValueOrKwargs>| {
            filter(state, it, &rest.into_values())
        };
        environment.add_filter(name, call);
    }
    for (_, name, operator) in OPERATORS {
        environment.add_filter(name, operator);
    }
    for name in ["map", "reject", "rejectattr", "select", "selectattr", "unique"] {
        environment.add_filter(
            name,
            move |state: &mut State<'_, '_>, rest: Rest<ValueOrKwargs>| {
                let items = builtin(state, name, &rest.into_values())?.try_iter()?.collect();
                Ok::<_, Error>(Value::from_object(Generated(items)))
            },
        );
    }
    // It lays values out as Rust does, and an error is better than other text.
    environment.remove_filter("pprint");
    environment.add_test("sequence", |it: &Value| {
        it.is_undefined() || it.len().is_some() && it.downcast_object_ref::<Generated>().is_none()
    });
    environment.add_test("callable", |it: &Value| it.kind() == ValueKind::Plain);
    environment.add_function("joiner", |separator: Option<Value>| {
        minijinja_contrib::globals::joiner(separator)
    });
    environment
        .add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
}

/// Calls one of minijinja's filters whose name is taken by one of these.
fn builtin(state: &mut State<'_, '_>, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let filter = match name {
        "float" => Value::from_function(theirs::float),
        "int" => Value::from_function(theirs::int),
        "last" => Value::from_function(theirs::last),
        "map" => Value::from_function(theirs::map),
        "reject" => Value::from_function(theirs::reject),
        "rejectattr" => Value::from_function(theirs::rejectattr),
        "select" => Value::from_function(theirs::select),
        "selectattr" => Value::from_function(theirs::selectattr),
        _ => Value::from_function(theirs::unique),
    };
    filter.call(state, arguments)
}

/// What is a generator in Jinja, and so true even if it has no item.
#[derive(Debug)]
struct Generated(Vec<Value>);

impl Object for Generated {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// Its text, which stays safe if it was.
fn as_string(value: &Value) -> Result<Value, Error> {
    markup::like(value, text(value)?.into())
}

fn as_method(
    state: &mut State<'_, '_>,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    methods::call(state, &as_string(value)?, method, arguments)
}

fn default(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [instead, also_if_false] = bind(arguments, ["default_value", "boolean"])?;
    Ok(match value.is_undefined() || also_if_false.is_true() && !value.is_true() {
        true if arguments.is_empty() => "".into(),
        true => instead,
        false => value.clone(),
    })
}

fn escape(_: &mut State<'_, '_>, value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(Value::from_safe_string(markup::escaped(value)?))
}

fn format(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let given = match split_named(arguments) {
        (placed, named) if named.is_undefined() => Tuple::from(placed.to_vec()).into(),
        ([], named) => named.clone(),
        _ => return Err(invalid("format takes arguments by their places or by their names")),
    };
    with_percent(state, &as_string(value)?, &given)
}

/// What is no number gives zero, and not an error.
fn number(
    state: &mut State<'_, '_>,
    kind: &str,
    value: &Value,
    arguments: &[Value],
) -> Result<Value, Error> {
    let [mut instead, base] = bind(arguments, ["default", "base"])?;
    if instead.is_undefined() {
        instead = if kind == "int" { 0.into() } else { 0.0.into() };
    }
    let value = value.as_str().map_or_else(|| value.clone(), |it| it.trim().into());
    builtin(state, kind, &[value, instead, base][..if kind == "int" { 3 } else { 2 }])
}

fn indent(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let (indent, text) = (arguments::indent(state, &width)?, text(value)? + "\n");
    let mut lines = Vec::new();
    for (at, line) in methods::lines(&text, false).into_iter().enumerate() {
        let is_indented =
            if at == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        lines.push(arguments::repeat(state, &indent, is_indented.into())? + line);
    }
    markup::like(value, lines.join("\n").into())
}

fn join(state: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let (separator, attribute, mut out) = (text(&separator)?, text(&attribute)?, String::new());
    for (at, mut item) in value.try_iter()?.enumerate() {
        for key in attribute.split_terminator('.') {
            item = item.get_item(&key.parse::<usize>().map_or(key.into(), Value::from))?;
        }
        let piece = [if at > 0 { &separator } else { "" }, &text(&item)?].concat();
        state.consume_fuel(1 + piece.len() as u64 / 8)?;
        out += &piece;
    }
    Ok(out.into())
}

fn truncate(_: &mut State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [length, cuts_words, end, leeway] =
        bind(arguments, ["length", "killwords", "end", "leeway"])?;
    let (text, length) = (text(value)?, integer(&length, 255)?);
    if text.chars().count() as i64 <= length.saturating_add(integer(&leeway, 5)?) {
        return as_string(value);
    }
    let end = optional_string(&end)?.unwrap_or("...");
    let room = usize::try_from(length.saturating_sub(end.chars().count() as i64));
    let room = room.map_err(|_| invalid("truncate's length is less than that of its end"))?;
    let kept: String = text.chars().take(room).collect();
    let words = kept.rsplit_once(' ').filter(|_| !cuts_words.is_true());
    let end = if value.is_safe() { &markup::escape(end) } else { end };
    markup::like(value, [words.map_or(kept.as_str(), |it| it.0), end].concat().into())
}
