//! Writes the TypeScript for the tables of ops in `wasm/src/bindings`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::Path,
};

use anyhow::Result;
use serde_json::{Value, json};

pub(super) struct Row {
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
        pub(super) const $rows: &[Row] = &[$(Row {
            doc: &[$($doc),*],
            names: &[$(stringify!($name)),+],
            parameters: &[$(&[$(Parameter {
                name: stringify!($parameter),
                rust_type: stringify!($type),
                default: stringify!($($default)?),
            }),*]),*],
            result: stringify!($result),
        }),*];
    };
}

include!("../../../wasm/src/bindings/table.rs");

mod science {
    use super::{Parameter, Row};

    include!("../../../wasm/src/bindings/science_table.rs");
}

/// The rows that one function of wasm calls by number.
struct Table {
    /// What the names of its files start with.
    prefix: &'static str,
    words: &'static [(&'static str, &'static [&'static str])],
    /// The module that has its `opFunction`.
    caller: &'static str,
    /// In order, each with the file of its functions.
    parts: &'static [(&'static [Row], &'static str)],
}

const TABLES: [Table; 2] = [
    Table {
        prefix: "",
        words: WORDS,
        caller: "ops",
        parts: &[(SCALAR_ROWS, "functions"), (ROWS, "functions")],
    },
    Table {
        prefix: "science-",
        words: science::WORDS,
        caller: "science/ops",
        parts: &[
            (science::MORE_ROWS, "functions"),
            (science::LINALG_ROWS, "linalg"),
            (science::FFT_ROWS, "fft"),
        ],
    },
];

impl Table {
    fn rows(&self) -> impl Iterator<Item = (&'static Row, &'static str)> {
        self.parts.iter().flat_map(|&(rows, file)| rows.iter().map(move |row| (row, file)))
    }
}

fn camel_case(name: &str) -> String {
    let mut words = name.trim_start_matches("r#").split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |name, word| name + &word[..1].to_uppercase() + &word[1..])
}

fn inside<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    text.strip_prefix(start)?.strip_suffix('>')
}

/// The TypeScript type, and the encoder from `ts/encode.ts`.
fn translate(rust_type: &str) -> (String, String) {
    if let Some(inner) = inside(rust_type, "Option<") {
        let (name, encoder) = translate(inner);
        return (format!("{name} | null"), format!("to.optional({encoder})"));
    }
    // A type that a macro wrote prints with a space.
    let (name, encoder) = match rust_type.replace("& ", "&").as_str() {
        "&Tensor" => ("Tensor", "tensor"),
        "&[Tensor]" => ("Tensor | readonly Tensor[]", "tensors"),
        "&Device" => ("Device", "device"),
        "Operand" => ("Tensor | number | bigint | boolean", "operand"),
        "Scalar" => ("number | bigint | boolean", "scalar"),
        "&[i64]" => ("Ints", "integers"),
        "Vec<usize>" => ("Ints", "counts"),
        "&[f64]" => ("number | readonly number[]", "numbers"),
        "Padding" => (r#"Ints | "same" | "valid""#, "padding"),
        "Vec<Index>" => ("readonly Index[]", "indices"),
        "MatrixNorm" => (r#"number | "fro" | "nuc""#, "order"),
        "String" => ("string", "text"),
        "bool" => ("boolean", "flag"),
        "f32" | "f64" => ("number", "number"),
        "i64" | "isize" => ("number", "integer"),
        "i32" => ("number", "int32"),
        "usize" => ("number", "count"),
        word => return (word.into(), format!("to.word(words.{word})")),
    };
    (name.into(), format!("to.{encoder}"))
}

fn result_type(rust_type: &str) -> String {
    match rust_type {
        "()" => "void".into(),
        "bool" => "boolean".into(),
        "String" => "string".into(),
        "Vec<Tensor>" => "Tensor[]".into(),
        "Option<Tensor>" => "Tensor | undefined".into(),
        _ => match inside(rust_type, "Later<") {
            Some(inner) => format!("Promise<{}>", result_type(inner)),
            None => rust_type.replace('(', "[").replace(')', "]"),
        },
    }
}

impl Parameter {
    fn declaration(&self) -> String {
        let is_optional = !self.default.is_empty()
            || self.rust_type.starts_with("Option")
            || self.rust_type == "&Device";
        let mark = if is_optional { "?" } else { "" };
        format!("{}{mark}: {}", camel_case(self.name), translate(self.rust_type).0)
    }

    fn description(&self) -> String {
        let parts =
            [&format!("{:?}", camel_case(self.name)), &translate(self.rust_type).1, self.default];
        format!("[{}]", parts.join(", ").trim_end_matches(", "))
    }
}

fn joined(parameters: &[Parameter], each: fn(&Parameter) -> String, between: &str) -> String {
    parameters.iter().map(each).collect::<Vec<_>>().join(between)
}

impl Row {
    fn is_method(&self) -> bool {
        self.parameters[0][0].name == "x"
    }

    fn options(&self) -> &[Parameter] {
        self.parameters.get(1).copied().unwrap_or_default()
    }

    /// Those that a caller writes.
    fn positional(&self) -> &[Parameter] {
        &self.parameters[0][self.is_method().into()..]
    }

    fn declaration(&self) -> String {
        let options = joined(self.options(), Parameter::declaration, "; ");
        let options = (!options.is_empty()).then(|| format!("options?: {{ {options} }}"));
        let all: Vec<_> =
            self.positional().iter().map(Parameter::declaration).chain(options).collect();
        format!("({})", all.join(", "))
    }

    fn comment(&self, name: &str) -> String {
        let all = self.parameters.iter().copied().flatten().filter(|it| !it.default.is_empty());
        let defaults: Vec<_> =
            all.map(|it| format!("`{} = {}`", camel_case(it.name), it.default)).collect();
        let mut text = self.doc.concat();
        if text.is_empty() {
            text = format!(" PyTorch's `{}`.", name.trim_start_matches("r#"));
        }
        if !defaults.is_empty() {
            text += &format!(" Defaults: {}.", defaults.join(", "));
        }
        format!("/**{text} */")
    }
}

impl Row {
    /// The conformance runner passes arguments by name.
    fn signature(&self, name: &str, file: &str) -> Value {
        let [positional, options] = [self.positional(), self.options()]
            .map(|list| list.iter().map(|it| camel_case(it.name)).collect::<Vec<_>>());
        json!({ "name": name, "file": file, "isMethod": self.is_method(), "positional": positional, "options": options })
    }
}

/// Its files by their names, and the signatures of its ops.
fn sources(table: &Table) -> Result<(BTreeMap<&'static str, String>, Vec<Value>)> {
    let Table { prefix, caller, .. } = table;
    // A later table also uses the first one's words.
    let mut words =
        if prefix.is_empty() { String::new() } else { "export * from './words.js';\n".into() };
    for (name, list) in table.words {
        writeln!(words, "export const {name} = {list:?} as const;")?;
        writeln!(words, "export type {name} = (typeof {name})[number];")?;
    }
    let types: BTreeSet<_> = WORDS.iter().chain(table.words).map(|(name, _)| *name).collect();
    let types = Vec::from_iter(types).join(", ");
    let imports = format!(
        "import type {{ Device }} from '../device.js';
import type {{ Index, Ints }} from '../encode.js';
import type {{ Tensor }} from '../tensor.js';
import type {{ {types} }} from './{prefix}words.js';
"
    );
    let mut rows = format!(
        "import * as to from '../encode.js';
import * as words from './{prefix}words.js';
export const ROWS: readonly to.Row[] = [
"
    );
    let mut methods = format!("{imports}export interface Ops {{\n");
    let (mut files, mut signatures) = (BTreeMap::new(), Vec::new());

    for (number, (row, file)) in table.rows().enumerate() {
        let names: Vec<_> = row.names.iter().map(|name| camel_case(name)).collect();
        let [positional, options] =
            [row.parameters[0], row.options()].map(|it| joined(it, Parameter::description, ", "));
        writeln!(rows, "  [{:?}, [{positional}], [{options}]],", names.join(" "))?;
        let functions = files.entry(file).or_insert_with(|| {
            format!("{imports}import {{ opFunction }} from '../{caller}.js';\n")
        });
        let (declaration, result) = (row.declaration(), result_type(row.result));
        for (place, (name, rust_name)) in names.iter().zip(row.names).enumerate() {
            let comment = row.comment(rust_name);
            if row.is_method() {
                writeln!(methods, "  {comment}\n  {name}{declaration}: {result};")?;
            } else {
                let function =
                    format!("opFunction({number}, {place}) as {declaration} => {result}");
                writeln!(functions, "{comment}\nexport const {name} = {function};")?;
            }
            signatures.push(row.signature(name, file));
        }
    }
    files.extend([("words", words), ("rows", rows + "];\n"), ("methods", methods + "}\n")]);
    Ok((files, signatures))
}

pub fn generate(folder: &Path) -> Result<()> {
    const NOTICE: &str = "// Made by `cargo xtask web` from the tables in wasm/src/bindings.\n";
    let mut all_signatures = Vec::new();
    for table in &TABLES {
        let (files, signatures) = sources(table)?;
        for (name, text) in files {
            fs::write(
                folder.join(format!("{}{name}.ts", table.prefix)),
                format!("{NOTICE}{text}"),
            )?;
        }
        all_signatures.extend(signatures);
    }
    Ok(fs::write(folder.join("signatures.json"), json!(all_signatures).to_string())?)
}

/// Whether a table has a row for this method.
pub fn has_row(method: &str) -> bool {
    TABLES.iter().flat_map(Table::rows).any(|(row, _)| row.names.contains(&method))
}
