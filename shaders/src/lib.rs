//! The WGSL kernels of the coracle tensor runtime.
//!
//! A kernel file is not a whole module. It names constants (tile sizes), fields of `params`
//! (lengths) and hooks (`load_*`, `store`), which the runtime defines in a prelude for the dtypes,
//! layouts and fused work at hand. A line such as `// Parts: cascade, team` asks for files of
//! `wgsl/parts` beyond those that all kernels get. [`Variant::source`] joins the pieces.
//!
//! This crate serves `coracle` alone, and its interface may change with any release.

mod unroll;

use std::fmt::Write;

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
/// For the preludes that have 64-bit integers.
pub const LONG: &str = wgsl!("parts/long");
/// For the preludes that cast an f64 to a narrower float. It needs [`LONG`].
pub const DOUBLE_BITS: &str = wgsl!("parts/double_bits");
/// For the preludes that compute in f64. It needs [`LONG`].
pub const DOUBLE: &str = concat!(wgsl!("parts/double"), wgsl!("parts/double_trigonometry"));
/// For the preludes that compute with complex numbers.
pub const COMPLEX: &str = wgsl!("parts/complex");
/// For the preludes of kernels that slide a window.
pub const WINDOW: &str = wgsl!("parts/window");
const CASCADE: &str = wgsl!("parts/cascade");
const TEAM: &str = wgsl!("parts/team");
/// One of these two completes the prelude of a kernel that has teams.
pub const TEAM_TREE: &str = wgsl!("parts/team_tree");
/// It needs subgroups.
pub const TEAM_SUBGROUPS: &str = wgsl!("parts/team_subgroups");
/// For the preludes that have a [`block_reader`].
pub const BLOCK_HELPERS: &str = wgsl!("blocks/helpers");
/// These four complete a user's WGSL, once their words in capitals are filled in.
pub const CUSTOM_SIZES: &str = wgsl!("parts/custom_sizes");
/// For each input.
pub const CUSTOM_INPUT: &str = wgsl!("parts/custom_input");
/// The entry point, if a thread owns an element.
pub const CUSTOM_ELEMENTS: &str = wgsl!("parts/custom_elements");
/// The entry point, if a workgroup owns an item.
pub const CUSTOM_ITEMS: &str = wgsl!("parts/custom_items");
const ROWS: &str = wgsl!("parts/rows");
/// One of these two completes the prelude of a kernel that goes over rows twice.
pub const ROWS_APART: &str = wgsl!("parts/rows_apart");
/// It needs rows of whole quads.
pub const ROWS_QUADS: &str = wgsl!("parts/rows_quads");
const ATTENTION: &str = wgsl!("parts/attention");
const ATTENTION_BACKWARD: &str = wgsl!("parts/attention_backward");
/// One of these two completes the prelude of an attention kernel.
pub const ATTENTION_PLAIN: &str = wgsl!("parts/attention_plain");
/// It has masks, soft caps, dropout and sinks.
pub const ATTENTION_EXTRAS: &str = wgsl!("parts/attention_extras");
/// For the preludes of attention to keys in pages.
pub const ATTENTION_PAGES: &str = wgsl!("parts/attention_pages");
const COLUMNS: &str = wgsl!("parts/columns");
/// For the preludes of matrix-vector kernels that take in a norm.
pub const COLUMNS_NORM: &str = wgsl!("parts/columns_norm");
/// For the preludes of products that gather their right operands.
pub const GATHERING: &str = wgsl!("parts/gathering");
const POWERS: &str = wgsl!("parts/powers");
const RADIX: &str = wgsl!("parts/radix");
const RANKS: &str = wgsl!("parts/ranks");
const THRESHOLD: &str = wgsl!("parts/threshold");
const RESULTS: &str = wgsl!("parts/results");

/// The kernels of `linalg` and `fft`, which are written as custom ops. They name `THREADS`, and some the type `Real`.
pub mod dense {
    /// `dense/cholesky.wgsl`
    pub const CHOLESKY: &str = wgsl!("dense/cholesky");
    /// `dense/fft.wgsl`
    pub const FFT: &str = wgsl!("dense/fft");
    /// `dense/jacobi.wgsl`
    pub const JACOBI: &str = wgsl!("dense/jacobi");
    /// `dense/lu.wgsl`
    pub const LU: &str = wgsl!("dense/lu");
    /// `dense/qr.wgsl`
    pub const QR: &str = wgsl!("dense/qr");
    /// `dense/triangular.wgsl`
    pub const TRIANGULAR: &str = wgsl!("dense/triangular");
}

/// One kernel file, whose first lines describe it. These are constants and not an enum, so that a
/// program links only those that it can launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The name of the file, without the extension.
    pub name: &'static str,
    files: &'static [&'static str],
}

impl Kernel {
    /// A user's. It has no file, and its prelude is the whole module.
    pub const CUSTOM: Self = Self { name: "custom", files: &[] };

    /// Whether it is [`Self::CUSTOM`].
    pub fn is_custom(self) -> bool {
        self.files.is_empty()
    }
}

macro_rules! kernels {
    ($($constant:ident = $name:literal $(+ $part:ident)*;)*) => {
        impl Kernel {$(
            #[doc = concat!("`", $name, ".wgsl`")]
            pub const $constant: Self = Self { name: $name, files: &[$($part,)* wgsl!($name)] };
        )*}
    };
}

// `build.rs` lists the files.
include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// The WGSL that decodes the array `buffer`, for a block format such as `q4_k`.
pub fn block_reader(format: &str, buffer: &str) -> String {
    let own = match format {
        "q8_0" => wgsl!("blocks/q8_0"),
        "q4_0" => wgsl!("blocks/q4_0"),
        "q4_1" => wgsl!("blocks/q4_1"),
        "q5_0" => wgsl!("blocks/q5_0"),
        "q5_1" => wgsl!("blocks/q5_1"),
        "q4_k" => wgsl!("blocks/q4_k"),
        "q5_k" => wgsl!("blocks/q5_k"),
        "q6_k" => wgsl!("blocks/q6_k"),
        "q2_k" => wgsl!("blocks/q2_k"),
        "q3_k" => wgsl!("blocks/q3_k"),
        "iq4_nl" => wgsl!("blocks/iq4_nl"),
        "iq4_xs" => wgsl!("blocks/iq4_xs"),
        "mxfp4" => wgsl!("blocks/mxfp4"),
        "iq3_s" => wgsl!("blocks/iq3_s"),
        "iq3_xxs" => wgsl!("blocks/iq3_xxs"),
        "iq2_s" => wgsl!("blocks/iq2_s"),
        "iq2_xs" => wgsl!("blocks/iq2_xs"),
        "iq2_xxs" => wgsl!("blocks/iq2_xxs"),
        _ => panic!("no file decodes {format}"),
    };
    let has_grid = format.starts_with("iq2") || format.starts_with("iq3");
    let by_quads = if has_grid { wgsl!("blocks/by_quads") } else { "" };
    [wgsl!("blocks/common"), by_quads, own].concat().replace("BUFFER", buffer)
}

/// The WGSL of `<format>_entry(number)`, which reads a code book.
pub fn grid_reader(format: &str, entries: &[u16]) -> String {
    let mut words = String::new();
    for pair in entries.chunks(2) {
        let _ = write!(words, "{}u,", u32::from(pair[0]) | u32::from(pair[1]) << 16);
    }
    wgsl!("blocks/grid").replace("FORMAT", format).replace("WORDS", &words)
}

/// The WGSL that declares an array in workgroup memory for matrix units, of `<name>_QUADS` quads.
pub fn cells(name: &str, element: &str, are_scalars: bool) -> String {
    let template =
        if are_scalars { wgsl!("parts/cells_scalars") } else { wgsl!("parts/cells_quads") };
    template.replace("ARRAY", name).replace("ELEMENT", element)
}

/// How a matrix-vector kernel multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dots {
    /// Any right operand, through a [`MatrixLayout::loader`].
    Quads,
    /// Quantised runs, by one row of f32.
    Runs,
    /// Quantised runs, by activations that [`Kernel::MATVEC_BYTES`] has rounded.
    Bytes,
}

impl Dots {
    /// The WGSL that loads the left operand, unless the kernel has that.
    pub fn left(self) -> &'static str {
        match self {
            Self::Quads => wgsl!("parts/dots_quads"),
            Self::Runs => wgsl!("parts/dots_runs"),
            Self::Bytes => "",
        }
    }

    /// The WGSL that multiplies by the operand `name`. Runs lie in `buffer`.
    pub fn right(self, name: &str, buffer: &str) -> String {
        let template = match self {
            Self::Quads => wgsl!("parts/matrix_quads"),
            Self::Runs => concat!(wgsl!("parts/matrix_starts"), wgsl!("parts/matrix_runs")),
            Self::Bytes => concat!(wgsl!("parts/matrix_starts"), wgsl!("parts/matrix_bytes")),
        };
        template.replace("MATRIX", name).replace("BUFFER", buffer)
    }
}

/// What a thread of [`Kernel::MATMUL_COOPERATIVE`] fetches of an operand at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Eight 16-bit floats along a line.
    Word,
    /// A quantised run, or half of one.
    Run,
    /// Four steps on four lines, through a [`MatrixLayout::loader`].
    Block,
}

impl Unit {
    /// The WGSL that fetches the tiles of the operand `name`. Words and runs lie in `buffer`.
    pub fn fetcher(self, name: &str, buffer: &str) -> String {
        let own = match self {
            Self::Word => wgsl!("parts/units_words"),
            Self::Run => wgsl!("parts/units_runs"),
            Self::Block => wgsl!("parts/units_blocks"),
        };
        [own, wgsl!("parts/units")].concat().replace("MATRIX", name).replace("BUFFER", buffer)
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
    /// The lines that enable extensions, which must come first.
    pub directives: String,
    /// Its `u32` constants.
    pub constants: Vec<(String, u32)>,
    /// The WGSL that declares its bindings and hooks.
    pub prelude: String,
}

impl Variant {
    /// Whether the compiler is to keep its indices within bounds, on a driver that guards buffers by itself.
    /// The kernels for matrix units have no registers to spare for that, and no index that depends on data.
    pub fn needs_bounds_checks(&self) -> bool {
        !self.directives.contains("cooperative_matrix")
    }

    /// The whole WGSL module. Its entry point is `main`.
    pub fn source(&self) -> String {
        let mut source = self.directives.clone();
        if self.kernel.is_custom() {
            return source + &self.prelude;
        }
        for (name, value) in &self.constants {
            let _ = writeln!(source, "const {name} = {value}u;");
        }
        let shared = [self.prelude.as_str(), COMMON, FORMATS, MATH, INTEGER, TRIGONOMETRY];
        for part in shared.iter().chain(self.kernel.files) {
            source.push('\n');
            unroll::expand(part, &self.constants, &mut source);
        }
        source
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    /// Chromium on SwiftShader lets an array that is declared in a loop keep its last value, unless it
    /// has an initialiser. The exceptions hold cooperative matrices, which no browser has.
    #[test]
    fn every_local_variable_has_an_initialiser() {
        let mut bare = Vec::new();
        for folder in ["wgsl", "wgsl/blocks", "wgsl/dense", "wgsl/parts"] {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
            for file in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
                let text = file.is_file().then(|| fs::read_to_string(file).unwrap());
                let lines = text.iter().flat_map(|it| it.lines()).map(str::trim);
                let found = lines.filter(|it| it.starts_with("var ") && !it.contains(" = "));
                bare.extend(found.map(String::from));
            }
        }
        bare.retain(|it| {
            !["Sums", "Left", "Right"].iter().any(|of| it.contains(&format!("<{of},")))
        });
        assert_eq!(bare, [""; 0]);
    }
}
