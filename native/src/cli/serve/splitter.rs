//! Splits a reply, as it comes, into its reasoning, its answer and its calls of tools.

use super::{
    calls::{self, Call},
    tools::Tools,
};

/// The special tokens that the marks below are made of, which the decoded text must therefore have.
pub const SPECIAL_TOKENS: &[&str] = &[
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<|channel>",
    "<channel|>",
    "<|channel|>",
    "<|message|>",
    "<|start|>",
    "<|end|>",
    "<|constrain|>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<|tool_call|>",
    "<|/tool_call|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
];
/// What starts and ends the reasoning. It comes before the answer, so later such marks are text.
const REASONING: [(&str, &str); 4] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
];
/// What starts and ends a call. One with no end of its own lasts to the next, or to the end of the reply.
const CALLS: [(&str, Option<&str>); 10] = [
    ("<tool_call>", Some("</tool_call>")),
    ("<|tool_call>", Some("<tool_call|>")),
    ("<|tool_call|>", Some("<|/tool_call|>")),
    ("<|tool_call_start|>", Some("<|tool_call_end|>")),
    ("[TOOL_CALLS]", None),
    ("<|python_tag|>", None),
    ("<|channel|>commentary to=functions.", None),
    ("<|start|>assistant<|channel|>commentary to=functions.", None),
    ("<|start|>assistant<|channel|>analysis to=functions.", None),
    ("<|start|>assistant to=functions.", None),
];
const GPT_OSS_ANSWER: &str = "<|channel|>final<|message|>";
/// gpt-oss frames its answer with these.
const FRAMES: [&str; 5] = [
    GPT_OSS_ANSWER,
    "<|channel|>commentary<|message|>",
    "<|start|>assistant<|channel|>final<|message|>",
    "<|start|>assistant<|channel|>commentary<|message|>",
    "<|end|>",
];

#[derive(Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Answer(String),
    Call(Call),
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Answer,
    Reasoning {
        end: &'static str,
    },
    /// With no start, it is an answer in JSON that may turn out to be a call.
    Call {
        start: &'static str,
        end: Option<&'static str>,
    },
}

pub struct Splitter {
    tools: Tools,
    /// It is JSON, within which a mark is text.
    is_guided: bool,
    mode: Mode,
    /// What is not yet known to be one thing or another.
    held: String,
    /// The spaces that follow a mark are left out.
    is_after_mark: bool,
    has_answered: bool,
    has_called: bool,
}

/// What ends the reasoning that a prompt has opened, if it has.
fn open_reasoning(prompt: &str) -> Option<&'static str> {
    REASONING.iter().find(|it| prompt.trim_end().ends_with(it.0)).map(|it| it.1)
}

/// What must follow a prompt so that the next token is the answer's.
pub fn way_to_the_answer(prompt: &str) -> &'static str {
    open_reasoning(prompt).unwrap_or(if prompt.ends_with("<|start|>assistant") {
        GPT_OSS_ANSWER
    } else {
        ""
    })
}

impl Splitter {
    pub fn new(prompt: &str, tools: Tools, is_guided: bool) -> Self {
        let mode = open_reasoning(prompt).map_or(Mode::Answer, |end| Mode::Reasoning { end });
        let is_after_mark = mode != Mode::Answer;
        Self {
            tools,
            is_guided,
            mode,
            held: String::new(),
            is_after_mark,
            has_answered: false,
            has_called: false,
        }
    }

    /// The marks that would end this mode, each with the next.
    fn exits(&self) -> Vec<(&'static str, Mode)> {
        match self.mode {
            _ if self.is_guided => Vec::new(),
            Mode::Reasoning { end } | Mode::Call { end: Some(end), .. } => {
                vec![(end, Mode::Answer)]
            }
            Mode::Call { start: "", .. } => Vec::new(),
            Mode::Call { start, .. } => vec![(start, self.mode)],
            Mode::Answer => {
                let text = self.held.trim_start();
                let is_next = |start: &str| {
                    !self.has_answered && (text.starts_with(start) || start.starts_with(text))
                };
                let thoughts = REASONING
                    .iter()
                    .filter(|it| is_next(it.0))
                    .map(|&(start, end)| (start, Mode::Reasoning { end }));
                let calls = CALLS
                    .iter()
                    .filter(|_| !self.tools.is_empty())
                    .map(|&(start, end)| (start, Mode::Call { start, end }));
                thoughts.chain(calls).chain(FRAMES.map(|it| (it, Mode::Answer))).collect()
            }
        }
    }

    /// Takes more of the reply, and gives the parts that are now certain.
    pub fn add(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        self.held += text;
        let mut parts = Vec::new();
        loop {
            let may_call =
                self.mode == Mode::Answer && !self.has_answered && !self.tools.is_empty();
            if may_call && self.held.trim_start().starts_with('{') {
                self.mode = Mode::Call { start: "", end: None };
            }
            let found = self
                .exits()
                .into_iter()
                .filter_map(|(mark, next)| Some((self.held.find(mark)?, mark, next)));
            let Some((at, mark, next)) = found.min_by_key(|it| it.0) else { break };
            let before: String = self.held.drain(..at + mark.len()).collect();
            self.give(before[..at].trim_end(), true, &mut parts);
            (self.mode, self.is_after_mark) = (next, true);
        }
        let certain = match self.mode {
            _ if is_last => self.held.len(),
            Mode::Call { .. } => return parts,
            _ => {
                let exits = self.exits();
                let may_be_mark =
                    |&at: &usize| exits.iter().any(|it| it.0.starts_with(&self.held[at..]));
                let end = self
                    .held
                    .char_indices()
                    .map(|it| it.0)
                    .find(may_be_mark)
                    .unwrap_or(self.held.len());
                self.held[..end].trim_end().len()
            }
        };
        let text: String = self.held.drain(..certain).collect();
        self.give(&text, false, &mut parts);
        parts
    }

    fn give(&mut self, text: &str, is_closed: bool, parts: &mut Vec<Part>) {
        let text = if self.is_after_mark && !self.has_answered { text.trim_start() } else { text };
        let part = match self.mode {
            Mode::Call { start, end } => match calls::parse(text, &self.tools) {
                Some(calls) => {
                    for call in calls {
                        let is_first = !std::mem::replace(&mut self.has_called, true);
                        parts.extend(
                            (is_first || self.tools.allows_several).then_some(Part::Call(call)),
                        );
                    }
                    return;
                }
                // The client sees what the model wrote.
                None => Part::Answer(
                    [start, text, end.filter(|_| is_closed).unwrap_or_default()].concat(),
                ),
            },
            _ if text.is_empty() => return,
            Mode::Reasoning { .. } => Part::Reasoning(text.into()),
            Mode::Answer => Part::Answer(text.into()),
        };
        self.is_after_mark = false;
        self.has_answered |= matches!(part, Part::Answer(_));
        parts.push(part);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The reasoning, the answer and the calls, which must not depend on how the text is cut.
    fn split(prompt: &str, reply: &str) -> [String; 3] {
        let parameters = json!({ "properties": { "port": { "anyOf": [{ "type": "string" }] }, "days": { "type": "integer" } } });
        let tools =
            json!({ "tools": [{ "function": { "name": "tide", "parameters": parameters } }] });
        let in_pieces_of = |len: usize| {
            let (mut splitter, mut all) = (
                Splitter::new(prompt, Tools::of(&tools).unwrap(), false),
                [const { String::new() }; 3],
            );
            let chars: Vec<_> = reply.chars().collect();
            let mut parts: Vec<_> = chars
                .chunks(len)
                .flat_map(|it| splitter.add(&String::from_iter(it), false))
                .collect();
            parts.extend(splitter.add("", true));
            for part in parts {
                match part {
                    Part::Reasoning(text) => all[0] += &text,
                    Part::Answer(text) => all[1] += &text,
                    Part::Call(call) => all[2] += &format!("{}{}", call.name, call.arguments),
                }
            }
            all
        };
        (1..8).for_each(|len| assert_eq!(in_pieces_of(len), in_pieces_of(1000), "{reply}"));
        in_pieces_of(1)
    }

    #[test]
    fn reasoning_is_kept_apart() {
        for (prompt, reply) in [
            ("", "\n<think>\nSo é.\n</think>\n\nAt <think> noon. "),
            ("<think>\n", "So é.</think>At <think> noon. "),
            ("", "<|channel>thought\nSo é.<channel|>At <think> noon. "),
            (
                "",
                "<|channel|>analysis<|message|>So é.<|end|><|start|>assistant<|channel|>final<|message|>At <think> noon. ",
            ),
        ] {
            assert_eq!(split(prompt, reply), ["So é.", "At <think> noon. ", ""]);
        }
    }

    #[test]
    fn every_notation_gives_the_same_call() {
        let arguments = r#"{"port":"7","days":2}"#;
        for reply in [
            r#"<tool_call>\n{"name": "tide", "arguments": ARGS}\n</tool_call>\n"#,
            r#" {"name": "tide", "parameters": ARGS}"#,
            r#"[TOOL_CALLS] [{"name": "tide", "arguments": ARGS}]"#,
            "[TOOL_CALLS]tide[ARG S]ARGS",
            "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>ARGS",
            r"<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            r#"<|tool_call>call:tide{port:<|"|>7<|"|>,days:2}<tool_call|>"#,
            "<|tool_call_start|>[tide(port='7', days=2)]<|tool_call_end|>",
        ] {
            let reply =
                reply.replace("ARGS", arguments).replace("ARG S", "ARGS").replace(r"\n", "\n");
            assert_eq!(split("", &reply), ["", "", &format!("tide{arguments}")], "{reply}");
        }
    }

    #[test]
    fn what_is_no_call_stays_in_the_answer() {
        for reply in [
            r#"{"name": "Ann"} is JSON"#,
            r#"<tool_call>{"name": "wind", "arguments": {}}</tool_call>"#,
            " a <tool_c",
        ] {
            assert_eq!(split("", reply), ["", reply, ""]);
        }
    }
}
