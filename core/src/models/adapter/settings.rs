//! Reads adapter_config.json: which layers an adapter changes, and by how much.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::Value;
use tokenizers::utils::SysRegex;

use super::{
    CONFIG, invocation,
    kind::{KINDS, Kind},
    refusal_of,
    start::Start,
};
use crate::{
    Result,
    formats::{Files, read_json},
    models::{
        config::{is_set, items, parse},
        generation::token_ids,
        multimodal,
        placement::block_of,
    },
};

const MERGE: &str = "have PEFT merge it into the model";

/// Settings that change what an adapter computes in a way that we do not, if they are set.
const UNSUPPORTED: [(&str, &str); 2] =
    [("arrow_config", "use one of the adapters that it routes among"), ("kasa_config", MERGE)];

/// These ways to start an adapter leave the model's own weights as they are.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

#[derive(Default)]
pub(in crate::models) struct Settings {
    pub(super) kind: Kind,
    pub(super) start: Option<Start>,
    pub(super) rank: usize,
    pub(super) alpha: f64,
    rank_pattern: Patterns,
    alpha_pattern: Patterns,
    targets: Option<Modules>,
    excluded: Option<Modules>,
    parameters: Option<Modules>,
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

    /// An adapter for a multimodal model fits its text part alone, and the other way round.
    fn include(&self, layer: &str) -> bool {
        self.name(layer) || multimodal::other_name(layer).is_some_and(|it| self.name(&it))
    }

    fn name(&self, layer: &str) -> bool {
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
        let refuse = |problem: String| refusal_of(files.name(), problem);
        let lacking = || refuse(format!("it has no {CONFIG}; name the folder of a LoRA adapter"));
        let json: Value = read_json(files, CONFIG).await?.ok_or_else(lacking)?;
        let (kind, start) = form_of(&json).map_err(refuse)?;
        let number = |key: &str, usual: f64| json.get(key).map_or(Some(usual), Value::as_f64);
        let (rank, alpha) = match kind {
            // With an alpha that is not positive, PEFT scales by each layer's rank after pruning.
            Kind::AdaLora => {
                (number("init_r", 12.0), number("lora_alpha", 8.0).filter(|&it| it > 0.0))
            }
            Kind::LoHa | Kind::LoKr => (number("r", 8.0), number("alpha", 8.0)),
            // These have no scale.
            Kind::Vera => (number("r", 256.0), number("r", 256.0)),
            Kind::Miss => (number("r", 64.0), number("r", 64.0)),
            Kind::Oft => (Some(1.0), Some(1.0)),
            _ => (number("r", 8.0), number("lora_alpha", 8.0)),
        };
        let (Some(rank @ 1.0..), Some(alpha)) = (rank, alpha) else {
            return Err(refuse(format!("its {CONFIG} needs a positive r, and a lora_alpha")));
        };
        // AdaLoRA's rank_pattern lists what was pruned, which its tensors show too.
        let ordered: Ordered = match kind {
            Kind::Lora | Kind::LoHa | Kind::LoKr => {
                read_json(files, CONFIG).await?.unwrap_or_default()
            }
            _ => Ordered::default(),
        };
        Ok(Self {
            kind,
            start,
            rank: rank as usize,
            alpha,
            rank_pattern: ordered.rank_pattern.unwrap_or_default(),
            alpha_pattern: ordered.alpha_pattern.unwrap_or_default(),
            targets: Modules::of(&json, "target_modules").map_err(refuse)?,
            excluded: Modules::of(&json, "exclude_modules").map_err(refuse)?,
            parameters: Modules::of(&json, "target_parameters").map_err(refuse)?,
            json,
        })
    }

    /// A layer's rank, and the factor on the product of its two matrices.
    pub(super) fn rank_and_scale(&self, layer: &str) -> (usize, f64) {
        self.rank_and_scale_of(&if self.targets_weight(layer) {
            format!("{layer}.weight")
        } else {
            layer.into()
        })
    }

    /// The same by the name that PEFT has for its target, which is a module or a parameter.
    pub(super) fn rank_and_scale_of(&self, name: &str) -> (usize, f64) {
        let rank = self.rank_pattern.find(name).unwrap_or(self.rank as f64);
        let divisor = match self.kind {
            Kind::AdaLora => rank + 1e-5,
            _ if self.has("use_rslora") => rank.sqrt(),
            _ => rank,
        };
        (rank as usize, self.alpha_pattern.find(name).unwrap_or(self.alpha) / divisor)
    }

    pub(super) fn count(&self, key: &str, usual: usize) -> usize {
        self.json[key].as_u64().map_or(usual, |it| it as usize)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        is_set(&self.json[key])
    }

    /// Whether PEFT changes this layer, other than by a copy or by single rows.
    pub(super) fn targets(&self, layer: &str) -> bool {
        self.targets_weight(layer) || self.targets_module(layer)
    }

    /// Whether `ensure_weight_tying` acts on the targets. PEFT looks for these two bare names alone.
    pub(super) fn ties_targets(&self) -> bool {
        let is_named = |name: &str| match &self.targets {
            Some(Modules::Whole(pattern)) => matches(pattern, name),
            Some(Modules::Ends(ends)) => ends.iter().any(|it| it.rsplit('.').next() == Some(name)),
            None => false,
        };
        self.has("ensure_weight_tying") && (is_named("embed_tokens") || is_named("lm_head"))
    }

    /// Whether `target_parameters` has this layer's weight.
    pub(super) fn targets_weight(&self, layer: &str) -> bool {
        self.targets_parameter(&format!("{layer}.weight"))
    }

    pub(super) fn targets_parameter(&self, name: &str) -> bool {
        self.parameters.as_ref().is_some_and(|it| it.include(name))
    }

    fn targets_module(&self, layer: &str) -> bool {
        let blocks = items(&self.json["layers_to_transform"]);
        let is_in_blocks = blocks.is_empty()
            || items(&self.json["target_modules"]).iter().any(|it| it == layer)
            || block_of(layer).is_some_and(|block| blocks.iter().any(|it| it == block));
        !matches!(self.kind, Kind::Tokens | Kind::Norms)
            && is_in_blocks
            && self.targets.as_ref().is_none_or(|it| it.include(layer))
            && !self.excluded.as_ref().is_some_and(|it| it.include(layer))
            && !self.saves_whole(layer)
    }

    /// Whether the adapter has its own copy of this layer, or of a module around it.
    pub(super) fn saves_whole(&self, layer: &str) -> bool {
        self.before_saved_names(layer).next().is_some()
    }

    /// Whether it has that with any version of PEFT. Only older ones took `norm` for `layernorm`.
    pub(super) fn always_saves_whole(&self, layer: &str) -> bool {
        self.before_saved_names(layer).any(|it| it.is_empty() || it.ends_with('.'))
    }

    /// What comes before each of `modules_to_save` that ends the layer's name, or a module's around it.
    fn before_saved_names<'a>(&'a self, layer: &'a str) -> impl Iterator<Item = &'a str> {
        let modules = layer.match_indices('.').map(|(at, _)| &layer[..at]).chain([layer]);
        let ends = || items(&self.json["modules_to_save"]).iter().filter_map(Value::as_str);
        modules.flat_map(move |module| ends().filter_map(|end| module.strip_suffix(end)))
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

/// Refuses the forms whose effect we cannot work out from the files.
fn form_of(json: &Value) -> Result<(Kind, Option<Start>), String> {
    let refuse =
        |key: &str, advice: &str| Err(format!("{key} = {} is not supported; {advice}", json[key]));
    let Some((_, kind)) = KINDS.into_iter().find(|it| json["peft_type"] == it.0) else {
        let names = KINDS.map(|it| it.0).join(", ");
        return refuse("peft_type", &format!("{names} are, so {MERGE} if it can"));
    };
    if let Some((key, advice)) = UNSUPPORTED.into_iter().find(|it| is_set(&json[it.0])) {
        return refuse(key, advice);
    }
    if is_set(&json[invocation::KEY]) {
        parse::<Vec<u32>>(invocation::KEY, &json[invocation::KEY])?;
    }
    if kind == Kind::Miss && json["init_weights"] == "bat" {
        return refuse("init_weights", MERGE);
    }
    let name = json["init_lora_weights"].as_str().filter(|_| kind == Kind::Lora);
    let start = match name.map(str::to_lowercase).as_deref() {
        Some("pissa") => Some(Start::Principal),
        Some("olora") => Some(Start::FirstColumns),
        Some(other) if !PLAIN_STARTS.contains(&other) => {
            let advice = "it changed the model's weights in a way that the files do not tell, so \
                          have PEFT convert it to plain LoRA, or merge it into the model";
            return refuse("init_lora_weights", advice);
        }
        _ => None,
    };
    let clashes: &[&str] = match start {
        Some(_) => &["layer_replication", "target_parameters", invocation::KEY],
        None if is_set(&json[invocation::KEY]) => &["target_parameters", "use_bdlora", "use_dora"],
        None => &[],
    };
    match clashes.iter().find(|key| is_set(&json[key])) {
        Some(key) => {
            let other = if start.is_some() { "init_lora_weights" } else { invocation::KEY };
            refuse(key, &format!("it clashes with {other}, so run this adapter with PEFT"))
        }
        None => Ok((kind, start)),
    }
}
