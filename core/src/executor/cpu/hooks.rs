//! Runs prologues and epilogues, a block of elements at a time.
//!
//! Each instruction is one vectorised loop over a block that stays in the first-level cache, so
//! the cost of interpreting is spread over the block.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use super::{
    access::{Run, convert, for_each_run, read_run, words_of, write_run},
    region::Region,
    simd::vectorised,
};
use crate::{
    base::{
        Lane,
        function::{Function, elements_mut},
    },
    executor::Binding,
    ir::{
        graph::Word,
        program::{Access, BufferId, Epilogue, Expr, Instruction, Shift, Source, View},
    },
};

pub(super) const BLOCK: usize = 1024;

/// The buffers and arguments of a run.
pub(super) struct Machine<'a> {
    pub bindings: &'a [Binding],
    pub arguments: &'a [u32],
}

// SAFETY: a browser has one thread.
#[cfg(target_arch = "wasm32")]
unsafe impl Sync for Machine<'_> {}

impl<'a> Machine<'a> {
    pub fn region(&self, buffer: BufferId) -> Region<'a> {
        match &self.bindings[buffer] {
            Binding::AtHome(home, bytes) => {
                Region::read_only(&home.mapped().unwrap_or_default()[..*bytes as usize])
            }
            #[cfg(not(target_arch = "wasm32"))]
            Binding::Fresh(extent) => Region::fresh(extent),
            binding => Region::writable(binding.lease().on_host()),
        }
    }

    pub fn word(&self, word: Word) -> u32 {
        word.resolve(self.arguments)
    }

    pub fn address(&self, view: &View, index: usize) -> usize {
        let mut address = 0;
        for_each_run(view, self.arguments, index..index + 1, |run, _| address = run.address);
        address
    }

    pub fn addresses(&self, view: &View, indices: Range<usize>, out: &mut [u32]) {
        for_each_run(view, self.arguments, indices, |run, part| {
            out[part].iter_mut().enumerate().for_each(|(step, out)| *out = run.at(step) as u32);
        });
    }

    /// Borrows the elements if they are dense and stored as their lane has them, and otherwise decodes them.
    fn load<'b>(
        &'b self,
        access: &Access,
        indices: Range<usize>,
        scratch: &'b mut [u32],
    ) -> &'b [u32] {
        let region = self.region(access.buffer);
        let words = access.dtype.lane().words();
        if access.dtype.size() == 4 * words && matches!(access.view.runs[..], [(_, 1)]) {
            let first = self.word(access.view.offset) as usize + indices.start;
            return region.slice(first * words, indices.len() * words);
        }
        vectorised(
            #[inline(always)]
            || {
                for_each_run(
                    &access.view,
                    self.arguments,
                    indices,
                    #[inline(always)]
                    |run, part| {
                        let out = &mut scratch[words_of(part, access.dtype.lane())];
                        read_run(region, access.dtype, run, out);
                    },
                );
            },
        );
        scratch
    }
}

fn apply(function: Function, lane: Lane, out: &mut [u32], operands: [&[u32]; 3]) {
    vectorised(
        #[inline(always)]
        || function.apply(lane, out, operands),
    );
}

type Values<'a> = SmallVec<[&'a [u32]; 32]>;

/// One thread's registers for an expression.
struct Interpreter<'a> {
    machine: &'a Machine<'a>,
    expr: &'a Expr,
    registers: Vec<u32>,
    /// The length of the last block. While it stays the same, scalars need no refill.
    len: usize,
}

impl<'a> Interpreter<'a> {
    fn new(machine: &'a Machine<'a>, expr: &'a Expr) -> Self {
        Self { machine, expr, registers: Vec::new(), len: 0 }
    }

    /// Gives the value of every instruction, for at most a block of elements. Returning them would copy the whole list.
    fn run<'b>(
        &'b mut self,
        indices: Range<usize>,
        results: &[&'b [u32]],
        values: &mut Values<'b>,
    ) {
        let (machine, instructions) = (self.machine, &self.expr.instructions);
        let words: usize = instructions.iter().map(|it| it.dtype.lane().words()).sum();
        self.registers.resize(self.registers.len().max(words * indices.len()), 0);
        let has_scalars = std::mem::replace(&mut self.len, indices.len()) == indices.len();
        let mut registers = &mut self.registers[..];
        for Instruction { source, dtype } in instructions {
            let out;
            (out, registers) = registers.split_at_mut(indices.len() * dtype.lane().words());
            match source {
                Source::Result(which) => {
                    values.push(results[*which]);
                    continue;
                }
                Source::Load(access) => {
                    values.push(machine.load(access, indices.clone(), out));
                    continue;
                }
                Source::Address(view) => machine.addresses(view, indices.clone(), out),
                Source::Scalar(_) if has_scalars => {}
                Source::Scalar(word) if dtype.lane().words() == 2 => {
                    elements_mut::<i64>(out).fill(word.with_next().map(|it| machine.word(it)));
                }
                Source::Scalar(word) => out.fill(machine.word(*word)),
                Source::Convert(from) => {
                    convert(instructions[*from].dtype.lane(), *dtype, values[*from], out)
                }
                Source::Apply(function, operands) => {
                    let operands =
                        [0, 1, 2].map(|at| operands.get(at).map_or(&[][..], |&it| values[it]));
                    apply(*function, dtype.lane(), out, operands);
                }
            }
            values.push(out);
        }
    }
}

/// Evaluates a prologue.
pub(super) struct Reader<'a>(Interpreter<'a>);

impl<'a> Reader<'a> {
    pub fn new(machine: &'a Machine<'a>, prologue: &'a Expr) -> Self {
        Self(Interpreter::new(machine, prologue))
    }

    /// At most a block of elements.
    pub fn block<T: Pod>(&mut self, indices: Range<usize>) -> &[T] {
        let mut values = Values::new();
        self.0.run(indices, &[], &mut values);
        cast_slice(values.last().expect("an expression has a value"))
    }

    pub fn read<T: Pod>(&mut self, start: usize, out: &mut [T]) {
        for (block, out) in cast_slice_mut::<T, u32>(out).chunks_mut(BLOCK).enumerate() {
            let start = start + block * BLOCK;
            out.copy_from_slice(self.block(start..start + out.len()));
        }
    }
}

/// What is left of a dense run within one row, once that is moved.
fn shifted(
    run: Run,
    part: Range<usize>,
    Shift { width, len, .. }: Shift,
    rows: u32,
) -> (Run, Range<usize>) {
    // An address before the buffer has wrapped around in 32 bits.
    let start = i64::from(run.address as i32) + i64::from(rows) * width as i64;
    let [first, end] =
        [0, len as i64].map(|edge| (edge - start).clamp(0, part.len() as i64) as usize);
    (
        Run { address: start.clamp(0, len as i64) as usize, ..run },
        part.start + first..part.start + end,
    )
}

/// Runs an epilogue. The kernel gives each index to exactly one writer.
pub(super) struct Writer<'a> {
    interpreter: Interpreter<'a>,
    epilogue: &'a Epilogue,
}

impl<'a> Writer<'a> {
    pub fn new(machine: &'a Machine<'a>, epilogue: &'a Epilogue) -> Self {
        Self { interpreter: Interpreter::new(machine, &epilogue.expr), epilogue }
    }

    /// For 32-bit results.
    pub fn write<T: Pod>(&mut self, start: usize, results: &[T]) {
        self.write_words(start, cast_slice(results), Lane::U32);
    }

    /// For results in any lane.
    pub fn write_words(&mut self, start: usize, results: &[u32], lane: Lane) {
        for (block, results) in results.chunks(BLOCK * lane.words()).enumerate() {
            let start = start + block * BLOCK;
            self.block(start..start + results.len() / lane.words(), &[results]);
        }
    }

    /// At most a block of elements. `results` has a list for each result that the epilogue reads.
    pub fn block(&mut self, indices: Range<usize>, results: &[&[u32]]) {
        let machine = self.interpreter.machine;
        let mut values = Values::new();
        self.interpreter.run(indices.clone(), results, &mut values);
        for store in &self.epilogue.stores {
            let (to, rows) = (&store.to, store.shift().map(|shift| (shift, values[shift.rows])));
            let values = values[store.value];
            let region = machine.region(to.buffer);
            vectorised(
                #[inline(always)]
                || {
                    for_each_run(
                        &to.view,
                        machine.arguments,
                        indices.clone(),
                        #[inline(always)]
                        |mut run, mut part| {
                            if let Some((shift, rows)) = rows {
                                (run, part) = shifted(run, part.clone(), shift, rows[part.start]);
                            }
                            // SAFETY: these indices are this writer's alone, a stored view maps
                            // different indices to different elements, and a stored value never
                            // borrows from the buffer that it goes to.
                            unsafe {
                                write_run(
                                    region,
                                    to.dtype,
                                    run,
                                    &values[words_of(part, to.dtype.lane())],
                                )
                            };
                        },
                    );
                },
            );
        }
    }
}
