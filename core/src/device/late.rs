//! Bad indices that a GPU finds after the compiled call that had them has returned.
//!
//! Such a call takes the device's *flag*, a tensor of two words, and gives the next one. The first check
//! that fails puts its code and a bad index there, and from then on no call changes a cell. A read
//! takes the latest flag along, and so gives a *verdict* on all calls up to that.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use super::{Device, Node};
use crate::{
    Error, Result,
    base::{Site, atomically, lock},
};

/// The lookups that a call checks, each with the rows of its table.
pub(crate) type Lookups = Arc<[(Site, usize)]>;

/// Whether a call went well, once that is known.
#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    /// Higher for a later call.
    number: u64,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl PartialEq for Verdict {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Verdict {
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    pub fn has_passed(&self) -> bool {
        matches!(self.outcome(), Some(Ok(())))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome(), Some(Err(_)))
    }

    /// The doubt on what is computed from these nodes. A call fails with every open one before it, so
    /// the latest stands for all.
    pub fn gravest<'a>(nodes: impl Iterator<Item = &'a Node>) -> Option<Self> {
        let doubts = nodes.filter_map(|node| node.doubt.as_ref());
        let doubts = doubts.filter(|it| !it.has_passed());
        doubts.max_by_key(|it| (it.has_failed(), it.number)).cloned()
    }
}

/// A call that has no verdict yet.
pub(crate) struct OpenCall {
    pub verdict: Verdict,
    /// That of its first lookup. The others count on from it, and none is 0.
    pub first_code: u32,
    lookups: Lookups,
}

impl OpenCall {
    fn lookup(&self, code: u32) -> Option<(Site, usize)> {
        self.lookups.get(code.checked_sub(self.first_code)? as usize).copied()
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// What the last call gave. There is none at first, and after an error.
    flag: Option<Arc<Node>>,
    /// Oldest first.
    open: VecDeque<OpenCall>,
    /// A bad index that was found, and that the user has not heard of.
    untold: Option<Error>,
    #[cfg(feature = "compile")]
    codes_used: u32,
}

impl Ledger {
    /// Fails all open calls, and lowers the flag for the next.
    fn fail(&mut self, error: &Error) {
        self.open.drain(..).for_each(|call| _ = call.verdict.outcome.set(Err(error.clone())));
        self.flag = None;
    }

    fn judge(&mut self, last: &Verdict, [code, index]: [u32; 2]) {
        while let Some(call) = self.open.front().filter(|_| last.outcome().is_none()) {
            if let Some(lookup) = call.lookup(code) {
                let error = Error::bad_index(index.cast_signed(), lookup.1).blaming([lookup]);
                self.fail(&error);
                self.untold.get_or_insert(error);
                return;
            }
            let _ = call.verdict.outcome.set(Ok(()));
            self.open.pop_front();
        }
    }
}

/// The flag as some call left it.
#[derive(Clone)]
pub(super) struct Question {
    pub flag: Arc<Node>,
    last: Verdict,
}

impl Device {
    /// What a read is to take along, if any call is open.
    pub(super) fn question(&self) -> Option<Question> {
        let ledger = lock(&self.0.ledger);
        Some(Question { last: ledger.open.back()?.verdict.clone(), flag: ledger.flag.clone()? })
    }

    /// Takes the bytes of the flag.
    pub(super) fn answer(&self, question: &Question, flag: &[u8]) {
        let flag = bytemuck::pod_read_unaligned(flag);
        atomically(|| lock(&self.0.ledger).judge(&question.last, flag));
    }

    /// Returns a bad index that was found, once. Only call it where the error reaches the user.
    pub(crate) fn tell(&self) -> Result<()> {
        lock(&self.0.ledger).untold.take().map_or(Ok(()), Err)
    }

    /// For a flag that went down with the device, and with it what the open calls computed.
    pub(super) fn give_up(&self, question: &Question, error: &Error) {
        if question.last.outcome().is_none() {
            atomically(|| lock(&self.0.ledger).fail(error));
        }
    }

    /// Waits for the verdict on every call so far.
    pub(super) async fn await_verdicts(&self) -> Result<()> {
        if self.question().is_some() { self.download(&[]).await.map(drop) } else { Ok(()) }
    }

    /// Does that, and [tells](Self::tell) of a bad index.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.await_verdicts().await.and_then(|()| self.tell())
    }
}

#[cfg(feature = "compile")]
impl Device {
    pub(crate) fn open_calls(&self) -> usize {
        lock(&self.0.ledger).open.len()
    }

    pub(crate) fn flag(&self) -> Arc<Node> {
        use crate::storage::{Home, HostBytes, Shard, Value};

        let mut ledger = lock(&self.0.ledger);
        if ledger.flag.as_ref().is_some_and(|it| it.value().is_some() && it.is_lost()) {
            ledger.fail(&Shard::lost());
        }
        let lowered = || {
            let home = Home { source: Arc::new(HostBytes(vec![0u32; 2])), offset: 0 };
            Node::ready(Value::from_source(home, crate::DType::U32, 2))
        };
        ledger.flag.get_or_insert_with(lowered).clone()
    }

    pub(crate) fn set_flag(&self, flag: Arc<Node>) {
        lock(&self.0.ledger).flag = Some(flag);
    }

    /// Gives codes to a call's lookups. Pass it to [`Self::expect_verdict`] once it is queued.
    pub(crate) fn open_call(&self, lookups: &Lookups) -> OpenCall {
        let used = &mut lock(&self.0.ledger).codes_used;
        // A code comes round again long after its call has been judged.
        let first_code = *used % (1 << 31) + 1;
        *used = first_code + lookups.len() as u32;
        let verdict = Verdict { number: Node::next_id(), outcome: Arc::default() };
        OpenCall { verdict, first_code, lookups: lookups.clone() }
    }

    pub(crate) fn expect_verdict(&self, call: OpenCall) {
        lock(&self.0.ledger).open.push_back(call);
    }
}
