//! What a person types into a chat, or a program pipes into it.

use std::{
    io::{self, BufRead, IsTerminal},
    sync::Once,
};

use anyhow::{Context, Result};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

use crate::cli::output::note;

const HELP: &str = "Type a message and press Enter. Ctrl-C stops a reply, /clear starts anew, \
                    /system TEXT sets the instructions, and /exit or Ctrl-D ends the chat.";

pub enum Line {
    Message(String),
    Clear,
    /// With no text, it takes the instructions away.
    System(Option<String>),
    Exit,
}

/// A terminal has an editor. Its history stays in memory, since a chat may be private.
pub struct Lines(Option<DefaultEditor>);

impl Lines {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self(None));
        }
        note(HELP);
        // The prompt must not land among the replies if those go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        Ok(Self(Some(DefaultEditor::with_config(config.build())?)))
    }

    pub fn are_typed(&self) -> bool {
        self.0.is_some()
    }

    /// Any other line that starts with a slash, such as a path, is a message.
    pub fn next(&mut self) -> Result<Line> {
        while let Some(text) = self.read()? {
            let (word, rest) =
                text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
            match (word, rest) {
                ("/exit", "") => break,
                ("/clear", "") => return Ok(Line::Clear),
                ("/system", _) => {
                    return Ok(Line::System(
                        Some(rest.trim().to_owned()).filter(|it| !it.is_empty()),
                    ));
                }
                ("/help", "") if self.are_typed() => note(HELP),
                ("", _) if self.are_typed() => {}
                ("", _) => {
                    static SAID: Once = Once::new();
                    SAID.call_once(|| {
                        note(
                            "(a blank line is no turn; --prompt - makes all of the input one turn)",
                        )
                    });
                }
                _ => return Ok(Line::Message(text.trim_end_matches(['\r', '\n']).into())),
            }
        }
        Ok(Line::Exit)
    }

    /// Lines that are pasted into a terminal come as one text. It is `None` at the end of the input.
    fn read(&mut self) -> Result<Option<String>> {
        let Some(editor) = &mut self.0 else {
            let mut line = Vec::new();
            io::stdin().lock().read_until(b'\n', &mut line)?;
            let text =
                str::from_utf8(&line).ok().context("the input is not UTF-8; save it as UTF-8")?;
            return Ok((!line.is_empty()).then(|| text.trim_start_matches('\u{feff}').into()));
        };
        match editor.readline("> ") {
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => {
                note("(/exit or Ctrl-D ends the chat)");
                Ok(Some(String::new()))
            }
            line => Ok(Some(line?)),
        }
    }
}
