//! `coracle chat`

use std::{
    io::{self, BufRead, IsTerminal, Write},
    sync::Once,
};

use anyhow::{Result, ensure};
use coracle::{
    ErrorKind,
    models::{Conversation, Generator, Message, StopReason, Tokenizer},
};
use serde_json::json;

use crate::cli::{
    arguments::Chat,
    devices::Devices,
    input::{self, DASH},
    output::note,
    reply::Reply,
    setup::{self, Loaded, USUAL_MAX_TOKENS},
};

struct Talk {
    generator: Generator,
    tokenizer: Tokenizer,
    conversation: Conversation,
    max_tokens: Option<usize>,
    show: bool,
}

pub fn run(arguments: &Chat, devices: &mut Devices<'_>, json: bool) -> Result<()> {
    ensure!(
        arguments.generation.system.as_deref() != Some(DASH),
        "standard input has the turns of a chat, so --system cannot be {DASH}"
    );
    let first = arguments.prompt.as_deref().map(input::text_of).transpose()?;
    let Loaded { model, tokenizer, sampling, conversation, aids } =
        setup::load(&arguments.generation, devices, 1)?;
    let (generator, max_tokens) =
        (aids.generator(&model, sampling)?, arguments.generation.max_tokens);
    let mut talk = Talk { generator, tokenizer, conversation, max_tokens, show: !json };
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note("Type a message and press Enter. End the chat with Ctrl-D or Ctrl-C.");
    }

    let (mut turns, mut uploaded_last_step) = (Vec::new(), 0);
    let typed = std::iter::from_fn(|| read_turn(is_interactive).transpose());
    for text in first.map(Ok).into_iter().chain(typed) {
        let reply = match talk.answer(&text?, devices) {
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
        devices.print_result(json!({ "turns": turns }), uploaded_last_step)?;
    }
    Ok(())
}

impl Talk {
    fn answer(&mut self, text: &str, devices: &Devices<'_>) -> Result<Reply> {
        let (model, mut asked) = (self.generator.model(), self.conversation.clone());
        let context = model.context_len();
        let own_limit = model.max_total_len().filter(|_| self.max_tokens.is_none());
        let limit = own_limit.map_or(context, |it| it.min(context));
        let room = self.max_tokens.unwrap_or(USUAL_MAX_TOKENS).min(limit / 2);
        // Old turns give way to the limit, but only the context refuses a message.
        let prompt = asked.ask(text, &self.tokenizer, context, context - limit + room)?;
        let dropped = self.conversation.messages().len() + 1 - asked.messages().len();
        if dropped > 0 {
            let cause = if limit < context {
                "the model's max_length is near"
            } else {
                "the context is full"
            };
            note(format!("({cause}, so the {dropped} oldest messages were dropped)"));
        }
        let reply = Reply::generate(
            &mut self.generator,
            (&self.tokenizer, devices),
            prompt,
            self.max_tokens,
            self.show,
        )?;
        let mark = match self.generator.stop_reason() {
            Some(StopReason::StopString) => self.tokenizer.turn_end().unwrap_or_default(),
            _ => String::new(),
        };
        asked.push(Message::assistant(without_turn_end(&reply.text, &mark)));
        self.conversation = asked;
        Ok(reply)
    }
}

/// A reply without as much of the mark that ends a turn as it has, since the template adds that.
fn without_turn_end<'a>(reply: &'a str, mark: &str) -> &'a str {
    let is_mark = |tail: &str| {
        [mark, mark.trim_start()].iter().any(|mark| {
            // The last token may reach past the mark.
            let rest = tail.strip_prefix(mark.trim_end()).filter(|_| !mark.trim().is_empty());
            mark.starts_with(tail)
                || rest.is_some_and(|it| !it.trim_end().contains(char::is_whitespace))
        })
    };
    reply.char_indices().find(|it| is_mark(&reply[it.0..])).map_or(reply, |it| &reply[..it.0])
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
        let text = str::from_utf8(&line).map_err(not_text)?.trim_start_matches('\u{feff}');
        if !text.trim().is_empty() {
            return Ok(Some(text.trim_end_matches(['\r', '\n']).into()));
        }
        if !is_interactive {
            static SAID: Once = Once::new();
            let remark = "(a blank line is no turn; --prompt - makes all of the input one turn)";
            SAID.call_once(|| note(remark));
        }
    }
}
