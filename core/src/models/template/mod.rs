//! Renders a model's Jinja chat template as transformers does.
//!
//! minijinja is the engine. The files beside this one replace the parts in which it differs from
//! Jinja and Python.

mod arguments;
mod clock;
mod field;
mod filters;
mod format;
mod markup;
mod methods;
mod operators;
mod printing;
mod rewrite;
mod turns;
mod version_1;

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use minijinja::{AutoEscape, Environment, State, Value, syntax::SyntaxConfig};

pub(super) use self::{clock::local_time, version_1::Version1};
use super::conversation::Chat;
use crate::{Error, ErrorKind, Result};

/// Stops a template that loops without end. Real ones take a few hundred steps for a message.
const FUEL: u64 = 20_000_000;

/// The filter that stands for a generation tag, and the variable that has it leave marks.
const GENERATION: &str = "__generation";
/// Around the text of a generation tag. Unicode keeps these for a program's own use.
const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

pub(super) struct Template {
    environment: Environment<'static>,
    /// Why a template did not compile. That is no error until it is used.
    faults: BTreeMap<String, String>,
    /// `bos_token` and the like.
    special_tokens: Arc<BTreeMap<String, String>>,
    pub sources: BTreeMap<String, String>,
    pub shows_time: bool,
}

fn failure(cause: impl Display) -> Error {
    let message = format!("the model's chat template failed ({cause}); a raw prompt skips it");
    ErrorKind::Model(message).into()
}

fn invalid(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message.into())
}

/// The engine, with transformers' settings.
fn plain_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(FUEL));
    // Unlike Jinja, minijinja can iterate over none.
    environment.add_test("iterable", |it: &Value| !it.is_none() && it.try_iter().is_ok());
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, _> {
        Err(invalid(message.to_string()))
    });
    environment
}

impl Template {
    /// `sources` has the templates by their names.
    pub fn new(
        sources: BTreeMap<String, String>,
        special_tokens: Arc<BTreeMap<String, String>>,
    ) -> Self {
        let mut environment = plain_environment();
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_formatter(|out, state, value| {
            let is_plain = matches!(state.auto_escape(), AutoEscape::None);
            let text = if is_plain { printing::text(value) } else { markup::escaped(value) };
            Ok(out.write_str(&text?)?)
        });
        environment.set_unknown_method_callback(methods::call);
        filters::add_to(&mut environment);
        environment.add_filter(GENERATION, |state: &State<'_, '_>, text: &str| {
            let [open, close] = MARKS;
            let marks = state.lookup(GENERATION).is_some_and(|it| it.is_true());
            if marks { format!("{open}{text}{close}") } else { text.into() }
        });
        let (mut faults, mut shows_time) = (BTreeMap::new(), false);
        for (name, source) in &sources {
            shows_time |= source.contains("strftime_now");
            let source = rewrite::for_engine(name, source, &environment);
            if let Err(error) =
                source.and_then(|it| environment.add_template_owned(name.clone(), it))
            {
                faults.insert(name.clone(), error.to_string());
            }
        }
        Self { environment, faults, special_tokens, sources, shows_time }
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.sources.values().any(|it| it.contains(text))
    }

    /// A text that `asks` ends with the start of the assistant's next message. `time` is a
    /// [`local_time`].
    pub fn render(&self, chat: &Chat, asks: bool, time: i64) -> Result<String> {
        self.render_with(chat, "add_generation_prompt", asks, time)
    }

    fn choose(&self, chat: &Chat) -> Result<minijinja::Template<'_, '_>> {
        let has_tools = chat.variables.iter().any(|it| it.0 == "tools" && !it.1.is_none());
        for name in [TOOL_USE, DEFAULT].into_iter().skip(usize::from(!has_tools)) {
            if let Some(fault) = self.faults.get(name) {
                return Err(failure(fault));
            } else if let Ok(template) = self.environment.get_template(name) {
                return Ok(template);
            }
        }
        Err(failure("it has named templates, and none is named default"))
    }

    fn render_with(&self, chat: &Chat, flag: &str, is_set: bool, time: i64) -> Result<String> {
        let tokens = self.special_tokens.iter().map(|(name, it)| (name.as_str(), it.into()));
        let usual = [
            ("tools", Value::from(())),
            ("documents", Value::from(())),
            ("strftime_now", Value::from_function(move |it: &str| clock::format(it, time))),
        ];
        let variables = chat.variables.iter().map(|(name, it)| (name.as_str(), it.clone()));
        let own = [
            ("messages", chat.messages.iter().map(|it| it.to_value()).collect()),
            ("add_generation_prompt", false.into()),
            (flag, is_set.into()),
        ];
        let context = Value::from_pairs(tokens.chain(usual).chain(variables).chain(own));
        self.choose(chat)?.render(context).map_err(failure)
    }
}
