//! Tells from a file's metadata whether its contents have changed.

use std::{
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use crate::sync::lock;

/// An ONNX model may have a file for each tensor, and a process may get as few as 256 handles. The
/// files beyond these are watched by their paths.
const MAX_HANDLES: usize = 64;
static HANDLES: AtomicUsize = AtomicUsize::new(0);

/// More than a step of any system's clock for files.
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq)]
struct State {
    identity: [u64; 2],
    contents: (u64, Option<SystemTime>),
    /// When anything last changed. Unlike the time of writing, no program can set it back.
    touched: Option<SystemTime>,
    /// What else moves `touched`: the number of links, the mode, the owner and the group.
    attributes: [u64; 4],
}

impl State {
    #[cfg(unix)]
    fn of(file: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let since_epoch = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        Self {
            identity: [file.dev(), file.ino()],
            contents: (file.len(), file.modified().ok()),
            touched: SystemTime::UNIX_EPOCH.checked_add(since_epoch),
            attributes: [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()],
        }
    }

    #[cfg(not(unix))]
    fn of(file: &Metadata) -> Self {
        let written = file.modified().ok();
        Self {
            identity: [0; 2],
            contents: (file.len(), written),
            touched: written,
            attributes: [0; 4],
        }
    }

    /// File times move in ticks, so a write in the same tick as the last would not show.
    fn wait_for_next_tick(&self) {
        let Some(touched) = self.touched else { return };
        let has_whole_seconds =
            touched.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|it| it.subsec_nanos() == 0);
        let tick = if has_whole_seconds { Duration::from_secs(2) } else { TICK };
        if let Ok(age) = touched.elapsed() {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }
}

#[derive(Debug)]
pub(super) struct Watch {
    handle: Option<File>,
    path: PathBuf,
    /// `None` once it has changed.
    last_seen: Mutex<Option<State>>,
}

impl Watch {
    /// With `keeps_handle` the file stays open, however many others are.
    pub fn start(file: &File, path: &Path, keeps_handle: bool) -> io::Result<Self> {
        let state = State::of(&file.metadata()?);
        state.wait_for_next_tick();
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let has_room = keeps_handle || HANDLES.load(Ordering::Relaxed) < MAX_HANDLES;
        let handle = has_room.then(|| file.try_clone()).transpose()?;
        HANDLES.fetch_add(handle.iter().count(), Ordering::Relaxed);
        Ok(Self { handle, path, last_seen: Mutex::new(Some(state)) })
    }

    pub fn has_changed(&self) -> io::Result<bool> {
        let mut last_seen = lock(&self.last_seen);
        let Some(before) = *last_seen else { return Ok(true) };
        let mut now = self.state_if_same(before)?;
        if now.is_none() {
            // A rename that is half done looks like a write.
            std::thread::sleep(TICK);
            now = self.state_if_same(before)?;
        }
        *last_seen = now;
        Ok(now.is_none())
    }

    /// The present state, if the contents are as they were `before`.
    fn state_if_same(&self, before: State) -> io::Result<Option<State>> {
        let at_path = || {
            let found = fs::metadata(&self.path).ok().map(|it| State::of(&it));
            found.filter(|it| it.identity == before.identity)
        };
        let now = match &self.handle {
            Some(handle) => State::of(&handle.metadata()?),
            // One that has lost its name is out of a writer's way.
            None => at_path().unwrap_or(before),
        };
        let has_other_cause = || now.attributes != before.attributes || at_path().is_none();
        let is_same =
            now.contents == before.contents && (now.touched == before.touched || has_other_cause());
        Ok(is_same.then_some(now))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        HANDLES.fetch_sub(self.handle.iter().count(), Ordering::Relaxed);
    }
}
