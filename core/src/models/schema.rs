//! Holds replies to JSON schemas, with the llguidance crate.

use std::{fmt, sync::Arc};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use super::{Guide, LanguageModel, Tokenizer};
use crate::{Error, Result};

/// Enough for indented JSON. With no limit, a small model may write spaces to the end of its reply.
const SPACE: &str = r" ?|\n[ \t]{0,16}";

/// Makes [guides](Guide) for one vocabulary. Making it takes a moment, so keep it.
pub struct Schemas {
    factory: ParserFactory,
    /// Each with whether it ends a reply. The parser's own end token comes after them.
    are_ends: Arc<[bool]>,
}

fn failure(cause: impl fmt::Display) -> Error {
    // The lines after the first show the parser's state.
    let cause = cause.to_string();
    let cause = match cause.lines().next().unwrap_or_default() {
        line if line.contains("coerce_one_of") => {
            "these choices of a oneOf cannot be told apart; use anyOf"
        }
        line => line,
    };
    Error::invalid("JSON schema", cause)
}

impl Schemas {
    /// For the replies of this model.
    pub fn new(model: &LanguageModel, tokenizer: &Tokenizer) -> Result<Self> {
        Self::of_tokens(tokenizer.all_token_bytes(model.vocabulary_len()), model.end_tokens())
    }

    /// The same from [the bytes of each token](Tokenizer::all_token_bytes).
    pub fn of_tokens(mut tokens: Vec<Vec<u8>>, end_tokens: &[u32]) -> Result<Self> {
        let count = tokens.len() as u32;
        let are_ends: Arc<[bool]> = (0..count).map(|it| end_tokens.contains(&it)).collect();
        for (bytes, &is_end) in tokens.iter_mut().zip(&*are_ends) {
            // That byte marks the parser's special tokens, and is in no UTF-8.
            if is_end || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                bytes.clear();
            }
        }
        tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(count + 1, count), &tokens);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(failure)?;
        factory.quiet();
        Ok(Self { factory, are_ends })
    }

    /// A guide for one reply, from the text of a schema. Properties come in the schema's order. A
    /// keyword that cannot be enforced is an error.
    pub fn guide(&self, schema: &str) -> Result<Box<dyn Guide>> {
        let mut schema = match serde_json::from_str(schema).map_err(failure)? {
            Value::Bool(true) => json!({}),
            object @ Value::Object(_) => object,
            _ => return Err(failure("it must be an object")),
        };
        schema["x-guidance"] = json!({ "whitespace_pattern": SPACE });
        let parser = self.factory.create_parser(TopLevelGrammar::from_json_schema(schema));
        let matcher = Matcher::new(Ok(parser.map_err(failure)?));
        Ok(Box::new(SchemaGuide { matcher, are_ends: self.are_ends.clone() }))
    }
}

impl fmt::Debug for Schemas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Schemas({} tokens)", self.are_ends.len())
    }
}

struct SchemaGuide {
    matcher: Matcher,
    are_ends: Arc<[bool]>,
}

impl Guide for SchemaGuide {
    fn allowed(&mut self, last: Option<u32>) -> Result<Option<Vec<bool>>> {
        last.map_or(Ok(()), |it| self.matcher.consume_token(it)).map_err(failure)?;
        if self.matcher.is_stopped() {
            return Ok(None);
        }
        let mask = self.matcher.compute_mask().map_err(failure)?;
        let end = self.are_ends.len() as u32;
        let is_allowed = |(token, &is_end)| mask.is_allowed(if is_end { end } else { token });
        let allowed: Vec<_> = (0..).zip(&*self.are_ends).map(is_allowed).collect();
        match (allowed.contains(&true), mask.is_allowed(end)) {
            (true, _) => Ok(Some(allowed)),
            (false, true) => Ok(None),
            (false, false) => Err(failure("no token of the model can go on within it")),
        }
    }
}
