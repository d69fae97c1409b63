//! The hooks for the optional operands of attention.

use coracle_shaders::{ATTENTION_EXTRAS, ATTENTION_PAGES, ATTENTION_PLAIN};

use super::ShaderBuilder;
use crate::{
    DType,
    base::{IS_NATIVE, SERVES_MODELS},
    executor::gpu::hooks::stride_word,
    ir::{
        graph::{Adjustments, DROPOUT_FACTORS, Extras, Word},
        program::Rows,
    },
};

impl ShaderBuilder {
    /// Defines `<name>_address(query)` and `<name>_at(address, column)`. Both give 0 for one that is absent.
    fn row_hooks(&mut self, name: &str, rows: Option<&Rows>) {
        let text = match rows {
            Some(Rows { start, stride }) => {
                self.address_hook(&format!("{name}_address"), &start.view);
                self.element_hook(&format!("load_{name}"), start);
                let (stride, lane) =
                    (self.unnamed_param(stride_word(*stride)), self.wgsl_type(start.dtype.lane()));
                format!(
                    "fn {name}_at(address: u32, column: u32) -> {lane} {{ return load_{name}(address + column * {stride}); }}"
                )
            }
            None => format!(
                "fn {name}_address(query: u32) -> u32 {{ return 0u; }}
fn {name}_at(address: u32, column: u32) -> u32 {{ return 0u; }}"
            ),
        };
        self.define(name, text);
    }

    /// Defines the functions of `parts/attention_pages.wgsl`.
    pub(super) fn page_hooks(&mut self, extras: &Extras<Rows>, page_len: usize) {
        if !SERVES_MODELS || extras.pages.is_none() {
            let text = "fn enter_sequence(query: u32) -> u32 { return 0u; }
fn slot_of(key: u32) -> u32 { return key; }";
            return self.define("slot_of", text.into());
        }
        self.constant("PAGE_LEN", page_len);
        self.row_hooks("pages", extras.pages.as_ref());
        self.row_hooks("positions", extras.positions.as_ref());
        self.define("slot_of", ATTENTION_PAGES.into());
    }

    /// Defines the functions of `parts/attention_extras.wgsl`. Only a gradient needs all of them.
    pub(super) fn extra_hooks(
        &mut self,
        extras: &Extras<Rows>,
        adjustments: Adjustments<Word>,
        needs_all: bool,
    ) {
        let (Extras { mask, seeds, sinks, .. }, Adjustments { cap, threshold, gain }) =
            (extras, adjustments);
        let has_any = (mask.is_some() || seeds.is_some()) || (sinks.is_some() || cap.is_some());
        if !(IS_NATIVE && (has_any || needs_all)) {
            return self.define("extras", ATTENTION_PLAIN.into());
        }
        for (name, rows) in [("mask", mask), ("seeds", seeds), ("sinks", sinks)] {
            self.constant(format!("HAS_{}", name.to_uppercase()), rows.is_some().into());
            self.row_hooks(name, rows.as_ref());
        }
        self.constant(
            "ADDS_MASK",
            mask.as_ref().is_some_and(|it| it.start.dtype != DType::Bool).into(),
        );
        self.constant("IS_CAPPED", cap.is_some().into());
        for (number, factor) in DROPOUT_FACTORS.into_iter().enumerate() {
            self.constant(format!("DROPOUT_FACTOR{number}"), factor as usize);
        }
        self.param("cap", cap.unwrap_or(gain));
        self.param("threshold", threshold);
        self.param("gain", gain);
        self.define("extras", ATTENTION_EXTRAS.into());
    }
}
