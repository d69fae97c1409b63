//! Which parts of a chat's text the assistant says.

use std::ops::Range;

use super::{GENERATION, MARKS, Template};
use crate::{
    Error, ErrorKind, Result,
    models::conversation::{Chat, Message},
};

/// The content of a message that stands in for another, and is found again in the text.
const STAND_IN: &str = "\u{fffc}";

/// Up to this message, a turn is found by rendering all that come before it.
const SHORT_CHAT: usize = 16;

/// The bytes with which both texts start.
pub fn common(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|it| it.0.len_utf8()).sum()
}

pub fn rewritten(at: usize) -> Error {
    ErrorKind::Model(format!("the model's chat template rewrites message {}", at + 1)).into()
}

/// The spans of the assistant's turns, without those whose weight is 0.
fn weighed(chat: &Chat, spans: Vec<Range<usize>>) -> Result<Vec<Range<usize>>> {
    let turns = chat.messages.iter().filter(|it| it.role == "assistant");
    let problem = match turns.map(Message::is_trained_on).collect::<Option<Vec<_>>>() {
        None => "the \"weight\" of a message must be 0 or 1",
        Some(counts) if !counts.contains(&false) => return Ok(spans),
        Some(counts) if !counts.contains(&true) => {
            "every message of the assistant has a \"weight\" of 0, so there is nothing to learn"
        }
        Some(counts) if counts.len() != spans.len() => {
            "a \"weight\" of 0 needs a chat template with one generation tag for each turn"
        }
        Some(counts) => {
            return Ok(spans.into_iter().zip(counts).filter(|it| it.1).map(|it| it.0).collect());
        }
    };
    Err(ErrorKind::Model(problem.into()).into())
}

impl Template {
    /// The text of a whole chat, and the bytes of it that the assistant says. Those are what the
    /// template's generation tags hold, or else each of its turns with the mark that ends it.
    pub fn render_for_training(
        &self,
        chat: &Chat,
        time: i64,
    ) -> Result<(String, Vec<Range<usize>>)> {
        let text = self.render(chat, false, time)?;
        let mut spans = self.tagged(chat, &text, time)?;
        if spans.is_empty() {
            let mut before = None;
            for at in (0..chat.messages.len()).filter(|&at| chat.messages[at].role == "assistant") {
                let known = before.zip(spans.last()).filter(|_| at > SHORT_CHAT);
                let near = known.and_then(|(before, span)| {
                    self.turn_after(chat, [before, at], span.end, &text, time)
                });
                spans.push(near.map_or_else(|| self.turn(chat, at, &text, time), Ok)?);
                before = Some(at);
            }
        }
        Ok((text, weighed(chat, spans)?))
    }

    /// What comes after the assistant's last words in a chat.
    pub fn turn_end(&self, time: i64) -> Result<String> {
        let chat = Chat::new([Message::user("Hello"), Message::assistant(STAND_IN)]);
        let text = self.render(&chat, false, time)?;
        Ok(text.rsplit_once(STAND_IN).ok_or_else(|| rewritten(1))?.1.into())
    }

    fn tagged(&self, chat: &Chat, text: &str, time: i64) -> Result<Vec<Range<usize>>> {
        let (mut spans, mut starts) = (Vec::new(), Vec::new());
        let mut expected = text.char_indices().peekable();
        for c in self.render_with(chat, GENERATION, true, time)?.chars() {
            let at = expected.peek().map_or(text.len(), |it| it.0);
            if expected.next_if(|it| it.1 == c).is_some() {
            } else if c == MARKS[0] {
                starts.push(at);
            } else if c == MARKS[1] {
                spans.extend(starts.pop().map(|start| start..at));
            } else {
                // The template works on the tagged text further, and the marks disturb that.
                return Ok(Vec::new());
            }
        }
        Ok(spans)
    }

    /// Finds a turn from the one before it, which ends at `from`. It renders only the messages around the two, so that
    /// a long chat takes linear time. It is `None` if the whole text does not go on as they do.
    fn turn_after(
        &self,
        chat: &Chat,
        [before, at]: [usize; 2],
        from: usize,
        text: &str,
        time: i64,
    ) -> Option<Range<usize>> {
        let mut part = chat.excerpt(before..at + 1);
        let [first, second] = [before, at].map(|it| part.messages.len() - 1 + it - at);
        part.messages.extend(chat.messages[at..].iter().find(|it| it.role == "user").cloned());
        let own = self.render(&part, false, time).ok()?;
        let [earlier, span] = [first, second].map(|it| self.turn(&part, it, &own, time).ok());
        let (end, span) = (earlier?.end, span?);
        let start = from + span.start.checked_sub(end)?;
        text.get(from..)?.starts_with(own.get(end..span.end)?).then(|| start..start + span.len())
    }

    fn turn(&self, chat: &Chat, at: usize, text: &str, time: i64) -> Result<Range<usize>> {
        let render = |chat: &Chat, count: usize, asks: bool| {
            let messages = chat.messages[..count].to_vec();
            self.render(&Chat { messages, variables: chat.variables.clone() }, asks, time)
        };
        let starts_text = |count: usize, asks: bool| {
            let part = render(chat, count, asks).ok();
            part.filter(|it| count > 0 && text.starts_with(it)).map(|it| it.len())
        };
        let (start, end) = (starts_text(at, true), starts_text(at + 1, false));
        if let (Some(start), Some(end)) = (start, end) {
            return Ok(start..end);
        }

        // Some templates show a turn differently once others follow it. It then lies where the text
        // changes with the message. A template may need the message's tool calls for later ones, so
        // the second stand-in keeps them.
        let mut with_keys = chat.messages[at].clone();
        with_keys.content = STAND_IN.into();
        let mut other = chat.clone();
        let span = [Message::assistant(STAND_IN), with_keys].into_iter().find_map(|message| {
            other.messages[at] = message;
            let whole = render(&other, other.messages.len(), false).ok()?;
            let start = start.unwrap_or_else(|| common(&whole, text));
            let after = whole.get(start..)?.split_once(STAND_IN)?.1;
            let so_far = render(&other, at + 1, false).ok()?;
            let later = &after[common(so_far.rsplit_once(STAND_IN)?.1, after)..];
            Some(start..end.or(text.strip_suffix(later).map(str::len))?)
        });
        span.ok_or_else(|| rewritten(at))
    }
}
