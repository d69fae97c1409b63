//! Collects what one dispatch needs around its kernel file: constants, parameters and bindings.

use std::fmt::Write;

use coracle_shaders::{Kernel, Variant};

use super::budget::PARAMS_BINDING_BYTES;
use crate::{
    Result,
    base::require,
    ir::{graph::Word, program::BufferId},
};

pub(super) const MAX_GRID_SIDE: usize = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bound {
    Buffer(BufferId),
    /// Where a bad index is reported.
    Flag,
}

pub(super) struct Shader {
    pub variant: Variant,
    pub bindings: Vec<Bound>,
    pub writable: Vec<bool>,
    pub params: Vec<Word>,
    pub grid: [u32; 2],
}

struct Binding {
    bound: Bound,
    element: &'static str,
    writable: bool,
}

#[derive(Default)]
pub(super) struct ShaderBuilder {
    directives: String,
    /// The kernel keeps the index modulo this in `current_column`.
    pub row_len: Option<usize>,
    /// The right operands of its product are stacks.
    pub is_gathering: bool,
    constants: Vec<(String, u32)>,
    params: Vec<(String, Word)>,
    bindings: Vec<Binding>,
    /// Each defined once, by name.
    functions: Vec<(String, String)>,
}

impl ShaderBuilder {
    /// Adds lines that enable extensions, once.
    pub fn enable(&mut self, directives: &str) {
        if !self.directives.contains(directives) {
            self.directives += directives;
        }
    }

    /// naga takes that type only with an extension of its own.
    pub fn enable_f64(&mut self) {
        self.enable("enable wgpu_f64;\n");
    }

    /// A value that is compiled into the pipeline.
    pub fn constant(&mut self, name: impl Into<String>, value: usize) {
        self.constants.push((name.into(), value as u32));
    }

    /// A value that can differ between dispatches of the pipeline, as `params.<name>`.
    pub fn param(&mut self, name: impl Into<String>, value: impl Into<Word>) {
        self.params.push((name.into(), value.into()));
    }

    /// A parameter that only hooks use. Returns the WGSL that reads it.
    pub fn unnamed_param(&mut self, value: impl Into<Word>) -> String {
        let name = format!("word{}", self.params.len());
        self.param(&name, value);
        format!("params.{name}")
    }

    pub fn vector_param(&mut self, values: [usize; 3]) -> String {
        format!("vec3({})", values.map(|it| self.unnamed_param(it)).join(", "))
    }

    /// Binds a buffer as an array of `element`, and returns the array's name. A buffer that is
    /// both written and read must share one binding, so bind what is written first.
    pub fn bind(&mut self, bound: Bound, element: &'static str, writable: bool) -> String {
        let same = |other: &Binding| other.bound == bound && other.element == element;
        let index = self.bindings.iter().position(same).unwrap_or_else(|| {
            self.bindings.push(Binding { bound, element, writable });
            self.bindings.len() - 1
        });
        format!("buffer{index}")
    }

    /// The element of the first array that a buffer is bound as.
    pub fn element_of(&self, buffer: BufferId) -> Option<&'static str> {
        self.bindings.iter().find(|it| it.bound == Bound::Buffer(buffer)).map(|it| it.element)
    }

    /// Adds WGSL to the prelude, unless something of this name is there.
    pub fn define(&mut self, name: &str, text: String) {
        if self.functions.iter().all(|(other, _)| other != name) {
            self.functions.push((name.into(), text));
        }
    }

    /// A name for a new function.
    pub fn fresh_name(&self, stem: &str) -> String {
        format!("{stem}{}", self.functions.len())
    }

    pub fn finish(mut self, kernel: Kernel, workgroups: usize) -> Result<Shader> {
        let height = workgroups.div_ceil(MAX_GRID_SIDE);
        let width = workgroups.div_ceil(height);
        self.param("grid_width", width);
        require!(
            (self.params.len() as u64 + 1) * 4 <= PARAMS_BINDING_BYTES,
            "eval",
            "one kernel reads views with too many dimensions in all; make some of them contiguous"
        );

        let mut prelude = String::from("struct Params {\n    first_group: u32,\n");
        for (name, _) in &self.params {
            let _ = writeln!(prelude, "    {name}: u32,");
        }
        prelude += "}\n@group(0) @binding(0) var<uniform> params: Params;\n";
        for (index, Binding { element, writable, .. }) in self.bindings.iter().enumerate() {
            let (slot, mode) = (index + 1, if *writable { "read_write" } else { "read" });
            let _ = writeln!(
                prelude,
                "@group(0) @binding({slot}) var<storage, {mode}> buffer{index}: array<{element}>;"
            );
        }
        for (_, text) in &self.functions {
            let _ = write!(prelude, "\n{text}\n");
        }
        Ok(Shader {
            variant: Variant {
                kernel,
                directives: self.directives,
                constants: self.constants,
                prelude,
            },
            bindings: self.bindings.iter().map(|binding| binding.bound).collect(),
            writable: self.bindings.iter().map(|binding| binding.writable).collect(),
            params: self.params.into_iter().map(|(_, word)| word).collect(),
            grid: [width as u32, height as u32],
        })
    }
}
