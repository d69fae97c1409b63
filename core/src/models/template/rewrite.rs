//! Changes a template's source, where the engine gives no other way to make it act as Jinja does.

use minijinja::Environment;

use super::{
    GENERATION,
    operators::{OPERATORS, SUBSCRIPT},
};

/// The arithmetic operators that bind less tightly than a filter or a power, the weakest first.
const LEVELS: [&[&str]; 3] = [&["+", "-"], &["~"], &["*", "/", "//", "%"]];
const BRACKETS: [(&str, &str); 3] = [("(", ")"), ("[", "]"), ("{", "}")];

/// The source for the engine to compile, or the fault in the template's syntax.
pub fn for_engine(
    name: &str,
    source: &str,
    environment: &Environment<'_>,
) -> Result<String, minijinja::Error> {
    // Jinja reads every kind of line end as "\n".
    let source = with_known_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
    // After this, brackets are known to match and to nest no deeper than the engine allows.
    environment.template_from_named_str(name, &source)?;
    Ok(with_operators_as_filters(&source))
}

/// The engine has no generation tags, so each becomes a filter with a scope of its own. And unlike
/// Jinja, it would drop the line end after a raw tag.
fn with_known_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let (tag, rest) = part.split_once("%}")?;
        let name = tag.trim_matches(['-', '+']).trim();
        let instead = match name {
            "generation" => &format!("with %}}{{% filter {GENERATION}"),
            "endgeneration" => "endfilter %}{% endwith",
            "raw" if !tag.ends_with(['-', '+']) => return Some(format!("{tag}+%}}{rest}")),
            _ => return None,
        };
        Some(format!("{}%}}{rest}", tag.replace(name, instead)))
    };
    let parts = source.split("{%").enumerate();
    let parts = parts.map(|(at, it)| rewrite(it).filter(|_| at > 0).unwrap_or_else(|| it.into()));
    parts.collect::<Vec<_>>().join("{%")
}

/// The engine's operators cannot be replaced, and its filters can. So `a ~ b` becomes `(a)|f(b)`.
/// A subscript becomes a method: `a[:b]` is `a.m([], [b])`.
fn with_operators_as_filters(source: &str) -> String {
    let (mut out, mut source) = (String::new(), Source(source));
    while let Some(at) = source.0.find('{') {
        out += source.take(at);
        match source.0.as_bytes().get(1) {
            Some(b'#') => out += source.take(source.0[2..].find("#}").map_or(2, |at| at + 4)),
            Some(b'{') => {
                out += source.take(start_len(source.0));
                out += &source.expressions("}}", ":");
            }
            Some(b'%') => {
                let name = tag_name(source.0);
                out += source.take(start_len(source.0));
                out += source.spaces();
                out += source.take(name.len());
                out += &source.expressions("%}", ":");
                if name == "raw" {
                    let mut tags = source.0.match_indices("{%").map(|it| it.0);
                    let end = tags.find(|&at| tag_name(&source.0[at..]) == "endraw");
                    out += source.take(end.unwrap_or(source.0.len()));
                }
            }
            _ => out += source.take(1),
        }
    }
    out + source.0
}

/// The length of a tag's opening, with its sign for white space.
fn start_len(tag: &str) -> usize {
    2 + usize::from(tag[2..].starts_with(['-', '+']))
}

fn tag_name(tag: &str) -> &str {
    let rest = tag[start_len(tag)..].trim_start();
    &rest[..word_len(rest)]
}

fn word_len(text: &str) -> usize {
    text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len())
}

fn token_len(text: &str) -> usize {
    let word = word_len(text);
    match text.as_bytes() {
        [quote @ (b'\'' | b'"'), rest @ ..] => {
            let mut is_escaped = false;
            let end = rest.iter().position(|byte| {
                let ends = byte == quote && !is_escaped;
                is_escaped = *byte == b'\\' && !is_escaped;
                ends
            });
            end.map_or(text.len(), |at| at + 2)
        }
        [b'0', b'x' | b'X', ..] => word,
        // The sign of an exponent is no operator.
        [b'0'..=b'9', ..] if text[..word].ends_with(['e', 'E']) => {
            word + usize::from(text[word..].starts_with(['-', '+']))
        }
        [b'*', b'*', ..] | [b'/', b'/', ..] => 2,
        _ => text.ceil_char_boundary(word.max(1)),
    }
}

/// What is still to be read.
struct Source<'a>(&'a str);

impl<'a> Source<'a> {
    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(len);
        self.0 = rest;
        taken
    }

    fn spaces(&mut self) -> &'a str {
        self.take(self.0.len() - self.0.trim_start().len())
    }

    /// Rewrites all up to `end`, which closes a tag or a bracket, and takes that too. `colon` is what
    /// a colon becomes.
    fn expressions(&mut self, end: &str, colon: &str) -> String {
        let (mut out, mut run) = (String::new(), Run::default());
        loop {
            run.last += self.spaces();
            let sign = usize::from(self.0.starts_with(['-', '+']));
            if self.0.is_empty() || self.0[sign..].starts_with(end) {
                return out + &run.rewritten() + self.take(self.0.len().min(sign + end.len()));
            }
            let token = self.take(token_len(self.0));
            if run.is_ended_by(token) {
                out += &std::mem::take(&mut run).rewritten();
                out += if token == ":" { colon } else { token };
            } else if token == "[" && run.follows_value && !run.follows_test {
                run.last += &format!(".{SUBSCRIPT}([{})", self.expressions("]", "], ["));
            } else {
                run.push(token);
                if let Some((_, close)) = BRACKETS.iter().find(|it| it.0 == token) {
                    run.last += &self.expressions(close, ":");
                }
            }
        }
    }
}

/// Operands with arithmetic operators between them.
#[derive(Default)]
struct Run<'a> {
    /// Each operand but the last, and the operator after it.
    earlier: Vec<(String, &'a str)>,
    last: String,
    /// The latest token.
    previous: Option<&'a str>,
    /// A value has just ended, so a sign is an operator, and a word may be one.
    follows_value: bool,
    /// The name of a test has just ended, so a bracket starts its argument.
    follows_test: bool,
}

impl<'a> Run<'a> {
    fn is_ended_by(&self, token: &str) -> bool {
        match token {
            "," | ":" | "=" | "!" | "<" | ">" => true,
            "not" | "in" => self.follows_value || self.previous.is_none(),
            "and" | "or" | "if" | "else" | "recursive" => self.follows_value,
            // These unpack arguments.
            "*" | "**" => self.previous.is_none(),
            _ => false,
        }
    }

    fn push(&mut self, token: &'a str) {
        let is_arithmetic = LEVELS.iter().any(|it| it.contains(&token));
        if is_arithmetic && self.follows_value {
            self.earlier.push((std::mem::take(&mut self.last), token));
        } else {
            self.last += token;
        }
        let needs_more = is_arithmetic || ["**", ".", "|", "is", "not"].contains(&token);
        self.follows_test = !self.follows_value && matches!(self.previous, Some("is" | "not"));
        self.follows_value = !needs_more || self.previous == Some(".");
        self.previous = Some(token);
    }

    fn rewritten(mut self) -> String {
        self.earlier.push((self.last, ""));
        joined(&self.earlier, &LEVELS)
    }
}

/// `operands` has the operator after each. That of the last does not count.
fn joined(operands: &[(String, &str)], levels: &[&[&str]]) -> String {
    let ([_, _, ..], [weakest, stronger @ ..]) = (operands, levels) else {
        return operands[0].0.clone();
    };
    let (mut out, mut operator, mut ends_in_filter) = (String::new(), "", false);
    for group in operands.split_inclusive(|it| weakest.contains(&it.1)) {
        let (right, filter) =
            (joined(group, stronger), OPERATORS.iter().find(|it| it.0 == operator));
        match filter {
            Some((_, name, _)) if ends_in_filter => out += &format!("|{name}({right})"),
            Some((_, name, _)) => out = format!(" ({out})|{name}({right})"),
            None => out += &format!("{operator}{right}"),
        }
        (operator, ends_in_filter) = (group[group.len() - 1].1, filter.is_some());
    }
    out
}
