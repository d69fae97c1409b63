//! `coracle chat`

mod lines;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use coracle::{
    ErrorKind,
    models::{Conversation, Generator, Message, StopReason},
};
use serde_json::json;
use signal_hook::{consts::SIGINT, flag};

use self::lines::{Line, Lines};
use crate::cli::{
    arguments::Chat,
    devices::Devices,
    input::{self, DASH},
    output::note,
    reply::{Reply, Writer},
    setup::{self, Loaded, USUAL_MAX_TOKENS},
};

struct Talk<'a> {
    generator: Generator,
    writer: Writer<'a>,
    conversation: Conversation,
    show: bool,
}

pub fn run(arguments: &Chat, devices: &mut Devices<'_>, json: bool) -> Result<()> {
    ensure!(
        arguments.generation.system.as_deref() != Some(DASH),
        "standard input has the turns of a chat, so --system cannot be {DASH}"
    );
    let mut first = arguments.prompt.as_deref().map(input::text_of).transpose()?.map(Line::Message);
    let Loaded { model, tokenizer, sampling, conversation, aids } =
        setup::load(&arguments.generation, devices, 1)?;
    let writer = Writer::new(&arguments.generation.decoding, (&model, &tokenizer), devices)?;
    let mut lines = Lines::open()?;
    if lines.are_typed() {
        // A second Ctrl-C does not wait for the step.
        flag::register_conditional_default(SIGINT, writer.is_interrupted.clone())?;
        flag::register(SIGINT, writer.is_interrupted.clone())?;
    }
    let mut talk =
        Talk { generator: aids.generator(&model, sampling)?, writer, conversation, show: !json };

    let (mut turns, mut uploaded_last_step) = (Vec::new(), 0);
    loop {
        let text = match first.take().map_or_else(|| lines.next(), Ok)? {
            Line::Message(text) => text,
            Line::Exit => break,
            Line::Clear => {
                talk.keep_only(Conversation::default(), |it| it.role == "system");
                note("(the chat starts anew)");
                continue;
            }
            Line::System(text) => {
                match setup::opening(text, &tokenizer) {
                    Err(error) if lines.are_typed() => note(error),
                    opening => talk.keep_only(opening?, |it| it.role != "system"),
                }
                continue;
            }
        };
        let is_too_long = |error: &anyhow::Error| {
            matches!(
                error.downcast_ref().map(coracle::Error::kind),
                Some(ErrorKind::Context { .. })
            )
        };
        match talk.answer(&text) {
            // One message that is too long should not cost a person the chat.
            Err(error) if lines.are_typed() && is_too_long(&error) => note(error),
            reply => {
                let reply = reply?;
                uploaded_last_step = reply.uploaded_last_step;
                turns.extend(json.then(|| reply.to_json()));
            }
        }
    }
    if json {
        devices.print_result(json!({ "turns": turns }), uploaded_last_step)?;
    }
    Ok(())
}

impl Talk<'_> {
    /// The chat becomes `start`, and then those of its messages that pass.
    fn keep_only(&mut self, mut start: Conversation, test: fn(&&Message) -> bool) {
        self.conversation.messages().iter().filter(test).for_each(|it| start.push(it.clone()));
        self.conversation = start;
    }

    fn answer(&mut self, text: &str) -> Result<Reply> {
        let Writer { tokenizer, max_tokens, .. } = self.writer;
        let (model, mut asked) = (self.generator.model(), self.conversation.clone());
        let context = model.context_len();
        let own_limit = model.max_total_len().filter(|_| max_tokens.is_none());
        let limit = own_limit.map_or(context, |it| it.min(context));
        let room = max_tokens.unwrap_or(USUAL_MAX_TOKENS).min(limit / 2);
        // Old turns give way to the limit, but only the context refuses a message.
        let prompt = asked.ask(text, tokenizer, context, context - limit + room)?;
        let dropped = self.conversation.messages().len() + 1 - asked.messages().len();
        if dropped > 0 {
            let cause = if limit < context {
                "the model's max_length is near"
            } else {
                "the context is full"
            };
            note(format!("({cause}, so the {dropped} oldest messages were dropped)"));
        }
        self.writer.is_interrupted.store(false, Relaxed);
        let reply = self.writer.write(&mut self.generator, prompt, self.show)?;
        let mark = match self.generator.stop_reason() {
            Some(StopReason::StopString) => tokenizer.turn_end().unwrap_or_default(),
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
