//! Writes the typed Python functions for the tables of ops, which maturin puts in the wheel.

use std::{env, fmt::Write, fs, path::PathBuf};

struct Row {
    doc: &'static [&'static str],
    names: &'static [&'static str],
    /// The positional ones, and then the options if there are any.
    parameters: &'static [&'static [Parameter]],
    result: &'static str,
}

struct Parameter {
    name: &'static str,
    rust_type: &'static str,
    default: &'static str,
}

macro_rules! words {
    ($($type:ident { $($word:literal => $value:expr,)* })*) => {
        pub(super) const WORDS: &[(&str, &[&str])] = &[$((stringify!($type), &[$($word),*])),*];
    };
}

macro_rules! ops {
    (const $rows:ident; $(
        $(#[doc = $doc:literal])*
        $($name:ident),+ ($($($parameter:ident: $type:ty $(= $default:expr)?),*);*) -> $result:ty
        $(= $body:expr)? $(=> |$method:ident| $wrapper:expr)?;
    )*) => {
        pub(super) const $rows: &[super::Row] = &[$(super::Row {
            doc: &[$($doc),*],
            names: &[$(stringify!($name)),+],
            parameters: &[$(&[$(super::Parameter {
                name: stringify!($parameter),
                rust_type: stringify!($type),
                default: stringify!($($default)?),
            }),*]),*],
            result: stringify!($result),
        }),*];
    };
}

mod plain {
    include!("../../wasm/src/bindings/table.rs");
}

mod science {
    include!("../../wasm/src/bindings/science_table.rs");
}

/// Options that PyTorch takes in the same places, if they come first. Any other must be named.
const ORDERED_OPTIONS: &[&str] = &[
    "keepdim",
    "descending",
    "largest",
    "stride",
    "padding",
    "weight",
    "bias",
    "n",
    "dim",
    "attn_mask",
];

/// `_tensor.py` has these with PyTorch's arguments, on the table's method under a private name.
const ADAPTED_METHODS: &[&str] =
    &["backward", "grad", "index", "max", "min", "set_grad", "split", "to", "to_text"];

const IMPORTS: &str = "from __future__ import annotations

import builtins as _python
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ._device import Device, device_of
from ._dtype import DType
from ._native import call as _call

if TYPE_CHECKING:
    from ._indexing import Index
    from ._tensor import Tensor
";

fn inside<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    text.strip_prefix(start)?.strip_suffix('>')
}

fn python_type(rust_type: &str) -> String {
    if let Some(inner) = inside(rust_type, "Option<") {
        return format!("{} | None", python_type(inner));
    }
    if let Some(inner) = inside(rust_type, "Later<") {
        return python_type(inner);
    }
    // A type that a macro wrote prints with a space.
    match rust_type.replace("& ", "&").as_str() {
        "&Tensor" | "Tensor" => "Tensor",
        "&[Tensor]" => "Tensor | Sequence[Tensor]",
        "&Device" => "Device | str | None",
        "Operand" => "Tensor | _python.float",
        "Scalar" | "f32" | "f64" => "_python.float",
        "i32" | "i64" | "isize" | "usize" => "_python.int",
        "&[i64]" | "Vec<usize>" => "_python.int | Sequence[_python.int]",
        "&[f64]" => "_python.float | Sequence[_python.float]",
        "Padding" => r#"_python.int | Sequence[_python.int] | Literal["same", "valid"]"#,
        "Vec<Index>" => "Sequence[Index]",
        "MatrixNorm" => r#"_python.float | Literal["fro", "nuc"]"#,
        "DType" => "DType",
        "String" => "str",
        "bool" => "_python.bool",
        "()" => "None",
        "Vec<Tensor>" => "list[Tensor]",
        "(Tensor, Tensor)" => "tuple[Tensor, Tensor]",
        "(Tensor, Tensor, Tensor)" => "tuple[Tensor, Tensor, Tensor]",
        name => {
            let listed = plain::WORDS.iter().chain(science::WORDS).find(|it| it.0 == name);
            return format!(
                "Literal{:?}",
                listed.unwrap_or_else(|| panic!("no type for {name}")).1
            );
        }
    }
    .into()
}

impl Parameter {
    fn declaration(&self) -> String {
        let default = match self.default {
            "" if self.rust_type.starts_with("Option") || self.is_device() => "None".into(),
            "" => return format!("{}: {}", self.name, python_type(self.rust_type)),
            "true" => "True".into(),
            "false" => "False".into(),
            "\"f32\"" => "DType.float32".into(),
            other => other.replace('[', "(").replace(']', ")"),
        };
        format!("{}: {} = {default}", self.name, python_type(self.rust_type))
    }

    fn is_device(&self) -> bool {
        self.rust_type == "&Device"
    }
}

impl Row {
    fn is_method(&self) -> bool {
        self.parameters[0][0].name == "x"
    }

    fn all(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().copied().flatten()
    }

    /// Whether its last positional parameter is a shape, which may be written out as in `reshape(2, 3)`.
    fn spreads(&self) -> bool {
        matches!(
            &self.parameters[0][self.is_method().into()..],
            [Parameter { name: "shape" | "dims", rust_type: "&[i64]", default: "" }]
        )
    }

    /// The definition of the op with this number, as a method or as a function.
    fn definition(&self, name: &str, number: usize, as_method: bool) -> String {
        let (mut declared, mut given): (Vec<_>, Vec<_>) =
            self.all().map(|it| (it.declaration(), it.name.to_owned())).unzip();
        if as_method {
            (declared[0], given[0]) = ("self".into(), "self".into());
        }
        let positional = self.parameters[0].len();
        let ordered =
            self.all().skip(positional).take_while(|it| ORDERED_OPTIONS.contains(&it.name));
        let first_named = positional + ordered.count();
        let mut leaf = String::new();
        if let Some(at) = self.all().position(Parameter::is_device) {
            given[at] = "device_of(device)".into();
            declared.push("requires_grad: _python.bool = False".into());
            leaf += ".requires_grad_(requires_grad)";
        }
        if self.spreads() {
            let shape = &mut given[positional - 1];
            declared[positional - 1].insert(0, '*');
            *shape = format!("{shape}[0] if len({shape}) == 1 else {shape}");
        } else if first_named < declared.len() {
            declared.insert(first_named, "*".into());
        }
        let doc = match self.doc.concat().trim() {
            "" => format!("PyTorch's `{}`.", name.trim_start_matches('_')),
            text => text.into(),
        };
        let (declared, given) = (declared.join(", "), given.join(", "));
        let result = python_type(self.result);
        let indent = if as_method { "    " } else { "" };
        let lines = [
            format!("def {name}({declared}) -> {result}:"),
            format!("    {doc:?}"),
            format!("    result: {result} = _call({number}, {given})"),
            format!("    return result{leaf}"),
        ];
        lines.iter().fold("\n".into(), |text, line| text + indent + line + "\n")
    }
}

fn main() {
    let mut methods = String::from(
        "\nclass Ops:\n    \"The methods of `Tensor` that come from the table of ops.\"\n\n    __slots__ = ()\n",
    );
    // In the order in which src/ops.rs numbers them.
    let files = [
        (
            "_ops",
            "The ops, as functions and as methods.",
            vec![plain::SCALAR_ROWS, plain::ROWS, science::MORE_ROWS],
        ),
        (
            "linalg",
            "Factorisations, solves and other functions of matrices.",
            vec![science::LINALG_ROWS],
        ),
        ("fft", "Fourier transforms.", vec![science::FFT_ROWS]),
    ];
    let mut numbers = 0..;
    for (file, purpose, tables) in files {
        let (mut functions, mut public) = (String::new(), Vec::new());
        for row in tables.into_iter().flatten() {
            for (name, number) in row.names.iter().zip(&mut numbers) {
                let name = name.trim_start_matches("r#");
                let is_adapted = row.is_method() && ADAPTED_METHODS.contains(&name);
                if row.is_method() {
                    let prefix = if is_adapted { "_" } else { "" };
                    methods += &row.definition(&format!("{prefix}{name}"), number, true);
                }
                if !is_adapted {
                    functions += &row.definition(name, number, false);
                    public.push(name);
                }
            }
        }
        let mut text =
            format!("{purpose:?}\n# Made from the tables in wasm/src/bindings.\n\n{IMPORTS}");
        write!(text, "\n__all__ = {public:?}\n{functions}{}", std::mem::take(&mut methods))
            .expect("a string takes any text");
        let path = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join(file);
        fs::write(path.with_extension("py"), text).expect("the folder is this script's own");
    }
    println!("cargo::rerun-if-changed=generate");
}
