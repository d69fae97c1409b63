//! A program that runs again, as the list of its dispatches with their bind groups and parameters.
//! Playing it looks nothing up but the bind groups of the buffers that have changed.

use std::ops::Range;

use smallvec::SmallVec;
use wgpu::{BindGroup, Buffer, ComputePipeline};

use super::{Gpu, launch::Launch, shader::Bound, throttle::Piece};
use crate::{
    Result,
    base::sort_distinct,
    executor::{Binding, Compiled},
    ir::plan::Step,
};

/// A loop runs a few programs, or one in many shapes. The one that was played longest ago makes way.
const MAX_TAPES: usize = 128;
/// So many stay whatever their length. The others stay while all have at most so many bind groups.
const MIN_TAPES: usize = 8;
const MAX_ENTRIES: usize = 1 << 13;

pub(super) struct Entry {
    pub pipeline: ComputePipeline,
    pub bindings: BindGroup,
    pub whole: Piece,
    params: Range<usize>,
    patches: Range<usize>,
}

pub(super) struct Tape {
    /// The id of the launches that it was made from.
    launches: u64,
    /// For each dispatch.
    pub entries: Vec<Entry>,
    /// The fixed part of all parameters.
    params: Vec<u32>,
    /// The place among its dispatch's parameters, and the argument that is added there.
    patches: Vec<(u32, u32)>,
    /// For each buffer of the program, the id and the memory that it was last bound to.
    buffers: Vec<Option<(u64, Buffer)>>,
    /// For each buffer, the dispatches that bind it.
    users: Vec<Vec<usize>>,
    /// The dispatches whose candidates are yet to be timed.
    untried: Vec<usize>,
    /// A trial is due, and that needs a run with all its bindings.
    wants_full_run: bool,
}

/// The last is the one that is playing, if one is.
#[derive(Default)]
pub(super) struct Tapes {
    list: Vec<Tape>,
    pub is_playing: bool,
    /// The next run leaves out bindings that the last has.
    is_promised: bool,
}

impl Tapes {
    pub fn current(&self) -> &Tape {
        self.list.last().expect("one is playing")
    }

    /// Makes that of a program the last, if there is one.
    fn select(&mut self, compiled: &Compiled) -> Option<&mut Tape> {
        let at = self.list.iter().rposition(|it| it.launches == compiled.launches.id)?;
        self.list[at..].rotate_left(1);
        self.list.last_mut()
    }

    fn push(&mut self, tape: Tape) {
        self.list.push(tape);
        let mut entries: usize = self.list.iter().map(|it| it.entries.len()).sum();
        while self.list.len() > if entries > MAX_ENTRIES { MIN_TAPES } else { MAX_TAPES } {
            entries -= self.list.remove(0).entries.len();
        }
    }

    /// Drops those that would keep these buffers alive. A promised one is about to be bound to others.
    pub fn forget(&mut self, ids: &[u64]) {
        let promised = self.list.pop_if(|_| self.is_promised);
        let ids: rustc_hash::FxHashSet<_> = ids.iter().collect();
        self.list.retain(|tape| tape.buffers.iter().flatten().all(|it| !ids.contains(&it.0)));
        self.list.extend(promised);
    }
}

impl Tape {
    /// Appends the parameters of a dispatch.
    pub fn write_params(&self, dispatch: usize, arguments: &[u32], to: &mut Vec<u32>) {
        let (Entry { params, patches, .. }, start) = (&self.entries[dispatch], to.len());
        to.extend_from_slice(&self.params[params.clone()]);
        for &(at, argument) in &self.patches[patches.clone()] {
            let word = &mut to[start + at as usize];
            *word = word.wrapping_add(arguments[argument as usize]);
        }
    }

    /// Notes the memory of each buffer, and returns the dispatches that have another now.
    fn rebind(&mut self, bindings: &[Binding]) -> Vec<usize> {
        let mut stale = Vec::new();
        for (buffer, binding) in bindings.iter().enumerate() {
            let Binding::Leased(lease) = binding else { continue };
            if self.buffers[buffer].as_ref().is_none_or(|it| it.0 != lease.id) {
                self.buffers[buffer] = Some((lease.id, lease.on_gpu().clone()));
                stale.extend(&self.users[buffer]);
            }
        }
        sort_distinct(&mut stale);
        stale
    }
}

fn buffers_of(launch: &Launch) -> impl Iterator<Item = usize> {
    launch
        .bindings
        .iter()
        .filter_map(|it| if let Bound::Buffer(id) = it { Some(*id) } else { None })
}

impl Gpu {
    fn bind_group(&mut self, tape: &Tape, launch: &Launch) -> BindGroup {
        let memory = |id: usize| tape.buffers[id].as_ref().expect("a full run binds every buffer");
        let bound: SmallVec<[_; 8]> =
            buffers_of(launch).map(memory).map(|it| (it.0, &it.1)).collect();
        self.pipelines.bind_group(&self.context, &launch.pipeline, &self.queue.uniforms, &bound)
    }

    /// There is none for a program that reports a bad index, or has a dispatch too long for one submit.
    fn new_tape(&mut self, compiled: &Compiled, bindings: &[Binding]) -> Option<Tape> {
        let launches = &compiled.launches.list;
        let is_plain = |it: &Launch| {
            !it.bindings.contains(&Bound::Flag) && self.throttle.fits(it.whole.effort)
        };
        if !launches.iter().all(is_plain) {
            return None;
        }
        let mut tape = Tape {
            launches: compiled.launches.id,
            entries: Vec::new(),
            params: Vec::new(),
            patches: Vec::new(),
            buffers: vec![None; bindings.len()],
            users: vec![Vec::new(); bindings.len()],
            untried: (0..launches.len()).filter(|&at| launches[at].is_untried()).collect(),
            wants_full_run: false,
        };
        tape.rebind(bindings);
        for (index, launch) in launches.iter().enumerate() {
            buffers_of(launch).for_each(|buffer| tape.users[buffer].push(index));
            let (params, patches) = (tape.params.len(), tape.patches.len());
            tape.params.extend(launch.params.iter().map(|word| word.fixed));
            let arguments =
                (0..).zip(&launch.params).filter_map(|(at, it)| Some((at, it.argument?)));
            tape.patches.extend(arguments);
            let entry = Entry {
                pipeline: launch.pipeline.raw.clone(),
                bindings: self.bind_group(&tape, launch),
                whole: launch.whole,
                params: params..tape.params.len(),
                patches: patches..tape.patches.len(),
            };
            tape.entries.push(entry);
        }
        Some(tape)
    }

    /// Whether the next run, which is of this program, may leave out the bindings that stay as they were.
    pub(super) fn promise_tape(&mut self, compiled: &Compiled) -> bool {
        let tapes = &mut self.queue.tapes;
        let tape =
            tapes.select(compiled).filter(|_| compiled.launches.generation == self.generation);
        tapes.is_promised = tape.is_some_and(|it| !std::mem::take(&mut it.wants_full_run));
        tapes.is_promised
    }

    /// Readies a program's tape, from its second run on. `is_partial` says that a promise is taken up.
    pub(super) fn load_tape(
        &mut self,
        compiled: &Compiled,
        bindings: &[Binding],
        is_partial: bool,
    ) {
        self.queue.tapes.is_promised = false;
        let launches = &compiled.launches.list;
        let mut tape = if self.queue.tapes.select(compiled).is_some() {
            let mut tape = self.queue.tapes.list.pop().expect("it was selected");
            for at in tape.rebind(bindings) {
                tape.entries[at].bindings = self.bind_group(&tape, &launches[at]);
            }
            tape
        } else if compiled.launches.runs > 1
            && let Some(tape) = self.new_tape(compiled, bindings)
        {
            tape
        } else {
            return;
        };
        let is_trial_due = self.tunes() && self.tuner.has_turn() && {
            tape.untried.retain(|&at| launches[at].is_untried());
            !tape.untried.is_empty()
        };
        tape.wants_full_run = is_trial_due && is_partial;
        let tapes = &mut self.queue.tapes;
        tapes.is_playing = is_partial || !is_trial_due;
        tapes.push(tape);
    }

    pub(super) async fn play(&mut self, steps: &[Step], arguments: &[u32]) -> Result<()> {
        for dispatch in steps.iter().filter_map(Step::dispatch) {
            let Entry { whole, params, .. } = &self.queue.tapes.current().entries[dispatch];
            let (effort, words) = (whole.effort, params.len());
            if !self.queue.has_room_for(words) || !self.throttle.fits(self.queue.effort + effort) {
                self.queue.submit(&self.context).await?;
            }
            self.throttle.note_work(effort);
            self.queue.play(dispatch, arguments);
        }
        Ok(())
    }
}
