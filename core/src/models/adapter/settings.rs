//! Reads adapter_config.json: which layers an adapter changes, and by how much.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::Value;
use tokenizers::utils::SysRegex;

use super::{CONFIG, refusal};
use crate::{
    Result,
    formats::{Files, read_json},
    models::{
        config::{is_set, items, parse},
        generation::token_ids,
        placement::block_of,
    },
};

const KINDS: [&str; 3] = ["LORA", "IA3", "TRAINABLE_TOKENS"];

/// Settings that change what an adapter computes in a way that we do not, if they are set.
const UNSUPPORTED: [&str; 5] =
    ["alora_invocation_tokens", "arrow_config", "target_parameters", "use_bdlora", "use_qalora"];

/// The other ways to start an adapter take it out of the model's own weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Default)]
pub(in crate::models) struct Settings {
    pub(super) rank: usize,
    pub(super) alpha: f64,
    rank_pattern: Patterns,
    alpha_pattern: Patterns,
    targets: Option<Modules>,
    excluded: Option<Modules>,
    /// The whole file, for the settings that need no preparation.
    pub(super) json: Value,
}

/// A list of the ends of names, or a regular expression for whole ones.
enum Modules {
    Ends(Vec<String>),
    Whole(SysRegex),
}

/// Regular expressions for the ends of names, each with a number. The first that matches counts.
#[derive(Default)]
struct Patterns(Vec<(SysRegex, f64)>);

fn matches(pattern: &SysRegex, name: &str) -> bool {
    pattern.find_iter(name).next().is_some()
}

impl Modules {
    fn of(json: &Value, key: &str) -> Result<Option<Self>, String> {
        let whole = |pattern: &str| {
            let pattern = SysRegex::new(&format!("^(?:{pattern})$"));
            pattern.map(Self::Whole).map_err(|error| format!("its {key} cannot be used: {error}"))
        };
        Ok(Some(match &json[key] {
            Value::Null => return Ok(None),
            Value::String(text) if text.eq_ignore_ascii_case("all-linear") => {
                whole(r".*\.\d+\..*")?
            }
            Value::String(pattern) => whole(pattern)?,
            list => Self::Ends(parse(key, list)?),
        }))
    }

    fn include(&self, layer: &str) -> bool {
        match self {
            Self::Whole(pattern) => matches(pattern, layer),
            Self::Ends(ends) => ends.iter().any(|end| {
                layer.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }),
        }
    }
}

impl Patterns {
    fn find(&self, layer: &str) -> Option<f64> {
        self.0.iter().find(|(pattern, _)| matches(pattern, layer)).map(|it| it.1)
    }
}

/// A `Value` would lose the order of the keys.
impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Patterns {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a rank_pattern or an alpha_pattern")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((end, number)) = map.next_entry::<String, f64>()? {
            let pattern = SysRegex::new(&format!(r"^(.*\.)?({end})$"));
            self.0.push((pattern.map_err(serde::de::Error::custom)?, number));
        }
        Ok(self)
    }
}

impl Settings {
    /// The same rank for every layer that it has tensors for.
    pub(super) fn plain(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, ..Self::default() }
    }

    pub(super) async fn read(files: &dyn Files) -> Result<Self> {
        #[derive(Default, Deserialize)]
        struct Ordered {
            rank_pattern: Option<Patterns>,
            alpha_pattern: Option<Patterns>,
        }
        let refuse = |problem: String| refusal(files.name(), problem);
        let lacking = || refuse(format!("it has no {CONFIG}; name the folder of a LoRA adapter"));
        let json: Value = read_json(files, CONFIG).await?.ok_or_else(lacking)?;
        check_is_supported(&json).map_err(refuse)?;
        let number = |key: &str| json.get(key).map_or(Some(8.0), Value::as_f64);
        let (Some(rank @ 1.0..), Some(alpha)) = (number("r"), number("lora_alpha")) else {
            return Err(refuse(format!("its {CONFIG} needs a positive r, and a lora_alpha")));
        };
        let ordered: Ordered = read_json(files, CONFIG).await?.unwrap_or_default();
        Ok(Self {
            rank: rank as usize,
            alpha,
            rank_pattern: ordered.rank_pattern.unwrap_or_default(),
            alpha_pattern: ordered.alpha_pattern.unwrap_or_default(),
            targets: Modules::of(&json, "target_modules").map_err(refuse)?,
            excluded: Modules::of(&json, "exclude_modules").map_err(refuse)?,
            json,
        })
    }

    /// A layer's rank, and the factor on the product of its two matrices.
    pub(super) fn rank_and_scale(&self, layer: &str) -> (usize, f64) {
        let rank = self.rank_pattern.find(layer).unwrap_or(self.rank as f64);
        let divisor = if self.has("use_rslora") { rank.sqrt() } else { rank };
        (rank as usize, self.alpha_pattern.find(layer).unwrap_or(self.alpha) / divisor)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        is_set(&self.json[key])
    }

    /// Whether PEFT gives this layer a low-rank change, or scales it.
    pub(super) fn targets(&self, layer: &str) -> bool {
        let blocks = items(&self.json["layers_to_transform"]);
        let is_in_blocks = blocks.is_empty()
            || items(&self.json["target_modules"]).iter().any(|it| it == layer)
            || block_of(layer).is_some_and(|block| blocks.iter().any(|it| it == block));
        self.json["peft_type"] != "TRAINABLE_TOKENS"
            && is_in_blocks
            && self.targets.as_ref().is_none_or(|it| it.include(layer))
            && !self.excluded.as_ref().is_some_and(|it| it.include(layer))
            && !self.saves_whole(layer)
    }

    /// Whether the adapter has its own copy of this layer, or of a module around it.
    pub(super) fn saves_whole(&self, layer: &str) -> bool {
        let mut modules = layer.match_indices('.').map(|(at, _)| &layer[..at]).chain([layer]);
        let ends = || items(&self.json["modules_to_save"]).iter().filter_map(Value::as_str);
        modules.any(|module| ends().any(|end| module.ends_with(end)))
    }

    /// The tokens whose rows in this layer were trained.
    pub(super) fn trained_tokens(&self, layer: &str) -> Vec<u32> {
        token_ids(match &self.json["trainable_token_indices"] {
            Value::Null => &self.json["token_indices"],
            Value::Object(layers) => {
                let own = layers.iter().find(|(end, _)| layer.ends_with(end.as_str()));
                own.map_or(&Value::Null, |it| it.1)
            }
            list => list,
        })
    }

    /// The blocks of the model that it stacks, in their new order. None means all, as they are.
    pub(super) fn stacked_blocks(&self, count: usize) -> Result<Option<Vec<usize>>, String> {
        const KEY: &str = "layer_replication";
        if !self.has(KEY) {
            return Ok(None);
        }
        let ranges: Vec<(usize, usize)> = parse(KEY, &self.json[KEY])?;
        if ranges.iter().any(|&(start, end)| start >= end || end > count) {
            return Err(format!("its {KEY} does not fit a model of {count} blocks"));
        }
        Ok(Some(ranges.into_iter().flat_map(|(start, end)| start..end).collect()))
    }
}

fn check_is_supported(json: &Value) -> Result<(), String> {
    let start = json["init_lora_weights"].as_str();
    let (key, advice) = if !KINDS.iter().any(|&it| json["peft_type"] == it) {
        ("peft_type", "LORA, IA3 and TRAINABLE_TOKENS are")
    } else if start.is_some_and(|it| !PLAIN_STARTS.contains(&it.to_lowercase().as_str())) {
        ("init_lora_weights", "have PEFT convert it to plain LoRA, or merge it into the model")
    } else if let Some(key) = UNSUPPORTED.into_iter().find(|key| is_set(&json[key])) {
        (key, "run this adapter with PEFT")
    } else {
        return Ok(());
    };
    Err(format!("{key} = {} is not supported; {advice}", json[key]))
}
