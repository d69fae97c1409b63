//! Survives a read of a mapped file that was cut short, or whose disk failed.
//!
//! The system answers such a read with `SIGBUS`. The handler notes the fault and puts zeros in the
//! file's place, so the reader comes to its end, and its result is then discarded.

use std::{
    ffi::{c_int, c_void},
    iter, mem, ptr,
    sync::{
        Once, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

/// The addresses of one map. A handler may take no lock, so slots are reused and never freed.
#[derive(Debug, Default)]
struct Slot {
    is_taken: AtomicBool,
    /// Zero while there is no map.
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Slot>>,
}

static FIRST: OnceLock<Box<Slot>> = OnceLock::new();
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Covers a map until it is dropped, which must be before the map is.
#[derive(Debug)]
pub(super) struct Guard(&'static Slot);

impl Guard {
    pub fn new(map: &[u8]) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(install);
        let mut slot = FIRST.get_or_init(Box::default);
        while slot.is_taken.swap(true, SeqCst) {
            slot = slot.next.get_or_init(Box::default);
        }
        slot.has_faulted.store(false, SeqCst);
        slot.len.store(map.len(), SeqCst);
        slot.start.store(map.as_ptr().addr(), SeqCst);
        Self(slot)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

fn install() {
    // SAFETY: all zeros are a valid action, and the handler has the form that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        EARLIER_ACTION.get_or_init(|| action);
        action.sa_sigaction = on_bus_error as Handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid description.
    if blank_map_at(unsafe { (*info).si_addr() }.addr()) {
        return;
    }
    let Some(earlier) = EARLIER_ACTION.get() else { return };
    let is_function = ![libc::SIG_DFL, libc::SIG_IGN].contains(&earlier.sa_sigaction);
    if is_function && earlier.sa_flags & libc::SA_SIGINFO != 0 {
        // SAFETY: its flag says that it has this form.
        unsafe { mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context) }
    } else {
        // SAFETY: a handler may call both, and the action is one that the system gave.
        unsafe {
            libc::sigaction(signal, earlier, ptr::null_mut());
            libc::raise(signal);
        }
    }
}

/// Whether the address lay in a guarded map, which now reads as zeros.
fn blank_map_at(address: usize) -> bool {
    iter::successors(FIRST.get(), |slot| slot.next.get()).any(|slot| {
        let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
        // The second look finds a slot that went to another map between the two loads.
        if start == 0
            || !(start..start + len).contains(&address)
            || slot.start.load(SeqCst) != start
        {
            return false;
        }
        slot.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: these are the pages of a live map, since this thread was reading it. They stay
        // readable, and are unmapped with it.
        let zeros = unsafe { libc::mmap(start as *mut c_void, len, libc::PROT_READ, flags, -1, 0) };
        zeros != libc::MAP_FAILED
    })
}
