//! The WGSL kernels of the coracle tensor runtime.
//!
//! A kernel file is not a whole module. It names constants (tile sizes), fields of `params`
//! (lengths) and hooks (`load_*`, `store`), which the runtime defines in a prelude for the dtypes,
//! layouts and fused work at hand. [`Variant::source`] joins the pieces.
//!
//! This crate serves `coracle` alone, and its interface may change with any release.

mod unroll;

use std::fmt::Write;

/// One kernel file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Runs the fused expression alone.
    Elementwise,
    /// Folds one dimension.
    Reduce,
    /// Root-mean-square and layer normalisation.
    Norm,
    /// Reads elements by index.
    Gather,
    /// A product with few rows on the left.
    Matvec,
    /// The same for software adapters, where the columns on the right are neighbours in memory.
    MatvecAcross,
    /// A product through tiles in workgroup memory, for hardware.
    MatmulWorkgroup,
    /// A product through tiles in registers, for software adapters.
    MatmulThread,
    /// Attention with a workgroup for every four queries, for hardware.
    AttentionWorkgroup,
    /// Attention with a thread for every query, for software adapters.
    AttentionThread,
    /// Joins attention results that were split over the keys.
    AttentionMerge,
    /// Running folds.
    Scan,
    /// One pass of a merge sort.
    Sort,
    /// Bisection in sorted rows.
    Search,
    /// Folds sliding windows.
    Pool,
    /// Spreads values over sliding windows.
    Unpool,
}

/// A file under `wgsl/`, as `build.rs` left it.
macro_rules! wgsl {
    ($name:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/wgsl/", $name, ".wgsl"))
    };
}

const COMMON: &str = wgsl!("parts/common");
const FORMATS: &str = wgsl!("parts/formats");
const MATH: &str = wgsl!("parts/math");
const INTEGER: &str = wgsl!("parts/integer");
const TRIGONOMETRY: &str = wgsl!("parts/trigonometry");
/// For the preludes of kernels that slide a window.
pub const WINDOW: &str = wgsl!("parts/window");
const TEAM: &str = wgsl!("parts/team");
const ATTENTION: &str = wgsl!("parts/attention");

macro_rules! file {
    ($name:literal $(, $part:ident)*) => {
        ($name, &[$($part,)* wgsl!($name)])
    };
}

impl Kernel {
    /// The name of the kernel's file, without the extension.
    pub fn name(self) -> &'static str {
        self.files().0
    }

    fn files(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Elementwise => file!("elementwise"),
            Self::Reduce => file!("reduce", TEAM),
            Self::Norm => file!("norm", TEAM),
            Self::Gather => file!("gather"),
            Self::Matvec => file!("matvec", TEAM),
            Self::MatvecAcross => file!("matvec_across"),
            Self::MatmulWorkgroup => file!("matmul_workgroup"),
            Self::MatmulThread => file!("matmul_thread"),
            Self::AttentionWorkgroup => file!("attention_workgroup", ATTENTION),
            Self::AttentionThread => file!("attention_thread", ATTENTION),
            Self::AttentionMerge => file!("attention_merge"),
            Self::Scan => file!("scan"),
            Self::Sort => file!("sort"),
            Self::Search => file!("search"),
            Self::Pool => file!("pool"),
            Self::Unpool => file!("unpool"),
        }
    }
}

/// How a matmul operand lies in memory. A *line* is a row of the left operand or a column of the
/// right one, and *depth* is the dimension that is summed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixLayout {
    /// Aligned runs of four along the depth.
    AlongDepth,
    /// Aligned runs of four across the lines.
    AcrossLines,
    /// Anything else.
    Strided,
    /// The patches of an image.
    Patches,
}

impl MatrixLayout {
    /// The WGSL that reads 4x4 blocks of the operand `name`.
    pub fn loader(self, name: &str) -> String {
        let template = match self {
            Self::AlongDepth => wgsl!("parts/matrix_along_depth"),
            Self::AcrossLines => wgsl!("parts/matrix_across_lines"),
            Self::Strided => wgsl!("parts/matrix_strided"),
            Self::Patches => wgsl!("parts/matrix_patches"),
        };
        template.replace("MATRIX", name)
    }
}

/// A kernel with everything that it leaves open filled in. It identifies a pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The kernel file.
    pub kernel: Kernel,
    /// Its `u32` constants.
    pub constants: Vec<(&'static str, u32)>,
    /// The WGSL that declares its bindings and hooks.
    pub prelude: String,
}

impl Variant {
    /// The whole WGSL module. Its entry point is `main`.
    pub fn source(&self) -> String {
        let mut source = String::new();
        for (name, value) in &self.constants {
            let _ = writeln!(source, "const {name} = {value}u;");
        }
        let shared = [self.prelude.as_str(), COMMON, FORMATS, MATH, INTEGER, TRIGONOMETRY];
        for part in shared.iter().chain(self.kernel.files().1) {
            source.push('\n');
            unroll::expand(part, &self.constants, &mut source);
        }
        source
    }
}
