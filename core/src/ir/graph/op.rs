//! The primitives.

use std::ops::Range;

use super::{AttentionForm, AttentionPass, CustomCall, Patches, Window};
use crate::{
    MatmulPrecision, Scalar,
    base::{Lane, function::Function},
    ir::items::ItemKernel,
};

/// What a node computes.
///
/// Only structure is here, since this is part of a program's cache key. Numbers that change from
/// step to step are the node's *arguments*: 32-bit words that a program takes at run time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// One element. Arguments: its bits, the low word first.
    Constant,
    /// 0, 1, 2 and so on.
    Iota,
    /// Elements with no value yet, all of which updates will fill.
    Blank,
    /// A scalar function. Its operands have one shape, and are converted to `lane` first.
    Map {
        function: Function,
        lane: Lane,
    },
    /// Folds the middle dimension of its operand, taken as [outer, len, inner].
    Reduce {
        fold: Fold,
        len: usize,
        inner: usize,
    },
    /// [batch.., m, k] by [batch.., k, n].
    Matmul(MatmulPrecision),
    /// [batch.., m, k], each by the matrix of a stack [count, k, n] that a third operand [batch..] names. The stack starts with
    /// the matrix of number `first`. A batch that names one outside it gives zeros.
    #[cfg_attr(not(feature = "models"), expect(dead_code, reason = "only mixtures gather"))]
    GatheredMatmul {
        precision: MatmulPrecision,
        first: usize,
    },
    /// Operands `table` and `row`, of one shape. An element is read `row * row_stride` past where
    /// `table` points. `checked` says that all rows are known to be below `rows`.
    ///
    /// With a third operand the table has only the rows `held`, and points at the first of them.
    /// The result is then that operand, with the elements from those rows written to it.
    Gather {
        rows: usize,
        held: Range<usize>,
        row_stride: isize,
        checked: bool,
    },
    /// Operands `window` and `update`: the whole node that `window` is a view of, with `update`
    /// written where the view points.
    ///
    /// With a third operand all are [rows, width], and that one moves each row on by so many rows. What then
    /// lies outside the node is left out.
    Update,
    /// Normalises runs of `len` elements. Argument: epsilon.
    ///
    /// With two operands it gives the gradient of the input. The first is that of the result, and the second is
    /// the input, or for softmax the result.
    Norm {
        len: usize,
        scaling: Scaling,
    },
    Attention(Box<AttentionForm>),
    AttentionBackward(Box<AttentionPass>),
    /// [batch.., m, k] by the patches of images [batch.., images, channels * plane].
    Convolve(Box<Patches>, MatmulPrecision),
    Routine(Box<Routine>),
    /// Its operands share their leading dimensions, and are dense within an item.
    Custom(Box<CustomCall>),
}

/// What a norm makes of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    /// A mean square of 1.
    RootMeanSquare,
    /// A mean of 0, and a variance of 1.
    Standard,
    Softmax,
}

/// On a GPU, a part of a scan that is longer than this takes a workgroup, and must be contiguous.
pub(crate) const SCAN_BY_THREADS: usize = 32;

/// A kernel that reads dense operands wherever it likes. They are 32-bit, but for a scan's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Routine {
    /// Running folds along the middle of [outer, len, inner]. They start afresh with each part, and
    /// wherever the second operand changes, if there is one.
    Scan { fold: Fold, len: usize, inner: usize, part_size: usize },
    /// So many neighbouring items share the runs that the kernel calls shared.
    Items { kernel: ItemKernel, sharing: usize },
    /// The sum of each window, or the place of its largest element in the plane.
    Pool { window: Window, finds_largest: bool },
    /// Adds a value to all of each window, or to the one place that the second operand names.
    Unpool(Window),
    #[cfg(feature = "geometric")]
    Geometric(super::Geometric),
}

impl Op {
    /// Whether its elements are computed where they are used, and so never need a buffer.
    pub fn is_generated(&self) -> bool {
        matches!(self, Self::Constant | Self::Iota)
    }

    /// How the parts of its sums are combined, once it is split.
    pub fn fold(&self) -> Fold {
        match self {
            Self::Reduce { fold, .. } => *fold,
            #[cfg(feature = "geometric")]
            Self::Routine(routine) => match **routine {
                Routine::Geometric(super::Geometric::Aggregate(it)) => it.fold,
                _ => Fold::Sum,
            },
            _ => Fold::Sum,
        }
    }

    /// Whether its data can make it fail, halfway through a run.
    pub fn may_fail(&self) -> bool {
        match self {
            Self::Gather { checked, .. } => !checked,
            Self::Custom(call) => call.may_fail,
            _ => false,
        }
    }
}

/// The ways to reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

impl Fold {
    pub fn function(self) -> Function {
        match self {
            Self::Sum => Function::Add,
            Self::Product => Function::Mul,
            Self::Max => Function::Maximum,
            Self::Min => Function::Minimum,
        }
    }

    /// The bits of the value that leaves any other unchanged.
    pub fn identity(self, lane: Lane) -> u64 {
        let [lowest, highest]: [Scalar; 2] = match lane {
            Lane::F32 | Lane::F64 | Lane::C64 => [f32::NEG_INFINITY.into(), f32::INFINITY.into()],
            Lane::I32 => [i32::MIN.into(), i32::MAX.into()],
            Lane::U32 => [0.into(), u32::MAX.into()],
            Lane::I64 => [i64::MIN.into(), i64::MAX.into()],
        };
        let value = match self {
            Self::Sum => 0.into(),
            Self::Product => 1.into(),
            Self::Max => lowest,
            Self::Min => highest,
        };
        value.bits(lane.dtype()).expect("it is within the lane's range")
    }
}
