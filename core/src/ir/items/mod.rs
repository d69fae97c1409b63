//! Kernels that work item by item. An *item* is a run of results, made from one run of each operand.
//!
//! One file says all that the splitter and both executors need to know of such a kernel. Its operands
//! are dense, and they and its results are 32-bit.

#[cfg(feature = "models")]
mod nucleus;
#[cfg(not(target_arch = "wasm32"))]
mod radix;
mod search;
#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
mod select;
mod sort;

#[cfg(feature = "models")]
pub(crate) use nucleus::Nucleus;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use radix::{DigitCounts, RadixPass};
pub(crate) use {search::Search, sort::Sort};
#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
pub(crate) use {select::Select, sort::ShortSort};

use crate::base::Lane;

/// The threads of a workgroup that works together: one for each value of a byte.
pub(crate) const GROUP: usize = 256;

/// What the file of a kernel implements, for a struct of its sizes and settings.
trait Definition {
    fn describe(&self) -> Description;

    /// Makes one item on the CPU, from its runs of the operands. `lane` is that of the first.
    fn compute(&self, _lane: Lane, _operands: &[&[u32]], _results: &mut [u32]) {
        unreachable!("this kernel is for GPUs")
    }
}

/// The shader gets `WORKGROUP_SIZE`, `params.count` threads in all, `params.sharing`, `store`, a
/// `load_<name>` for each operand, and `sort_key` for the elements of the first. An operand that is left out holds
/// the positions in its run.
pub(crate) struct Description {
    /// The op to name in errors and profiles.
    pub name: &'static str,
    pub operands: Vec<Run>,
    /// How many results an item has, and their type.
    pub results: (usize, Lane),
    /// How many threads of a GPU make an item.
    pub threads: usize,
    /// Its threads work together, in workgroups of [`GROUP`].
    pub is_by_groups: bool,
    /// About how many elements are read for each result.
    pub reads: usize,
    /// The shader's other `params`. Lengths belong here, so that they need no new pipeline.
    pub params: Vec<(&'static str, usize)>,
    /// What is compiled into the shader.
    pub constants: Vec<(&'static str, usize)>,
}

/// What an item reads of one operand.
pub(crate) struct Run {
    pub name: &'static str,
    pub len: usize,
    /// Whether neighbouring items read the same run. The routine's `sharing` says how many do.
    pub is_shared: bool,
}

impl Run {
    fn own(name: &'static str, len: usize) -> Self {
        Self { name, len, is_shared: false }
    }

    fn shared(name: &'static str, len: usize) -> Self {
        Self { name, len, is_shared: true }
    }
}

macro_rules! kernels {
    ($($(#[$only:meta])* $name:ident in $shader:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum ItemKernel {
            $($(#[$only])* $name($name)),+
        }

        impl ItemKernel {
            pub fn describe(&self) -> Description {
                match self {
                    $($(#[$only])* Self::$name(it) => it.describe()),+
                }
            }

            #[inline]
            pub fn compute(&self, lane: Lane, operands: &[&[u32]], results: &mut [u32]) {
                match self {
                    $($(#[$only])* Self::$name(it) => it.compute(lane, operands, results)),+
                }
            }

            #[cfg(feature = "gpu")]
            pub fn shader(&self) -> coracle_shaders::Kernel {
                match self {
                    $($(#[$only])* Self::$name(_) => coracle_shaders::Kernel::$shader),+
                }
            }
        }

        $($(#[$only])* impl From<$name> for ItemKernel {
            fn from(kernel: $name) -> Self {
                Self::$name(kernel)
            }
        })+
    };
}

kernels! {
    #[cfg(not(target_arch = "wasm32"))]
    DigitCounts in RADIX_COUNTS,
    #[cfg(feature = "models")]
    Nucleus in NUCLEUS,
    #[cfg(not(target_arch = "wasm32"))]
    RadixPass in RADIX_PASS,
    Search in SEARCH,
    #[cfg(any(feature = "models", not(target_arch = "wasm32")))]
    Select in SELECT,
    #[cfg(any(feature = "models", not(target_arch = "wasm32")))]
    ShortSort in SORT_SHORT,
    Sort in SORT,
}
