//! The values of `peft_type`, and the tensors that each has for a layer.

use super::Settings;
use crate::models::weights::Adaptable;

// The ends of the names of a layer's tensors.
pub(super) const LORA: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
pub(super) const BIAS: &str = "lora_B.bias";
pub(super) const MAGNITUDE: &str = "lora_magnitude_vector";
pub(super) const ADALORA: [&str; 3] = ["lora_A", "lora_B", "lora_E"];
pub(super) const VERA: [&str; 2] = ["vera_lambda_d", "vera_lambda_b"];
pub(super) const MISS: &str = "miss_block";
/// Two pairs of a down and an up matrix.
pub(super) const LOHA: [[&str; 2]; 2] = [["hada_w1_b", "hada_w1_a"], ["hada_w2_b", "hada_w2_a"]];
/// Two matrices, each either whole or as a down and an up matrix.
pub(super) const LOKR: [[&str; 3]; 2] =
    [["lokr_w1", "lokr_w1_b", "lokr_w1_a"], ["lokr_w2", "lokr_w2_b", "lokr_w2_a"]];
pub(super) const OFT: &str = "oft_R.weight";
pub(super) const SCALES: &str = "ia3_l";
pub(super) const ROWS: &str = "trainable_tokens_delta";

// These are in no file, and are worked out once.
pub(super) const FACTORS: [&str; 2] = ["down", "up"];
pub(super) const GAIN: &str = "gain";
pub(super) const ROTATIONS: &str = "rotations";
pub(super) const TOKENS: &str = "trainable_tokens";

/// The whole names of the two matrices that all of VeRA's layers share.
pub(super) const SHARED: [&str; 2] = ["base_model.vera_A", "base_model.vera_B"];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    #[default]
    Lora,
    AdaLora,
    Vera,
    Miss,
    LoHa,
    LoKr,
    Oft,
    Ia3,
    Norms,
    Tokens,
}

pub(super) const KINDS: [(&str, Kind); 10] = [
    ("LORA", Kind::Lora),
    ("ADALORA", Kind::AdaLora),
    ("VERA", Kind::Vera),
    ("MISS", Kind::Miss),
    ("LOHA", Kind::LoHa),
    ("LOKR", Kind::LoKr),
    ("OFT", Kind::Oft),
    ("IA3", Kind::Ia3),
    ("LN_TUNING", Kind::Norms),
    ("TRAINABLE_TOKENS", Kind::Tokens),
];

/// The ends of the names of LoRA's two matrices for a layer.
pub(super) fn factors(layer: &Adaptable) -> [&'static str; 2] {
    if layer.is_embedding { ["lora_embedding_A", "lora_embedding_B"] } else { LORA }
}

impl Settings {
    /// The ends of the names of the tensors that it may have for a layer among its targets.
    pub(super) fn parts(&self, layer: &Adaptable) -> Vec<&'static str> {
        match self.kind {
            Kind::Lora if self.targets_weight(&layer.name) => LORA.into(),
            Kind::Lora => {
                let optional = [("use_dora", MAGNITUDE), ("lora_bias", BIAS)];
                let optional = optional.iter().filter(|it| self.has(it.0)).map(|it| it.1);
                factors(layer).into_iter().chain(optional).collect()
            }
            Kind::Ia3 => vec![SCALES],
            Kind::Norms | Kind::Tokens => Vec::new(),
            _ if layer.is_embedding => Vec::new(),
            Kind::AdaLora => ADALORA.into(),
            Kind::Vera => VERA.into(),
            Kind::Miss => vec![MISS],
            Kind::LoHa => LOHA.concat(),
            Kind::LoKr => LOKR.concat(),
            Kind::Oft => vec![OFT],
        }
    }
}
