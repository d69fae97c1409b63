//! Writes the hooks that load and store four neighbours at a time. Where a view allows it, that takes one
//! address and one wide access, and results that are narrower than a word need no atomics.

use std::fmt::Write;

use super::{
    hooks::{stride_word, unit_of, unrounded},
    shader::{Bound, ShaderBuilder},
};
use crate::{
    DType,
    ir::program::{Access, Epilogue, Expr, Register, Shift, Source},
};

/// The type that holds a quad, if each of them is one aligned piece of memory.
fn whole_quad(Access { view, dtype, .. }: &Access) -> Option<&'static str> {
    match dtype {
        DType::F32 | DType::I32 | DType::U32 => Some("vec4<u32>"),
        DType::F16 | DType::BF16 => Some("vec2<u32>"),
        DType::U8 | DType::Bool => Some("u32"),
        DType::I64 | DType::F64 | DType::C64 | DType::Quantised(_) => None,
    }
    .filter(|_| view.has_whole_quads())
}

/// The statements before, within and after the loop over a quad's parts.
#[derive(Default)]
struct Body {
    before: String,
    within: String,
    after: String,
}

impl Body {
    /// A part past `count` is left out, unless the quads are whole.
    fn text(&self, are_whole: bool) -> String {
        let Self { before, within, after } = self;
        let guard = if are_whole { "" } else { "if part < count " };
        format!(
            "  let index = first;
{before}  for (var part = 0u; part < 4u; part++) {{ // unrolled
   {guard}{{
    let index = first + part;
{within}   }}
  }}
{after}"
        )
    }
}

/// In these hooks `are_whole` promises that `first` is a multiple of four, and that `count` is four.
impl ShaderBuilder {
    /// Defines `name(first, count) -> vec4<f32>`, the values of a prologue of floats.
    pub fn quad_load_hook(&mut self, name: &str, expr: &Expr, are_whole: bool) {
        let mut body = self.body_of(expr, are_whole);
        let _ = writeln!(body.within, "    values[part] = v{};", expr.last());
        let text = format!(
            "fn {name}(first: u32, count: u32) -> vec4<f32> {{
  var values = vec4(0.0);
{}  return values;
}}",
            body.text(are_whole)
        );
        self.define(name, text);
    }

    /// Defines `store_quad`, and `name` for a prologue of whole quads.
    pub fn quad_hooks(
        &mut self,
        name: &str,
        prologue: &Expr,
        epilogue: &Epilogue,
        stores_whole: bool,
    ) {
        // A buffer has one binding, so the epilogue must not take by quads what the prologue reads by elements.
        for access in prologue.loads().filter(|it| whole_quad(it).is_none()) {
            self.bind(Bound::Buffer(access.buffer), unit_of(access.dtype), false);
        }
        self.quad_store_hook(epilogue, stores_whole);
        self.quad_load_hook(name, prologue, true);
    }

    /// Defines `store_quad(first, count, results)`, which runs the epilogue.
    pub fn quad_store_hook(&mut self, epilogue: &Epilogue, are_whole: bool) {
        self.define_quad_store("store_quad", epilogue, &["result"], are_whole);
    }

    /// Defines `name(first, count, results, twins)`.
    pub fn twin_store_hook(&mut self, name: &str, epilogue: &Epilogue, are_whole: bool) {
        self.define_quad_store(name, epilogue, &["result", "twin"], are_whole);
    }

    fn define_quad_store(
        &mut self,
        name: &str,
        epilogue: &Epilogue,
        results: &[&str],
        are_whole: bool,
    ) {
        // What is written is bound first.
        let mut stores = Body::default();
        for (number, store) in epilogue.stores.iter().enumerate() {
            let (to, value) = (&store.to, unrounded(epilogue, store));
            let address = self.address_of_index(&to.view);
            let Some(element) = whole_quad(to).filter(|_| are_whole) else {
                let writer = self.writer(to, false);
                let write = format!("{writer}(address, v{value});");
                stores.within +=
                    &self.at_address(store, &address, |rows| format!("v{rows}"), &write);
                continue;
            };
            let (quads, out) =
                (self.bind(Bound::Buffer(to.buffer), element, true), format!("out{number}"));
            let (bits, packed) = match to.dtype.size() {
                4 => ("bitcast<u32>".into(), out.clone()),
                2 => {
                    (format!("encode_{}", to.dtype), format!("{out}.xz | ({out}.yw << vec2(16u))"))
                }
                _ => (
                    "bitcast<u32>".into(),
                    format!("dot({out}, vec4(1u, 0x100u, 0x10000u, 0x1000000u))"),
                ),
            };
            let _ = writeln!(stores.before, "    var {out} = vec4(0u);");
            let _ = writeln!(stores.within, "    {out}[part] = {bits}(v{value});");
            if let Some(Shift { rows, .. }) = store.shift() {
                let _ = writeln!(stores.before, "    var rows{rows} = 0;");
                let _ = writeln!(stores.within, "    rows{rows} = v{rows};");
            }
            let write = format!("{quads}[address >> 2u] = {packed};");
            stores.after += &self.at_address(store, &address, |rows| format!("rows{rows}"), &write);
        }
        let work = self.body_of(&epilogue.expr, are_whole);
        let parts: String =
            results.iter().map(|it| format!("    let {it} = {it}s[part];\n")).collect();
        let body = Body {
            before: stores.before + &work.before,
            within: parts + &work.within + &stores.within,
            after: stores.after,
        };
        let results: String = results.iter().map(|it| format!(", {it}s: vec4<f32>")).collect();
        let text =
            format!("fn {name}(first: u32, count: u32{results}) {{\n{}}}", body.text(are_whole));
        self.define(name, text);
    }

    fn body_of(&mut self, expr: &Expr, are_whole: bool) -> Body {
        let (mut before, mut given) = (String::new(), Vec::new());
        for register in (0..expr.instructions.len()).filter(|_| are_whole) {
            if let Some((once, each)) = self.shared_by_quad(expr, register) {
                let _ = writeln!(before, "    let in{register} = {once};");
                given.push((register, each));
            }
        }
        Body { before, within: self.statements(expr, &given), after: String::new() }
    }

    /// What a quad works out once for an instruction, as `in<register>`, and how each part gets its value from that.
    fn shared_by_quad(&mut self, expr: &Expr, register: Register) -> Option<(String, String)> {
        let instruction = &expr.instructions[register];
        let (Source::Load(Access { view, .. }) | Source::Address(view)) = &instruction.source
        else {
            return None;
        };
        let (stride, address) = (view.stride_within_quads()?, self.address_of_index(view));
        let own_address = match stride {
            0 => format!("in{register}"),
            1 => format!("in{register} + part"),
            _ => format!("in{register} + part * {}", self.unnamed_param(stride_word(stride))),
        };
        let lane = self.wgsl_type(instruction.dtype.lane());
        let Source::Load(access) = &instruction.source else {
            return Some((address, format!("{lane}({own_address})")));
        };
        // A buffer has one binding, so it is read by quads only if all reads of it can be.
        let is_alike = |element| {
            let mut others = expr.loads().filter(|it| it.buffer == access.buffer);
            others.all(|it| whole_quad(it) == Some(element))
                && self.element_of(access.buffer).is_none_or(|it| it == element)
        };
        let Some(element) =
            whole_quad(access).filter(|&it| access.dtype.size() > 1 && is_alike(it))
        else {
            let reader = self.fresh_name("read");
            self.element_hook(&reader, access);
            return Some((address, format!("{reader}({own_address})")));
        };
        let each = match access.dtype.size() {
            4 => format!("bitcast<{lane}>(in{register}[part])"),
            _ => format!("decode_{}(half_word(in{register}[part / 2u], part))", access.dtype),
        };
        let quads = self.bind(Bound::Buffer(access.buffer), element, false);
        Some((format!("{quads}[{address} >> 2u]"), each))
    }
}
