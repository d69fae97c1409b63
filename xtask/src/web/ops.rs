//! Writes the TypeScript for the table of ops in `wasm/src/bindings/table.rs`.

use std::{fmt::Write, fs, path::Path};

use anyhow::Result;
use serde_json::json;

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
        const WORDS: &[(&str, &[&str])] = &[$((stringify!($type), &[$($word),*])),*];
    };
}

macro_rules! ops {
    (const $rows:ident; $(
        $(#[doc = $doc:literal])*
        $($name:ident),+ ($($($parameter:ident: $type:ty $(= $default:expr)?),*);*) -> $result:ty
        $(= $body:expr)? $(=> |$method:ident| $wrapper:expr)?;
    )*) => {
        const $rows: &[Row] = &[$(Row {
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

/// In the order by which `call_op` numbers them.
fn all_rows() -> impl Iterator<Item = &'static Row> {
    SCALAR_ROWS.iter().chain(ROWS)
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

pub fn generate(folder: &Path) -> Result<()> {
    const NOTICE: &str = "// Made by `cargo xtask web` from wasm/src/bindings/table.rs.\n";
    let mut words = NOTICE.to_owned();
    for (name, list) in WORDS {
        writeln!(words, "export const {name} = {list:?} as const;")?;
        writeln!(words, "export type {name} = (typeof {name})[number];")?;
    }
    let types = WORDS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let imports = format!(
        "{NOTICE}import type {{ Device }} from '../device.js';
import type {{ Index, Ints }} from '../encode.js';
import type {{ Tensor }} from '../tensor.js';
import type {{ {types} }} from './words.js';
"
    );
    let mut rows = format!(
        "{NOTICE}import * as to from '../encode.js';
import * as words from './words.js';
export const ROWS: readonly to.Row[] = [
"
    );
    let mut methods = format!("{imports}export interface Ops {{\n");
    let mut functions = format!("{imports}import {{ opFunction }} from '../ops.js';\n");
    // The conformance runner passes arguments by name.
    let mut signatures = Vec::new();

    for (number, row) in all_rows().enumerate() {
        let names: Vec<_> = row.names.iter().map(|name| camel_case(name)).collect();
        let [positional, options] =
            [row.parameters[0], row.options()].map(|it| joined(it, Parameter::description, ", "));
        writeln!(rows, "  [{:?}, [{positional}], [{options}]],", names.join(" "))?;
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
            let [positional, options] = [row.positional(), row.options()]
                .map(|list| list.iter().map(|it| camel_case(it.name)).collect::<Vec<_>>());
            signatures.push(json!({
                "name": name, "isMethod": row.is_method(), "positional": positional, "options": options,
            }));
        }
    }
    let files = [
        ("words.ts", words),
        ("rows.ts", rows + "];\n"),
        ("methods.ts", methods + "}\n"),
        ("functions.ts", functions),
        ("signatures.json", json!(signatures).to_string()),
    ];
    Ok(files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
}

/// Whether the table has a row for this method.
pub fn has_row(method: &str) -> bool {
    all_rows().any(|row| row.names.contains(&method))
}
