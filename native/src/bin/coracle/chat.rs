//! `coracle chat`

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::Result;
use coracle::models::{Generator, Message};
use serde_json::json;

use crate::{
    arguments::Chat,
    output::{note, print_result},
    reply::Reply,
    setup::{self, Loaded},
};

pub fn run(arguments: &Chat, json: bool) -> Result<()> {
    let Loaded { model, tokenizer, sampling, mut conversation } =
        setup::load(&arguments.generation)?;
    let (context_len, max_tokens) = (model.context_len(), arguments.generation.max_tokens);
    let mut generator = Generator::new(model, sampling);
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note("Type a message and press Enter. End the chat with Ctrl-D or Ctrl-C.");
    }

    let (mut turns, mut uploaded_last_step) = (Vec::new(), 0);
    let typed = std::iter::from_fn(|| read_turn(is_interactive).transpose());
    for text in arguments.prompt.clone().map(Ok).into_iter().chain(typed) {
        let held = conversation.messages().len();
        let prompt = match conversation.ask(
            &text?,
            &tokenizer,
            context_len,
            max_tokens.min(context_len / 2),
        ) {
            // One message that is too long should not cost a person the chat.
            Err(error @ coracle::Error::Context { .. }) if is_interactive => {
                note(error);
                continue;
            }
            prompt => prompt?,
        };
        let dropped = held + 1 - conversation.messages().len();
        if dropped > 0 {
            note(format!("(the context is full, so the {dropped} oldest messages were dropped)"));
        }
        let reply = Reply::generate(&mut generator, &tokenizer, prompt, max_tokens, !json)?;
        uploaded_last_step = reply.uploaded_last_step;
        turns.extend(json.then(|| reply.to_json()));
        conversation.push(Message::assistant(reply.text));
    }
    if json {
        print_result(json!({ "turns": turns }), generator.model().device(), uploaded_last_step)?;
    }
    Ok(())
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
