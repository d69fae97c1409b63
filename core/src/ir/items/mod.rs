//! Kernels that work item by item. An *item* is a run of results, made from one run of each operand.
//!
//! One file says all that the splitter and both executors need to know of such a kernel. Its operands
//! are dense, and they and its results are 32-bit.

mod search;
mod sort;

pub(crate) use {search::Search, sort::Sort};

use crate::base::Lane;

/// What the file of a kernel implements, for a struct of its sizes and settings.
trait Definition {
    fn describe(&self) -> Description;

    /// Makes one item on the CPU, from its runs of the operands. `lane` is that of the first.
    fn compute(&self, lane: Lane, operands: &[&[u32]], results: &mut [u32]);
}

/// The shader gets `WORKGROUP_SIZE`, `params.count` threads in all, `params.sharing`, `store`, a
/// `load_<name>` for each operand, and `sort_key` for the elements of the first.
pub(crate) struct Description {
    /// The op to name in errors and profiles.
    pub name: &'static str,
    pub operands: Vec<Run>,
    /// How many results an item has, and their type.
    pub results: (usize, Lane),
    /// How many threads of a GPU make an item.
    pub threads: usize,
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
    ($($name:ident in $shader:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum ItemKernel {
            $($name($name)),+
        }

        impl ItemKernel {
            pub fn describe(&self) -> Description {
                match self {
                    $(Self::$name(it) => it.describe()),+
                }
            }

            #[inline]
            pub fn compute(&self, lane: Lane, operands: &[&[u32]], results: &mut [u32]) {
                match self {
                    $(Self::$name(it) => it.compute(lane, operands, results)),+
                }
            }

            #[cfg(feature = "gpu")]
            pub fn shader(&self) -> coracle_shaders::Kernel {
                match self {
                    $(Self::$name(_) => coracle_shaders::Kernel::$shader),+
                }
            }
        }

        $(impl From<$name> for ItemKernel {
            fn from(kernel: $name) -> Self {
                Self::$name(kernel)
            }
        })+
    };
}

kernels! {
    Search in SEARCH,
    Sort in SORT,
}
