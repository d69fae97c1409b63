//! Renders a model's Jinja chat template as transformers does.

use std::{collections::BTreeMap, ops::Range};

use minijinja::Environment;
use serde_json::{Value, json};
use web_time::{SystemTime, UNIX_EPOCH};

use super::Message;
use crate::{ErrorKind, Result};

/// Stops a template that loops without end. Real ones take a few hundred steps for a message.
const FUEL: u64 = 20_000_000;

pub(super) struct Template {
    source: String,
    /// `bos_token` and the like.
    special_tokens: BTreeMap<String, Value>,
}

impl Template {
    /// `config` is tokenizer_config.json.
    pub fn new(own_file: Option<String>, config: &Value) -> Option<Self> {
        let in_config = match &config["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|it| it["name"] == "default").map(|it| &it["template"])
            }
            single => Some(single),
        };
        // Jinja reads every kind of line end as "\n".
        let mut source =
            own_file.or_else(|| Some(in_config?.as_str()?.into()))?.replace("\r\n", "\n");
        // These tags only mark the assistant's text for training.
        for (tag, neutral) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(
                    &format!("{open} {tag} {close}"),
                    &format!("{open} {neutral} {close}"),
                );
            }
        }
        let special_tokens = config.as_object().into_iter().flatten().filter_map(|(key, token)| {
            let text = token.get("content").unwrap_or(token);
            (key.ends_with("_token") && text.is_string()).then(|| (key.clone(), text.clone()))
        });
        Some(Self { source, special_tokens: special_tokens.collect() })
    }

    /// A text that `asks` ends with the start of the assistant's next message.
    pub fn render(&self, messages: &[Message], asks: bool) -> Result<String> {
        let mut environment = Environment::new();
        let syntax = minijinja::syntax::SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build();
        environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("strftime_now", |format: &str| {
            let seconds =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            format_date(format, seconds / 86_400)
        });
        // Unlike Jinja, minijinja can iterate over none.
        environment
            .add_test("iterable", |it: minijinja::Value| !it.is_none() && it.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| -> Result<(), _> {
            Err(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message))
        });
        let mut context = self.special_tokens.clone();
        let given = [
            ("messages", json!(messages)),
            ("add_generation_prompt", json!(asks)),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        context.extend(given.map(|(name, value)| (name.into(), value)));
        environment.render_str(&self.source, minijinja::value::Serde(&context)).map_err(|error| {
            ErrorKind::Model(format!(
                "the model's chat template failed ({error}); a raw prompt skips it"
            ))
            .into()
        })
    }

    /// The text of a whole chat, and the bytes of it that the assistant says, with the mark that
    /// ends each of its turns.
    pub fn render_for_training(&self, messages: &[Message]) -> Result<(String, Vec<Range<usize>>)> {
        let common = |a: &str, b: &str| -> usize {
            a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|it| it.0.len_utf8()).sum()
        };
        let (text, mut spans) = (self.render(messages, false)?, Vec::<Range<usize>>::new());
        for (at, message) in messages.iter().enumerate().filter(|it| it.1.role == "assistant") {
            // Some templates show a turn differently once others follow it, so it is searched for.
            let (content, so_far) = (message.content.trim(), self.render(&messages[..=at], false)?);
            let start = match self.render(&messages[..at], true) {
                Ok(prompt) if at > 0 && text.starts_with(&prompt) => prompt.len(),
                // The turn starts where the text would change with its content.
                _ => {
                    let mut other = messages.to_vec();
                    other[at].content.insert(0, '\u{fffc}');
                    common(&self.render(&other, false)?, &text)
                }
            };
            let start = start.max(spans.last().map_or(0, |it| it.end));
            let end = match (text[start..].find(content), so_far.rsplit_once(content)) {
                _ if text.starts_with(&so_far) => so_far.len(),
                (Some(offset), Some((_, mark))) => {
                    let end = start + offset + content.len();
                    end + common(mark, &text[end..])
                }
                _ => {
                    let problem = format!("the model's chat template rewrites message {}", at + 1);
                    return Err(ErrorKind::Model(problem).into());
                }
            };
            spans.push(start..end);
        }
        Ok((text, spans))
    }
}

/// The date fields of `strftime`, for a day counted from 1 January 1970.
fn format_date(format: &str, mut day: u64) -> String {
    const MONTHS: &str =
        "January February March April May June July August September October November December";
    let (mut year, mut month) = (1970u64, 0);
    loop {
        let is_leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let days = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < days {
            break;
        }
        (day, year, month) = (day - days, year + u64::from(month == 11), (month + 1) % 12);
    }
    let name = MONTHS.split(' ').nth(month).unwrap_or_default();
    format
        .replace("%Y", &year.to_string())
        .replace("%m", &format!("{:02}", month + 1))
        .replace("%d", &format!("{:02}", day + 1))
        .replace("%B", name)
        .replace("%b", &name[..3])
}

#[cfg(test)]
mod tests {
    #[test]
    fn dates_are_formatted() {
        assert_eq!(super::format_date("%d %b %Y", 0), "01 Jan 1970");
        assert_eq!(super::format_date("%Y-%m-%d, %B", 19_782), "2024-02-29, February");
        assert_eq!(super::format_date("%Y-%m-%d", 20_818), "2026-12-31");
    }
}
