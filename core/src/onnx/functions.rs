//! A model's own functions, which are written out at each call.

use rustc_hash::{FxHashMap, FxHashSet};

use super::wire::{MAX_TEXT_BYTES, Message};
use crate::Result;

const MAX_DEPTH: usize = 32;

/// An attribute under the name that it has for one node.
pub(super) type Named<'a> = (String, &'a Message);

/// A call that is being written out.
struct Frame<'a> {
    /// The function's defaults, and then what the call gives.
    attributes: FxHashMap<String, &'a Message>,
    /// The inputs that the call leaves out.
    omitted: FxHashSet<String>,
}

#[derive(Default)]
pub(super) struct Functions<'a> {
    /// By domain, name and overload.
    all: FxHashMap<[String; 3], &'a Message>,
    frames: Vec<Frame<'a>>,
    /// The size of all that was written out. Calls within calls multiply it.
    written: u64,
}

impl<'a> Functions<'a> {
    pub fn of(model: &'a Message) -> Self {
        let all = model.messages(25).map(|it| ([10, 1, 13].map(|field| it.text(field)), it));
        Self { all: all.collect(), ..Self::default() }
    }

    pub fn called_by(&self, node: &Message) -> Option<&'a Message> {
        self.all.get(&[7, 4, 8].map(|field| node.text(field))).copied()
    }

    /// `is_given` says so for each of the call's inputs.
    pub fn enter(
        &mut self,
        function: &'a Message,
        call: &'a Message,
        is_given: impl Fn(usize) -> bool,
    ) -> Result<()> {
        ensure!(
            self.frames.len() < MAX_DEPTH,
            "its functions call each other more than {MAX_DEPTH} deep"
        );
        self.spend(function)?;
        let defaults = function.messages(11).map(|it| (it.text(1), it));
        let attributes: FxHashMap<_, _> = defaults.chain(self.attributes(call)?).collect();
        ensure!(
            !attributes.iter().any(|it| it.1.has(6)),
            "a graph as an attribute of the function {} is not supported",
            function.text(1)
        );
        let omitted =
            function.texts(4).enumerate().filter(|it| !is_given(it.0)).map(|it| it.1).collect();
        self.frames.push(Frame { attributes, omitted });
        Ok(())
    }

    fn spend(&mut self, part: &Message) -> Result<()> {
        self.written += part.size();
        ensure!(
            self.written <= MAX_TEXT_BYTES,
            "its functions come to more than {} when they are written out",
            crate::ByteSize(MAX_TEXT_BYTES)
        );
        Ok(())
    }

    pub fn leave(&mut self) {
        self.frames.pop();
    }

    pub fn is_omitted(&self, input: &str) -> bool {
        input.is_empty() || self.frames.last().is_some_and(|it| it.omitted.contains(input))
    }

    /// One that refers to an attribute of the call takes its value, or is left out with it.
    pub fn attributes(&mut self, node: &'a Message) -> Result<Vec<Named<'a>>> {
        let mut all = Vec::new();
        for attribute in node.messages(5) {
            if attribute.text(21).is_empty() {
                all.push((attribute.text(1), attribute));
            } else if let Some(&value) =
                self.frames.last().and_then(|it| it.attributes.get(&attribute.text(21)))
            {
                self.spend(value)?;
                all.push((attribute.text(1), value));
            }
        }
        Ok(all)
    }
}
