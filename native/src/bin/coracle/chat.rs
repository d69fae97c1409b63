//! `coracle chat`

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::Result;
use coracle::{
    ErrorKind,
    models::{Conversation, Generator, Message, Sampling, Tokenizer},
};
use serde_json::json;

use crate::{
    arguments::Chat,
    output::{note, print_result},
    reply::Reply,
    setup::{self, Loaded},
};

/// The KV cache grows by this many tokens.
const CONTEXT_STEP: usize = 256;

struct Talk {
    generator: Generator,
    sampling: Sampling,
    tokenizer: Tokenizer,
    conversation: Conversation,
    max_tokens: usize,
    show: bool,
}

pub fn run(arguments: &Chat, json: bool) -> Result<()> {
    let Loaded { model, tokenizer, sampling, conversation } = setup::load(&arguments.generation)?;
    let (generator, max_tokens) =
        (Generator::new(model, sampling.clone()), arguments.generation.max_tokens);
    let mut talk = Talk { generator, sampling, tokenizer, conversation, max_tokens, show: !json };
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note("Type a message and press Enter. End the chat with Ctrl-D or Ctrl-C.");
    }

    let (mut turns, mut uploaded_last_step) = (Vec::new(), 0);
    let typed = std::iter::from_fn(|| read_turn(is_interactive).transpose());
    for text in arguments.prompt.clone().map(Ok).into_iter().chain(typed) {
        let reply = match talk.answer(&text?) {
            // One message that is too long should not cost a person the chat.
            Err(error)
                if is_interactive
                    && matches!(
                        error.downcast_ref().map(coracle::Error::kind),
                        Some(ErrorKind::Context { .. })
                    ) =>
            {
                note(error);
                continue;
            }
            reply => reply?,
        };
        uploaded_last_step = reply.uploaded_last_step;
        turns.extend(json.then(|| reply.to_json()));
    }
    if json {
        print_result(
            json!({ "turns": turns }),
            talk.generator.model().device(),
            uploaded_last_step,
        )?;
    }
    Ok(())
}

impl Talk {
    /// The conversation with one more message, within a context, and its prompt.
    fn ask(&self, text: &str, context: usize) -> coracle::Result<(Conversation, Vec<u32>)> {
        let mut asked = self.conversation.clone();
        let prompt = asked.ask(text, &self.tokenizer, context, self.max_tokens.min(context / 2))?;
        Ok((asked, prompt))
    }

    /// A KV cache that outgrows the budget counts as a full context.
    fn answer(&mut self, text: &str) -> Result<Reply> {
        loop {
            let model = self.generator.model().clone();
            let (mut asked, prompt) = self.ask(text, model.context_len())?;
            let dropped = self.conversation.messages().len() + 1 - asked.messages().len();
            if dropped > 0 {
                note(format!(
                    "(the context is full, so the {dropped} oldest messages were dropped)"
                ));
            }
            let wanted = model.context_len().min(prompt.len().saturating_add(self.max_tokens));
            let smaller = wanted.saturating_sub(1) / CONTEXT_STEP * CONTEXT_STEP;
            let has_history = asked.messages().iter().any(|it| it.role == "assistant");
            match Reply::generate(
                &mut self.generator,
                &self.tokenizer,
                prompt,
                self.max_tokens,
                self.show,
            ) {
                Ok(reply) => {
                    asked.push(Message::assistant(&reply.text));
                    self.conversation = asked;
                    return Ok(reply);
                }
                Err(error)
                    if matches!(
                        error.downcast_ref().map(coracle::Error::kind),
                        Some(ErrorKind::Budget { .. })
                    ) && (has_history && self.ask(text, smaller).is_ok()) =>
                {
                    note(format!(
                        "(--gpu-memory is used up, so the context is now {smaller} tokens)"
                    ));
                    self.generator =
                        Generator::new(model.limit_context(smaller), self.sampling.clone());
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// The next line that is not blank, or `None` at the end of the input.
fn read_turn(is_interactive: bool) -> io::Result<Option<String>> {
    loop {
        if is_interactive {
            io::stderr().write_all(b"> ")?;
        }
        let mut line = Vec::new();
        if io::stdin().lock().read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        let not_text = |_| {
            io::Error::new(io::ErrorKind::InvalidData, "the input is not UTF-8; save it as UTF-8")
        };
        let text = str::from_utf8(&line).map_err(not_text)?.trim_start_matches('\u{feff}').trim();
        if !text.is_empty() {
            return Ok(Some(text.into()));
        }
    }
}
