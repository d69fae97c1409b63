//! Writes the WGSL hooks through which kernels load and store. Dtypes, strides and fused work are
//! all dealt with here, so that a kernel sees only values of a lane, at flat indices.

use std::fmt::Write;

use coracle_shaders::{BLOCK_HELPERS, COMPLEX, LONG, WINDOW, block_reader, grid_reader};

use super::shader::{Bound, ShaderBuilder};
use crate::{
    DType,
    base::{HAS_COMPLEX, HAS_F64, Lane, function::Function},
    ir::{
        graph::{Fold, Window, Word},
        program::{
            Access, Epilogue, Expr, Instruction, Narrowed, Register, Shift, Source, Store, View,
            WORD,
        },
    },
};

/// Strides wrap around, so a negative one works in u32.
pub(super) fn stride_word(stride: isize) -> usize {
    stride as u32 as usize
}

impl ShaderBuilder {
    /// The name of a lane's type, which is then defined.
    pub fn wgsl_type(&mut self, lane: Lane) -> &'static str {
        if lane.words() == 1 {
            return lane.dtype().name();
        }
        if HAS_COMPLEX && lane == Lane::C64 {
            self.define("complex", COMPLEX.into());
            return "Complex";
        }
        // An f64 travels as its bits, so that any GPU can move it.
        self.define("long", LONG.into());
        "Long"
    }

    /// The WGSL that reads a value of a lane from parameters.
    fn scalar(&mut self, lane: Lane, words: [Word; 2]) -> String {
        let low = self.unnamed_param(words[0]);
        let bits = match lane.words() {
            1 => low,
            _ => format!("vec2({low}, {})", self.unnamed_param(words[1])),
        };
        format!("bitcast<{}>({bits})", self.wgsl_type(lane))
    }

    /// Has the hooks from here on rely on the kernel for the index modulo `row_len`.
    pub fn track_column(&mut self, row_len: usize) {
        self.row_len = Some(row_len);
        self.define("current_column", "var<private> current_column: u32;".into());
    }

    /// Defines `name(index) -> u32`, the address of an element of a view.
    pub fn address_hook(&mut self, name: &str, view: &View) {
        let mut body = format!(
            "    var address = {};\n    var rest = index;\n",
            self.unnamed_param(view.offset)
        );
        let moving =
            view.runs.iter().position(|&(_, stride)| stride != 0).unwrap_or(view.runs.len());
        for (dim, &(size, stride)) in view.runs.iter().enumerate().skip(moving).rev() {
            // The outermost dimension takes whatever is left.
            let is_column = dim + 1 == view.runs.len() && Some(size) == self.row_len;
            let size = (dim > 0).then(|| self.unnamed_param(size));
            let position = match &size {
                Some(_) if is_column => "current_column".into(),
                Some(size) => format!("rest % {size}"),
                None => "rest".into(),
            };
            let _ = match stride {
                0 => Ok(()),
                1 => writeln!(body, "    address += {position};"),
                _ => writeln!(
                    body,
                    "    address += {position} * {};",
                    self.unnamed_param(stride_word(stride))
                ),
            };
            if let Some(size) = size.filter(|_| dim > moving) {
                let _ = writeln!(body, "    rest /= {size};");
            }
        }
        self.define(
            name,
            format!("fn {name}(index: u32) -> u32 {{\n{body}    return address;\n}}"),
        );
    }

    pub fn address_of_index(&mut self, view: &View) -> String {
        let name = self.fresh_name("address");
        self.address_hook(&name, view);
        format!("{name}(index)")
    }

    /// Defines `name(address)`, which reads one element of a buffer.
    pub fn element_hook(&mut self, name: &str, access: &Access) {
        let words = self.bind(Bound::Buffer(access.buffer), unit_of(access.dtype), false);
        let lane = self.wgsl_type(access.dtype.lane());
        let value = match access.dtype {
            DType::F32 | DType::I32 | DType::U32 | DType::I64 | DType::F64 | DType::C64 => {
                format!("bitcast<{lane}>({words}[address])")
            }
            DType::F16 | DType::BF16 => {
                format!("decode_{}(half_word({words}[address >> 1u], address))", access.dtype)
            }
            DType::U8 => format!("i32(byte_of_word({words}[address >> 2u], address))"),
            DType::Bool => format!("i32(byte_of_word({words}[address >> 2u], address) != 0u)"),
            DType::Quantised(_) => {
                format!("{}_quad(address)[address & 3u]", self.block_hooks(access))
            }
        };
        self.define(name, format!("fn {name}(address: u32) -> {lane} {{\n    return {value};\n}}"));
    }

    /// Defines `name(address) -> vec4<f32>`, for an address that is a multiple of four. It shifts,
    /// since SwiftShader really divides.
    pub fn quad_hook(&mut self, name: &str, access: &Access) {
        let value = if access.dtype.blocks().is_some() {
            format!("{}_quad(address)", self.block_hooks(access))
        } else {
            let element = if access.dtype == DType::F32 { "vec4<u32>" } else { "vec2<u32>" };
            let quads = self.bind(Bound::Buffer(access.buffer), element, false);
            format!("decode_quad_{}({quads}[address >> 2u])", access.dtype)
        };
        self.define(
            name,
            format!("fn {name}(address: u32) -> vec4<f32> {{\n    return {value};\n}}"),
        );
    }

    /// Defines the functions of `blocks/common.wgsl` for a quantised buffer, and returns their prefix.
    pub fn block_hooks(&mut self, access: &Access) -> String {
        let words = self.bind(Bound::Buffer(access.buffer), "u32", false);
        if let Some(format) = access.dtype.blocks() {
            self.define("blocks", BLOCK_HELPERS.into());
            self.define(&words, block_reader(format.name(), &words));
            if !format.grid().is_empty() {
                self.define(format.name(), grid_reader(format.name(), format.grid()));
            }
        }
        words
    }

    /// Defines `name(address) -> i32`, the exponent by which the line at that address was scaled.
    pub fn power_hook(&mut self, name: &str, narrowed: Option<(Narrowed, &Access)>) {
        // Browsers have no matrix units, so nothing is narrowed there.
        let narrowed = narrowed.filter(|_| !cfg!(target_arch = "wasm32"));
        let value = narrowed.map_or("0".into(), |(Narrowed { pitch, powers }, access)| {
            // It shares the binding through which the kernel reads the lines, whatever that holds.
            let element = self.element_of(access.buffer).expect("the lines are bound first");
            let words = self.bind(Bound::Buffer(access.buffer), element, false);
            let [pitch, powers] = [pitch, powers].map(|it| self.unnamed_param(it));
            let at = format!("({powers} + address / {pitch} * {WORD}u)");
            let word = match element {
                "vec4<u32>" => format!("{words}[{at} / 8u].x"),
                "vec2<u32>" => format!("{words}[{at} / 4u].x"),
                _ => format!("{words}[{at} / 2u]"),
            };
            format!("i32(unpack2x16float({word}).x)")
        });
        self.define(name, format!("fn {name}(address: u32) -> i32 {{\n    return {value};\n}}"));
    }

    /// Defines `name(index)`, the value of a prologue.
    pub fn load_hook(&mut self, name: &str, expr: &Expr) {
        let (body, last, lane) =
            (self.statements(expr, &[]), expr.last(), self.wgsl_type(expr.dtype().lane()));
        self.define(
            name,
            format!("fn {name}(index: u32) -> {lane} {{\n{body}    return v{last};\n}}"),
        );
    }

    /// Defines `store(index, result)`, which runs the epilogue. `owns_words` promises that no two
    /// threads store to one word.
    pub fn store_hook(&mut self, epilogue: &Epilogue, result: Lane, owns_words: bool) {
        let results = format!("result: {}", self.wgsl_type(result));
        let mut stores = String::new();
        for store in &epilogue.stores {
            let (writer, address) =
                (self.writer(&store.to, owns_words), self.address_of_index(&store.to.view));
            let write = format!("{writer}(address, v{});", unrounded(epilogue, store));
            stores += &self.at_address(store, &address, |rows| format!("v{rows}"), &write);
        }
        let body = self.statements(&epilogue.expr, &[]);
        self.define("store", format!("fn store(index: u32, {results}) {{\n{body}{stores}}}"));
    }

    /// The WGSL that runs `write` with `address` set to where a store goes. `read` gives that of a register.
    pub(super) fn at_address(
        &mut self,
        store: &Store,
        address: &str,
        read: fn(Register) -> String,
        write: &str,
    ) -> String {
        let Some(Shift { rows, width, len }) = store.shift() else {
            return format!("    {{ let address = {address}; {write} }}\n");
        };
        let ([width, len], rows) = ([width, len].map(|it| self.unnamed_param(it)), read(rows));
        format!(
            "    {{ let address = {address} + u32({rows}) * {width}; if address < {len} {{ {write} }} }}\n"
        )
    }

    /// Defines a function that writes one element at an address, and returns its name.
    pub fn writer(&mut self, to: &Access, owns_words: bool) -> String {
        let per_word = (4 / to.dtype.size()).max(1);
        let is_atomic = per_word > 1 && !owns_words;
        let words = self.bind(
            Bound::Buffer(to.buffer),
            if is_atomic { "atomic<u32>" } else { unit_of(to.dtype) },
            true,
        );
        let bits = match to.dtype {
            DType::F16 | DType::BF16 => format!("encode_{}(value)", to.dtype),
            _ => format!("bitcast<{}>(value)", unit_of(to.dtype)),
        };
        let word = format!("{words}[address / {per_word}u]");
        let width = 32 / per_word;
        let field = format!(
            "let shift = address % {per_word}u * {width}u;\n    let others = ~({:#x}u << shift);",
            u32::MAX >> (32 - width)
        );
        let body = match (per_word, is_atomic) {
            (1, _) => format!("{words}[address] = {bits};"),
            (_, false) => format!("{field}\n    {word} = ({word} & others) | ({bits} << shift);"),
            (_, true) => format!(
                "{field}\n    atomicAnd(&{word}, others);\n    atomicOr(&{word}, {bits} << shift);"
            ),
        };
        let (name, lane) = (self.fresh_name("write"), self.wgsl_type(to.dtype.lane()));
        self.define(&name, format!("fn {name}(address: u32, value: {lane}) {{\n    {body}\n}}"));
        name
    }

    /// Defines the type `Partial`, `identity()` and `combine(Partial, Partial)`.
    pub fn combine_hook(&mut self, fold: Fold, lane: Lane) {
        let bits = fold.identity(lane);
        let identity = self.scalar(lane, [bits, bits >> 32].map(|it| (it as u32 as usize).into()));
        let (function, lane) = (self.function_hook(fold.function(), lane, 2), self.wgsl_type(lane));
        let text = format!(
            "alias Partial = {lane};
fn identity() -> Partial {{ return {identity}; }}
fn combine(a: Partial, b: Partial) -> Partial {{ return {function}(a, b); }}"
        );
        self.define("combine", text);
    }

    /// Defines `sliding_window()`, with the rest of `parts/window.wgsl`.
    pub fn window_hook(&mut self, window: &Window) {
        let [z, y, x] =
            window.0.map(|it| [it.input, it.output, it.kernel, it.stride, it.padding, it.dilation]);
        let fields: String =
            (0..x.len()).map(|at| self.vector_param([x[at], y[at], z[at]]) + ", ").collect();
        let text =
            format!("{WINDOW}\nfn sliding_window() -> Window {{ return Window({fields}); }}");
        self.define("sliding_window", text);
    }

    /// Defines a row of the function table, and returns its name.
    fn function_hook(&mut self, function: Function, lane: Lane, arity: usize) -> String {
        let body = function.wgsl(lane).expect("the tensor API refuses other lanes");
        let name = format!("{}_{}", function.name(), lane.dtype());
        let names = &["a", "b", "c"][..arity];
        if HAS_F64 && lane == Lane::F64 {
            let [operands, unpacked] = ["NAME_bits: Long, ", "    let NAME = double(NAME_bits);\n"]
                .map(|text| names.iter().map(|it| text.replace("NAME", it)).collect::<String>());
            self.define_doubles();
            self.define(&name, format!("fn {name}({operands}) -> Long {{\n{unpacked}    return double_bits(f64({body}));\n}}"));
            return name;
        }
        let lane = self.wgsl_type(lane);
        let operands: Vec<_> = names.iter().map(|it| format!("{it}: {lane}")).collect();
        let operands = operands.join(", ");
        self.define(
            &name,
            format!("fn {name}({operands}) -> {lane} {{\n    return {lane}({body});\n}}"),
        );
        name
    }

    /// One `let v<register>` for each instruction. `given` has the WGSL for some of them.
    pub fn statements(&mut self, expr: &Expr, given: &[(Register, String)]) -> String {
        let mut text = String::new();
        for (register, Instruction { source, dtype }) in expr.instructions.iter().enumerate() {
            if let Some((_, value)) = given.iter().find(|it| it.0 == register) {
                let _ = writeln!(text, "    let v{register} = {value};");
                continue;
            }
            let lane = self.wgsl_type(dtype.lane());
            let value = match source {
                Source::Result(which) => ["result", "twin"][*which].into(),
                Source::Load(access) => {
                    let (address, reader) =
                        (self.address_of_index(&access.view), self.fresh_name("read"));
                    self.element_hook(&reader, access);
                    format!("{reader}({address})")
                }
                Source::Address(view) => format!("{lane}({})", self.address_of_index(view)),
                Source::Scalar(word) => self.scalar(dtype.lane(), word.with_next()),
                Source::Convert(from) => {
                    self.convert(&format!("v{from}"), expr.instructions[*from].dtype.lane(), *dtype)
                }
                Source::Apply(function, operands) => {
                    let name = self.function_hook(*function, dtype.lane(), operands.len());
                    let operands: Vec<_> =
                        operands.iter().map(|operand| format!("v{operand}")).collect();
                    format!("{name}({})", operands.join(", "))
                }
            };
            let _ = writeln!(text, "    let v{register} = {value};");
        }
        text
    }
}

/// The register to store. A writer rounds to 16 bits by itself, so such a conversion before it is passed over.
pub(super) fn unrounded(epilogue: &Epilogue, store: &Store) -> Register {
    let instructions = &epilogue.expr.instructions;
    match instructions[store.value] {
        Instruction { source: Source::Convert(from), dtype }
            if dtype == store.to.dtype
                && dtype.lane() == Lane::F32
                && instructions[from].dtype.lane() == Lane::F32 =>
        {
            from
        }
        _ => store.value,
    }
}

/// What an array that is read or written by single elements holds.
pub(super) fn unit_of(dtype: DType) -> &'static str {
    if dtype.lane().words() == 2 { "vec2<u32>" } else { "u32" }
}
