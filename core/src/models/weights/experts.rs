//! The experts of a layer, in each of the forms that checkpoints have.

use super::Weights;
use crate::{
    Result,
    nn::{Experts, Gates, Gating, Parameter, StackedLinear},
    require,
};

/// The sizes of a layer of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertSizes {
    /// How many there are.
    pub count: usize,
    /// How many a token takes.
    pub chosen: usize,
    /// The size of their inputs and outputs.
    pub width: usize,
    /// That between their two products.
    pub inner: usize,
}

/// The names of the gate, the other projection and the way down. Without the second, the first has both.
type Names = (&'static str, Option<&'static str>, &'static str);

/// `#` stands for the number of an expert.
const FORMS: [Names; 7] = [
    ("experts.gate_up_proj", None, "experts.down_proj"),
    ("experts.#.gate_proj.weight", Some("experts.#.up_proj.weight"), "experts.#.down_proj.weight"),
    ("experts.#.w1.weight", Some("experts.#.w3.weight"), "experts.#.w2.weight"),
    ("input_linear.weight", None, "output_linear.weight"),
    // transformers has none of the rest once it is loaded: MXFP4, and the two of GGUF files.
    ("experts.gate_up_proj_blocks", None, "experts.down_proj_blocks"),
    ("experts.gate_proj.weight", Some("experts.up_proj.weight"), "experts.down_proj.weight"),
    ("experts.gate_up_proj.weight", None, "experts.down_proj.weight"),
];
const OWN_FORMS: usize = 4;

impl Weights<'_> {
    /// The experts under this layer, whether the checkpoint has a tensor for each or stacks them. With [`Gating::Clamped`] they
    /// have biases, as in gpt-oss. The model's adapter is applied.
    pub fn experts(&self, sizes: ExpertSizes, gating: Gating) -> Result<Experts> {
        let ExpertSizes { count, chosen, width, inner } = sizes;
        require!(
            (1..=count).contains(&chosen),
            "config.json",
            "a token cannot take {chosen} of {count} experts"
        );
        let form = FORMS.iter().position(|it| self.has(&it.0.replace('#', "0"))).unwrap_or(0);
        let ((gate, up, down), is_clamped) = (FORMS[form], gating == Gating::Clamped);
        let stacked = |name: &str, outputs: usize, inputs: usize| {
            let bias = name.strip_suffix("weight").map_or_else(
                || format!("{}_bias", name.trim_end_matches("_blocks")),
                |it| format!("{it}bias"),
            );
            let bias = is_clamped.then(|| self.parameter(&bias, &[count, outputs])).transpose()?;
            match is_clamped && form == 0 {
                true => {
                    StackedLinear::transposed(self.matrices(name, [count, inputs, outputs])?, bias)
                }
                false => StackedLinear::new(self.matrices(name, [count, outputs, inputs])?, bias),
            }
        };
        let gates = match up {
            Some(up) => Gates::Apart(stacked(gate, inner, width)?, stacked(up, inner, width)?),
            None => Gates::Joined(stacked(gate, 2 * inner, width)?),
        };
        let name = self.at("experts").name();
        let changes = self
            .store
            .adapter()
            .map_or(Ok([None, None]), |it| it.expert_changes(&name, sizes, is_clamped))?;
        let experts = Experts::changed(gates, gating, stacked(down, width, inner)?, changes)?;

        let mut layout = self.store.layout.borrow_mut();
        layout.mixtures.push(name);
        layout.is_foreign |= form >= OWN_FORMS;
        layout.chosen_share = chosen as f64 / count as f64;
        self.store.experts.borrow_mut().push(experts.clone());
        Ok(experts)
    }

    fn matrices(&self, name: &str, shape: [usize; 3]) -> Result<Vec<Parameter>> {
        let (count, shape) =
            if name.contains('#') { (shape[0], &shape[1..]) } else { (1, &shape[..]) };
        let matrix = |expert: usize| {
            let name = name.replace('#', &expert.to_string());
            self.store.layout.borrow_mut().of_experts.insert(format!("{}{name}", self.prefix));
            self.parameter(&name, shape)
        };
        (0..count).map(matrix).collect()
    }
}
