//! A program: dispatches over buffers, as plain data that any executor can run.

mod cost;
mod expr;
mod print;

use std::ops::Range;

pub(crate) use expr::{Access, Epilogue, Expr, Instruction, Register, Source, Store, View};

use crate::{
    DType, MatmulPrecision,
    ir::graph::{CustomCall, Fold, Input, NodeId, Patches, Routine, Scaling, Word},
};

/// A product with at most so many rows is a *matvec*, whose cost is reading the right operand.
pub(crate) const MAX_MATVEC_ROWS: usize = 3;

/// In multiply-adds. Less takes no longer than the dispatch that would narrow a factor.
pub(crate) const MIN_WORK_FOR_MATRIX_UNITS: u64 = 1 << 22;

/// So many 16-bit elements are one wide load.
pub(crate) const WORD: usize = 8;

/// A position in [`Program::buffers`].
pub(crate) type BufferId = usize;

#[derive(Debug, Default)]
pub(crate) struct Program {
    pub buffers: Vec<Buffer>,
    pub dispatches: Vec<Dispatch>,
    /// The nodes that it evaluates, and where their values end up. That may be in an input which
    /// nothing else refers to.
    pub outputs: Vec<(NodeId, BufferId)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    /// As allocated, with padding.
    pub bytes: u64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Input(Input),
    /// Dead after its last use.
    Temporary,
    /// Outlasts the run.
    Output,
}

/// One kernel launch. The kernel makes results, and the epilogue turns each into stored elements.
#[derive(Clone, Debug)]
pub(crate) struct Dispatch {
    pub kernel: Kernel,
    pub epilogue: Epilogue,
}

#[derive(Clone, Debug)]
pub(crate) enum Kernel {
    Elementwise {
        count: usize,
    },
    Reduce(Reduce),
    Norm(Norm),
    Narrow(Narrow),
    Gather(Gather),
    Matmul(Matmul),
    /// Products of one vector, each with its own epilogue. That of the dispatch only lists their stores.
    Joint(Vec<(Matmul, Epilogue)>),
    Attention(Attention),
    AttentionMerge(AttentionMerge),
    Routine {
        routine: Routine,
        operands: Vec<Access>,
        count: usize,
    },
    Custom(Custom),
}

/// A user's kernel. Its epilogue only stores the results, densely.
#[derive(Clone, Debug)]
pub(crate) struct Custom {
    pub call: CustomCall,
    pub items: usize,
    /// Each maps an item to its first element in one input.
    pub starts: Vec<Access>,
}

/// Folds [outer, len, inner] into [outer, parts, inner].
#[derive(Clone, Debug)]
pub(crate) struct Reduce {
    pub input: Expr,
    pub fold: Fold,
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    pub part_size: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub input: Expr,
    pub rows: usize,
    pub len: usize,
    pub scaling: Scaling,
    pub epsilon: Word,
}

/// Makes f16 factors for the matrix units, of lines that are each scaled into range by a power of two.
/// Its epilogue only names the buffer. `narrow.wgsl` describes what that holds.
#[derive(Clone, Debug)]
pub(crate) struct Narrow {
    pub input: Expr,
    pub lines: usize,
    pub len: usize,
}

/// Where a buffer that [`Narrow`] wrote has what, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Narrowed {
    /// From one line to the next.
    pub pitch: usize,
    /// The exponent of the first line's power. The others follow, a word apart.
    pub powers: usize,
}

/// Makes only the results whose row is among `held_rows`, the first of which `table` points into.
#[derive(Clone, Debug)]
pub(crate) struct Gather {
    pub table: Access,
    pub row: Expr,
    pub count: usize,
    pub rows: usize,
    pub held_rows: Range<usize>,
    pub row_stride: isize,
    pub checked: bool,
    /// The input that lists the rows, if the pager could fetch them alone.
    pub listed_in: Option<usize>,
}

/// Makes [batches, lhs.lines, rhs.lines].
#[derive(Clone, Debug)]
pub(crate) struct Matmul {
    pub lhs: Matrix,
    /// Present if the left operand was narrowed. Its lines' powers are then taken off the results.
    pub narrowed: Option<Narrowed>,
    pub rhs: Matrix,
    /// The start of a second right operand, laid out like the first. Only a matvec has one.
    pub twin: Option<Access>,
    /// In a convolution, `rhs` points to images, and this makes a matrix of them.
    pub unfolding: Option<Box<Unfolding>>,
    pub batches: usize,
    pub depth: usize,
    /// It is never `Auto`.
    pub precision: MatmulPrecision,
}

#[derive(Clone, Debug)]
pub(crate) struct Unfolding {
    pub patches: Patches,
    pub image_stride: usize,
    /// Where this product starts along the whole depth.
    pub first_step: usize,
}

/// A matmul operand. A *line* is a row of the left one, or a column of the right one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrix {
    /// Maps a batch to its first element.
    pub start: Access,
    pub lines: usize,
    pub line_stride: isize,
    pub depth_stride: isize,
}

/// Token `t` sees the last `window` keys up to key `position + t`.
///
/// Results are [batches, tokens, heads, parts, head_size]. With several parts, each row has one
/// more element: the log of its softmax's denominator.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub query: Expr,
    /// Present if the queries were narrowed, for the matrix units.
    pub narrowed: Option<Narrowed>,
    pub key: Heads,
    pub value: Heads,
    pub batches: usize,
    pub tokens: usize,
    pub keys: usize,
    pub key_heads: usize,
    pub heads_per_key: usize,
    pub head_size: usize,
    pub part_size: usize,
    pub scale: Word,
    pub position: Word,
    pub window: Word,
}

/// Keys or values. Each is a dense run that starts at a multiple of four.
#[derive(Clone, Debug)]
pub(crate) struct Heads {
    /// Maps a position in [batches, key_heads] to its first element.
    pub start: Access,
    pub stride: isize,
}

/// Joins the parts that [`Attention`] made into `count` results.
#[derive(Clone, Debug)]
pub(crate) struct AttentionMerge {
    pub input: Expr,
    pub count: usize,
    pub parts: usize,
    pub head_size: usize,
}

impl Program {
    /// The shard that a buffer holds at the start, if any.
    pub fn input(&self, buffer: BufferId) -> Option<Input> {
        match self.buffers[buffer].role {
            Role::Input(input) => Some(input),
            _ => None,
        }
    }
}

impl Reduce {
    pub fn parts(&self) -> usize {
        self.len.div_ceil(self.part_size)
    }

    pub fn results(&self) -> usize {
        self.outer * self.parts() * self.inner
    }
}

impl Matrix {
    /// Whether every line is known to be contiguous, and to start at a multiple of `unit`.
    pub fn has_lines_in(&self, unit: usize) -> bool {
        self.depth_stride == 1
            && self.line_stride.unsigned_abs().is_multiple_of(unit)
            && self.start.view.is_multiple_of(unit)
    }
}

impl Matmul {
    /// Whether it may run on matrix units, and is large enough to gain by that.
    pub fn suits_matrix_units(&self) -> bool {
        let [rows, columns] = [self.lhs.lines, self.rhs.lines];
        let work = [self.batches, rows, columns, self.depth].iter().map(|&it| it as u64).product();
        (self.precision != MatmulPrecision::Highest && rows > MAX_MATVEC_ROWS)
            && (self.depth >= 16 && (MIN_WORK_FOR_MATRIX_UNITS..).contains(&work))
    }

    /// Whether every line on the right is known to be quantised, and a row of whole units of so many elements.
    pub fn has_right_in(&self, unit: usize) -> bool {
        (self.rhs.start.dtype.blocks().is_some() && self.rhs.has_lines_in(unit))
            && (self.depth.is_multiple_of(unit)
                && self.twin.iter().all(|it| it.view.is_multiple_of(unit)))
    }

    /// Whether its left operand is f16 in whole words, as those take it.
    pub fn has_left_in_words(&self) -> bool {
        (self.lhs.start.dtype == DType::F16 && self.lhs.has_lines_in(WORD))
            && (self.narrowed.is_some() || self.depth.is_multiple_of(WORD))
    }
}

impl Attention {
    pub fn parts(&self) -> usize {
        self.keys.div_ceil(self.part_size)
    }

    pub fn queries(&self) -> usize {
        self.batches * self.tokens * self.key_heads * self.heads_per_key
    }

    pub fn result_width(&self) -> usize {
        self.head_size + usize::from(self.parts() > 1)
    }
}

impl Kernel {
    /// The fused work that feeds it, and the buffers that it reads directly.
    pub fn operands(&self) -> (Option<&Expr>, Vec<&Access>) {
        match self {
            Self::Elementwise { .. } => (None, vec![]),
            Self::Reduce(Reduce { input, .. })
            | Self::Norm(Norm { input, .. })
            | Self::Narrow(Narrow { input, .. })
            | Self::AttentionMerge(AttentionMerge { input, .. }) => (Some(input), vec![]),
            Self::Routine { operands, .. } => (None, operands.iter().collect()),
            Self::Custom(it) => (None, it.starts.iter().collect()),
            Self::Gather(it) => (Some(&it.row), vec![&it.table]),
            Self::Matmul(it) => {
                (None, [&it.lhs.start, &it.rhs.start].into_iter().chain(&it.twin).collect())
            }
            Self::Joint(all) => {
                let rights = all
                    .iter()
                    .flat_map(|it| [&it.0.rhs.start].into_iter().chain(it.1.expr.loads()));
                (None, [&all[0].0.lhs.start].into_iter().chain(rights).collect())
            }
            Self::Attention(it) => (Some(&it.query), vec![&it.key.start, &it.value.start]),
        }
    }
}

impl Dispatch {
    /// One of the products of a [`Kernel::Joint`], by itself.
    fn of_product((matmul, epilogue): &(Matmul, Epilogue)) -> Self {
        Self { kernel: Kernel::Matmul(matmul.clone()), epilogue: epilogue.clone() }
    }

    /// The buffers that it reads, each once.
    pub fn reads(&self) -> Vec<BufferId> {
        let (prologue, mut accesses) = self.kernel.operands();
        accesses.extend(prologue.into_iter().chain([&self.epilogue.expr]).flat_map(Expr::loads));
        let mut buffers: Vec<_> = accesses.iter().map(|access| access.buffer).collect();
        buffers.sort();
        buffers.dedup();
        buffers
    }

    pub fn writes(&self) -> impl Iterator<Item = BufferId> {
        self.epilogue.stores.iter().map(|store| store.to.buffer)
    }

    /// The buffer of which it reads only some rows, and the input that lists them.
    pub fn sparse_read(&self) -> Option<(BufferId, usize)> {
        let Kernel::Gather(gather) = &self.kernel else { return None };
        let mut loads = self.epilogue.expr.loads().chain(gather.row.loads());
        let table = gather.table.buffer;
        loads.all(|other| other.buffer != table).then_some((table, gather.listed_in?))
    }
}
