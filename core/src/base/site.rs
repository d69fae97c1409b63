//! Where a program called an op, for an error that comes only when the op runs.

use std::{cell::Cell, fmt, panic::Location};

thread_local!(static OUTERMOST: Cell<Option<Site>> = const { Cell::new(None) });

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Site {
    op: &'static str,
    /// A backward pass calls ops from nowhere in the program.
    location: Option<&'static Location<'static>>,
}

/// While it lives, the ops that this thread calls are parts of the one that was entered.
pub(crate) struct Entered(Option<Site>);

impl Site {
    #[track_caller]
    pub fn enter(op: &'static str) -> Entered {
        let before = OUTERMOST.get();
        OUTERMOST.set(before.or(Some(Self { op, location: Some(Location::caller()) })));
        Entered(before)
    }

    /// That of the op that the program is calling, of which `op` may be a part.
    pub fn current(op: &'static str) -> Self {
        OUTERMOST.get().unwrap_or(Self { op, location: None })
    }

    pub fn has_location(&self) -> bool {
        self.location.is_some()
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        OUTERMOST.set(self.0);
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op)?;
        // For JS and Python it would be a place in the table of ops.
        let location = self.location.filter(|it| !it.file().contains("wasm/src/bindings"));
        location.map_or(Ok(()), |it| write!(f, ", called at {it}"))
    }
}
