//! A chat's history.

mod chat;
mod message;

pub use self::{chat::Chat, message::Message};
use super::{Tokenizer, check_context};
use crate::Result;

/// Messages that are kept within a model's context by dropping the oldest turns.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    messages: Vec<Message>,
}

impl Conversation {
    /// Adds a message as it is, such as a system message or the model's reply.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// The messages that it still holds.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Adds what the user said, and returns the prompt for the reply.
    ///
    /// If that would leave less than `reply_len` tokens of the context, old turns are dropped;
    /// system messages stay. On an error the conversation is unchanged.
    pub fn ask(
        &mut self,
        text: &str,
        tokenizer: &Tokenizer,
        context_len: usize,
        reply_len: usize,
    ) -> Result<Vec<u32>> {
        let mut messages = self.messages.clone();
        messages.push(Message::user(text));
        let mut prompt = tokenizer.encode_chat(&messages)?;
        let room = context_len.saturating_sub(reply_len);
        // Dropping a turn shifts all positions and so voids the cache. Going well below the limit
        // keeps that from happening again on every turn.
        let target = if prompt.len() > room { room - room / 4 } else { room };
        if prompt.len() > target {
            let starts: Vec<_> =
                (0..messages.len()).filter(|&at| messages[at].role == "user").collect();
            let from = |start: usize| -> Vec<_> {
                let systems = messages[..start].iter().filter(|it| it.role == "system");
                systems.chain(&messages[start..]).cloned().collect()
            };
            let is_too_long = |&start: &usize| {
                tokenizer.encode_chat(&from(start)).is_ok_and(|it| it.len() > target)
            };
            let later = &starts[1..];
            if let Some(&start) = later.get(later.partition_point(is_too_long)).or(later.last()) {
                messages = from(start);
                prompt = tokenizer.encode_chat(&messages)?;
            }
        }
        check_context(prompt.len(), context_len)?;
        self.messages = messages;
        Ok(prompt)
    }
}
