//! The signals that ask a run to save and end.

use std::{
    ffi::c_int,
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::World;
use signal_hook::consts;

const SIGNALS: &[Signal] = &[
    Signal(consts::SIGTERM, "SIGTERM"),
    Signal(consts::SIGINT, "SIGINT"),
    #[cfg(unix)]
    Signal(consts::SIGHUP, "SIGHUP"),
];

#[derive(Clone, Copy, Debug)]
pub struct Signal(c_int, &'static str);

impl Signal {
    /// What a shell gives for a program that it ended.
    pub fn status(self) -> u8 {
        128 + self.0 as u8
    }

    /// As nohup does with SIGHUP, and a script with SIGINT for what it starts in the background.
    fn is_ignored(self) -> bool {
        const SIG_IGN: usize = 1;
        unsafe extern "C" {
            fn signal(number: c_int, handler: usize) -> usize;
        }
        // SAFETY: every C library has this function, the number is that of a signal that may be
        // handled, and the second call puts back the handler that the first one returned.
        unsafe {
            let before = signal(self.0, SIG_IGN);
            signal(self.0, before);
            before == SIG_IGN
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }
}

/// From its start, those signals no longer end the process. Neither does a second one, since a
/// terminal that closes sends two.
pub struct Listener(Arc<AtomicUsize>);

impl Listener {
    pub fn start() -> io::Result<Self> {
        let last = Arc::new(AtomicUsize::new(0));
        for signal in SIGNALS.iter().filter(|it| !it.is_ignored()) {
            signal_hook::flag::register_usize(signal.0, last.clone(), signal.0 as usize)?;
        }
        Ok(Self(last))
    }

    /// A signal that any rank has had. Every rank must ask.
    pub fn heard(&self, world: &World) -> Option<Signal> {
        let own = self.0.load(Relaxed);
        let signals = if world.any(own > 0) { SIGNALS } else { &[] };
        signals.iter().copied().find(|it| world.any(own == it.0 as usize))
    }
}
