//! A program: dispatches over buffers, as plain data that any executor can run.

mod attention;
mod cost;
mod expr;
mod print;

use std::ops::Range;

pub(crate) use attention::{Attention, AttentionBackward, AttentionMerge, PART_NOTES, Rows};
pub(crate) use expr::{Access, Epilogue, Expr, Instruction, Register, Shift, Source, Store, View};

use crate::{
    DType, MatmulPrecision,
    base::{IS_NATIVE, SERVES_MODELS, sort_distinct},
    ir::graph::{CustomCall, Fold, Input, NodeId, Patches, Routine, Scaling, Word},
};

/// A product with at most so many rows is a [matvec](super::Target::is_matvec) on any device.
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
#[cfg_attr(
    not(target_arch = "wasm32"),
    expect(clippy::large_enum_variant, reason = "products are most of a program")
)]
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
    /// Alike elementwise dispatches, each with its count. The epilogue of the dispatch only lists their stores.
    #[cfg_attr(
        target_arch = "wasm32",
        expect(dead_code, reason = "a browser has too few bindings")
    )]
    Many(Vec<(usize, Epilogue)>),
    Attention(Box<Attention>),
    AttentionMerge(AttentionMerge),
    AttentionBackward(Box<AttentionBackward>),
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
    /// With this it gives the gradient of a norm, and `input` is that of the norm's result. This is the norm's input, or
    /// for softmax its result.
    pub saved: Option<Access>,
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
    pub is_matvec: bool,
    /// Only a matvec has one.
    pub norm: Option<Box<LeftNorm>>,
    /// In a convolution, `rhs` points to images, and this makes a matrix of them.
    pub unfolding: Option<Box<Unfolding>>,
    /// With this, the starts on the right are those of a stack's matrices, and not of the batches.
    pub gathering: Option<Box<Gathering>>,
    pub batches: usize,
    pub depth: usize,
    /// It is never `Auto`.
    pub precision: MatmulPrecision,
}

/// Each row on the left is first scaled to a mean square of 1, and multiplied by a dense weight.
#[derive(Clone, Debug)]
pub(crate) struct LeftNorm {
    pub weight: Access,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "it is for GPUs"))]
    pub epsilon: Word,
}

#[derive(Clone, Debug)]
pub(crate) struct Gathering {
    /// The number of each batch's matrix.
    pub index: Access,
    /// The numbers of the stack's matrices. Other batches take no step, and so give zeros.
    pub held: Range<usize>,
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
    /// The same as the field, but a build without models can see that it needs no code for that.
    pub fn gathering(&self) -> Option<&Gathering> {
        self.gathering.as_deref().filter(|_| SERVES_MODELS)
    }

    fn norm_weight(&self) -> Option<&Access> {
        self.norm.as_ref().map(|it| &it.weight)
    }

    /// Whether it may run on matrix units, and is large enough to gain by that.
    pub fn suits_matrix_units(&self) -> bool {
        let [rows, columns] = [self.lhs.lines, self.rhs.lines];
        let work = [self.batches, rows, columns, self.depth].iter().map(|&it| it as u64).product();
        (self.precision != MatmulPrecision::Highest && !self.is_matvec)
            && (self.depth >= 16 && (MIN_WORK_FOR_MATRIX_UNITS..).contains(&work))
    }

    /// Whether every line on the right is known to be quantised, and a row of whole units of so many elements.
    pub fn has_right_in(&self, unit: usize) -> bool {
        (self.rhs.start.dtype.blocks().is_some() && self.rhs.has_lines_in(unit))
            && (self.depth.is_multiple_of(unit)
                && self.twin.iter().all(|it| it.view.is_multiple_of(unit)))
    }

    /// Whether each row of results is a multiple of four long.
    pub fn has_whole_quads(&self) -> bool {
        self.rhs.lines.is_multiple_of(4)
    }

    /// Whether its left operand is f16 in whole words, as those take it.
    pub fn has_left_in_words(&self) -> bool {
        (self.lhs.start.dtype == DType::F16 && self.lhs.has_lines_in(WORD))
            && (self.narrowed.is_some() || self.depth.is_multiple_of(WORD))
    }
}

impl Kernel {
    /// The fused work that feeds it, and the buffers that it reads directly.
    pub fn operands(&self) -> (Option<&Expr>, Vec<&Access>) {
        match self {
            Self::Elementwise { .. } => (None, vec![]),
            Self::Reduce(Reduce { input, .. })
            | Self::Narrow(Narrow { input, .. })
            | Self::AttentionMerge(AttentionMerge { input, .. }) => (Some(input), vec![]),
            Self::Norm(it) => (Some(&it.input), it.saved.iter().collect()),
            Self::Routine { operands, .. } => (None, operands.iter().collect()),
            Self::Custom(it) => (None, it.starts.iter().collect()),
            Self::Gather(it) => (Some(&it.row), vec![&it.table]),
            Self::Matmul(it) => (
                None,
                [&it.lhs.start, &it.rhs.start]
                    .into_iter()
                    .chain(&it.twin)
                    .chain(it.norm_weight())
                    .chain(it.gathering().map(|it| &it.index))
                    .collect(),
            ),
            Self::Many(_) | Self::AttentionBackward(_) if !IS_NATIVE => {
                unreachable!("a browser has none")
            }
            Self::Many(all) => (None, all.iter().flat_map(|it| it.1.expr.loads()).collect()),
            Self::Joint(all) => {
                let rights = all
                    .iter()
                    .flat_map(|it| [&it.0.rhs.start].into_iter().chain(it.1.expr.loads()));
                (
                    None,
                    [&all[0].0.lhs.start]
                        .into_iter()
                        .chain(rights)
                        .chain(all[0].0.norm_weight())
                        .collect(),
                )
            }
            Self::Attention(it) => {
                let rows = [&it.key, &it.value].into_iter().chain(it.extras.iter());
                (Some(&it.query), rows.map(|it| &it.start).collect())
            }
            Self::AttentionBackward(it) => {
                (None, it.operands.iter().chain(it.extras.iter().map(|it| &it.start)).collect())
            }
        }
    }
}

impl Dispatch {
    /// One of the products of a [`Kernel::Joint`], by itself.
    fn of_product((matmul, epilogue): &(Matmul, Epilogue)) -> Self {
        Self { kernel: Kernel::Matmul(matmul.clone()), epilogue: epilogue.clone() }
    }

    /// The same for a part of [`Kernel::Many`].
    fn of_part((count, epilogue): &(usize, Epilogue)) -> Self {
        Self { kernel: Kernel::Elementwise { count: *count }, epilogue: epilogue.clone() }
    }

    /// The buffers that it reads, each once.
    pub fn reads(&self) -> Vec<BufferId> {
        let (prologue, mut accesses) = self.kernel.operands();
        accesses.extend(prologue.into_iter().chain([&self.epilogue.expr]).flat_map(Expr::loads));
        let mut buffers: Vec<_> = accesses.iter().map(|access| access.buffer).collect();
        sort_distinct(&mut buffers);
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
