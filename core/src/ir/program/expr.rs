//! Fused work: straight-line code over one element.

use super::BufferId;
use crate::{
    DType,
    base::{SERVES_MODELS, function::Function},
    ir::graph::{Dims, Layout, Word},
};

/// Maps the index of an element to an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    /// (size, stride), outermost first.
    pub runs: Dims<(usize, isize)>,
    pub offset: Word,
    /// The offset is a multiple of four.
    pub aligned: bool,
}

impl View {
    pub fn dense(len: usize) -> Self {
        Self::fixed(&Layout::dense(&[len]))
    }

    pub fn fixed(layout: &Layout) -> Self {
        let aligned = layout.offset.is_multiple_of(4);
        Self { runs: layout.runs(), offset: layout.offset.into(), aligned }
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.runs[..], [] | [(_, 1)])
    }

    /// Whether every address is a multiple of four.
    pub fn is_all_aligned(&self) -> bool {
        self.aligned && self.runs.iter().all(|(_, stride)| stride % 4 == 0)
    }

    /// The stride between the elements of each four, if they lie in one run.
    pub fn stride_within_quads(&self) -> Option<isize> {
        match self.runs[..] {
            [] => Some(0),
            [(_, stride)] => Some(stride),
            [.., (size, stride)] => size.is_multiple_of(4).then_some(stride),
        }
    }

    /// Whether each four elements are one aligned piece of memory.
    pub fn has_whole_quads(&self) -> bool {
        let outer = &self.runs[..self.runs.len().saturating_sub(1)];
        (self.stride_within_quads() == Some(1) && self.aligned)
            && outer.iter().all(|run| run.1 % 4 == 0)
    }

    /// Whether every address is known to be a multiple of `unit`.
    pub fn is_multiple_of(&self, unit: usize) -> bool {
        let strides = self.runs.iter().map(|run| run.1.unsigned_abs());
        self.offset.argument.is_none()
            && strides.chain([self.offset.fixed as usize]).all(|it| it.is_multiple_of(unit))
    }
}

/// A view of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub buffer: BufferId,
    pub dtype: DType,
    pub view: View,
}

/// The position of the instruction that made a value.
pub(crate) type Register = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub source: Source,
    /// The value is one that this dtype can hold, kept in the dtype's lane.
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// What the kernel computed for this element: 0, or 1 for the twin of a product.
    Result(usize),
    Load(Access),
    /// The address itself.
    Address(View),
    Scalar(Word),
    Convert(Register),
    Apply(Function, Dims<Register>),
}

/// Its value is that of its last instruction.
#[derive(Clone, Debug, Default)]
pub(crate) struct Expr {
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Epilogue {
    pub expr: Expr,
    pub stores: Vec<Store>,
}

#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub value: Register,
    pub to: Access,
    pub shift: Option<Shift>,
}

/// Moves each address on by a number of rows that the data gives. One that is then not below `len` is left out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shift {
    pub rows: Register,
    pub width: usize,
    pub len: usize,
}

impl Store {
    pub fn new(value: Register, to: Access) -> Self {
        Self { value, to, shift: None }
    }

    /// The same as the field, but a build can see that it needs no code for it.
    pub fn shift(&self) -> Option<Shift> {
        self.shift.filter(|_| SERVES_MODELS)
    }
}

impl Source {
    /// Whether it comes from a buffer or an argument.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn is_given(&self) -> bool {
        matches!(self, Self::Load(_) | Self::Scalar(_))
    }
}

impl Expr {
    pub fn load(access: Access) -> Self {
        let mut expr = Self::default();
        expr.push(access.dtype, Source::Load(access));
        expr
    }

    /// Appends an instruction, unless the same one is there already.
    pub fn push(&mut self, dtype: DType, source: Source) -> Register {
        let instruction = Instruction { source, dtype };
        self.instructions.iter().position(|other| *other == instruction).unwrap_or_else(|| {
            self.instructions.push(instruction);
            self.instructions.len() - 1
        })
    }

    pub fn convert(&mut self, value: Register, dtype: DType) -> Register {
        let from = self.instructions[value].dtype;
        // Widening within a lane changes no bit.
        if from == dtype || from.lane().dtype() == dtype {
            return value;
        }
        self.push(dtype, Source::Convert(value))
    }

    pub fn last(&self) -> Register {
        self.instructions.len() - 1
    }

    pub fn dtype(&self) -> DType {
        self.instructions[self.last()].dtype
    }

    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.instructions.iter().filter_map(|instruction| match &instruction.source {
            Source::Load(access) => Some(access),
            _ => None,
        })
    }
}

impl Epilogue {
    /// Stores the kernel's results as they are.
    pub fn plain(to: Access) -> Self {
        let mut expr = Expr::default();
        let value = expr.push(to.dtype, Source::Result(0));
        Self { expr, stores: vec![Store::new(value, to)] }
    }

    /// Whether some result is narrower than a word, and cannot be stored with its neighbours. `are_whole` says that
    /// the kernel makes whole quads.
    pub fn needs_atomics(&self, are_whole: bool) -> bool {
        let mut narrow = self.stores.iter().filter(|it| it.to.dtype.size() < 4);
        narrow.any(|it| !are_whole || !it.to.view.has_whole_quads())
    }

    /// The same work on the kernel's result plus what `partial` holds.
    pub fn after_adding(&self, partial: Access) -> Self {
        let mut expr = Expr::default();
        let addends =
            [Source::Result(0), Source::Load(partial)].map(|it| expr.push(DType::F32, it));
        let sum = expr.push(DType::F32, Source::Apply(Function::Add, addends[..].into()));
        let mut moved: Vec<Register> = Vec::new();
        for Instruction { source, dtype } in &self.expr.instructions {
            moved.push(match source {
                Source::Result(_) => sum,
                Source::Convert(value) => expr.push(*dtype, Source::Convert(moved[*value])),
                Source::Apply(function, operands) => {
                    let operands = operands.iter().map(|&operand| moved[operand]).collect();
                    expr.push(*dtype, Source::Apply(*function, operands))
                }
                leaf => expr.push(*dtype, leaf.clone()),
            });
        }
        let stores = self.stores.iter().map(|it| Store {
            value: moved[it.value],
            to: it.to.clone(),
            shift: it.shift().map(|shift| Shift { rows: moved[shift.rows], ..shift }),
        });
        Self { expr, stores: stores.collect() }
    }
}
