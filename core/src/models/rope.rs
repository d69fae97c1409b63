//! The frequencies of rotary position embedding, with the scalings that stretch a context.

use std::{
    f64::consts::TAU,
    sync::{Arc, Mutex, PoisonError},
};

use serde::Deserialize;
use serde_json::Value;

use crate::{Device, Error, Result, Tensor, require};

/// The keys of a config.json that describe a [`Rope`]. Make it a `#[serde(flatten)]` field of a config.
#[derive(Debug, Deserialize)]
pub struct RopeConfig {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    /// Prevails over that among the parameters.
    original_max_position_embeddings: Option<f64>,
    rope_scaling: Option<Parameters>,
    /// Takes the place of the others from transformers 5 on.
    rope_parameters: Option<Parameters>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    llama_4_scaling_beta: Option<f64>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
    /// Parameters for each type of layer, which are for other families.
    full_attention: Option<Value>,
    sliding_attention: Option<Value>,
}

/// Rotary position embedding, which [`Pass::rotate`](super::Pass::rotate) applies.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, for each pair of a head.
    frequencies: Vec<f32>,
    /// The length of sequence past which another rope takes over.
    long: Option<(usize, Arc<Self>)>,
    amplitude: f64,
    context: usize,
    /// One for each device that it has run on, as [positions, cosines and then sines].
    tables: Arc<Mutex<Vec<Tensor>>>,
}

impl PartialEq for Rope {
    fn eq(&self, other: &Self) -> bool {
        (&self.frequencies, &self.long, self.amplitude, self.context)
            == (&other.frequencies, &other.long, other.amplitude, other.context)
    }
}

impl RopeConfig {
    fn given(&self) -> Parameters {
        let older = self.rope_scaling.clone().filter(|it| *it != Parameters::default());
        older.or(self.rope_parameters.clone()).unwrap_or_default()
    }

    pub(super) fn base(&self) -> f64 {
        self.given().rope_theta.or(self.rope_theta).unwrap_or(10_000.0)
    }

    /// The factor and the trained length of a YaRN that sets nothing else.
    pub(super) fn usual_yarn(&self) -> Option<(f64, Option<usize>)> {
        let it = self.given();
        let is_usual = [it.attention_factor, it.mscale, it.mscale_all_dim] == [None; 3]
            && (it.beta_fast.unwrap_or(32.0), it.beta_slow.unwrap_or(1.0)) == (32.0, 1.0)
            && it.truncate != Some(false);
        let trained = self.original_max_position_embeddings.or(it.original_max_position_embeddings);
        it.factor
            .filter(|_| it.kind() == "yarn" && is_usual)
            .zip(Some(trained.map(|it| it as usize)))
    }

    /// How fast queries grow with their position, and the positions in each step of that, if it says so.
    pub fn query_growth(&self) -> Option<(f64, usize)> {
        let given = self.given();
        let step = self.original_max_position_embeddings.or(given.original_max_position_embeddings);
        given.llama_4_scaling_beta.zip(step.map(|it| (it as usize).max(1)))
    }
}

impl Rope {
    /// For whole heads of this size, in a model whose config gives this context.
    pub fn new(config: &RopeConfig, head_size: usize, context: usize) -> Result<Self> {
        let given = config.given();
        let share = given.partial_rotary_factor.or(config.partial_rotary_factor).unwrap_or(1.0);
        require!(
            share == 1.0 || given.kind() == "proportional",
            "config.json",
            "only whole heads can be rotated, not {share} (partial_rotary_factor) of {head_size}"
        );
        let rope = Self::extended(config, head_size, context)?;
        require!(
            rope.long.is_none(),
            "config.json",
            "the rope_type \"longrope\" is not supported in this family, unless its two lists are equal"
        );
        Ok(rope)
    }

    /// The same for a family that honours `partial_rotary_factor`, and that may have LongRoPE with its [`switch`](Self::switch).
    pub fn extended(config: &RopeConfig, head_size: usize, context: usize) -> Result<Self> {
        let given = config.given();
        let short = Self::with_divisors(config, head_size, context, given.short_factor.as_deref())?;
        if given.kind() != "longrope" || given.long_factor == given.short_factor {
            return Ok(short);
        }
        let long = Self::with_divisors(config, head_size, context, given.long_factor.as_deref())?;
        let trained =
            config.original_max_position_embeddings.or(given.original_max_position_embeddings);
        Ok(Self {
            long: Some((trained.map_or(context, |it| it as usize), Arc::new(long))),
            ..short
        })
    }

    /// LongRoPE has a divisor for each pair.
    fn with_divisors(
        config: &RopeConfig,
        whole_size: usize,
        context: usize,
        divisors: Option<&[f64]>,
    ) -> Result<Self> {
        let given = config.given();
        let theta = config.base();
        // transformers would drop that base without a word, which nobody means.
        let newer_theta = config.rope_parameters.as_ref().and_then(|it| it.rope_theta);
        require!(
            newer_theta.is_none_or(|it| it == theta),
            "config.json",
            "rope_scaling takes the place of rope_parameters, and has another rope_theta; keep one"
        );
        require!(
            given.full_attention.is_none() && given.sliding_attention.is_none(),
            "config.json",
            "rope_parameters for each of the layer_types are not supported"
        );
        let rotated_share =
            given.partial_rotary_factor.or(config.partial_rotary_factor).unwrap_or(1.0);
        let (kind, rotated) = (given.kind(), (whole_size as f64 * rotated_share) as usize);
        // This kind spaces its frequencies as for the whole head, and has the slow ones stand still.
        let head_size = if kind == "proportional" { whole_size } else { rotated };
        require!(
            (1..=whole_size).contains(&head_size) && head_size.is_multiple_of(2),
            "config.json",
            "only an even number of a head's elements can be rotated, not {rotated_share} (partial_rotary_factor) of {whole_size}"
        );
        let needed = |value: Option<f64>, name: &str| {
            value.ok_or_else(|| {
                Error::invalid("config.json", format!("{kind} RoPE scaling needs {name}"))
            })
        };
        let outer = config.original_max_position_embeddings.filter(|_| kind != "linear");
        let trained_context =
            outer.or(given.original_max_position_embeddings).unwrap_or(context as f64);
        let divisors = divisors.filter(|_| kind == "longrope");
        require!(
            kind != "longrope" || divisors.is_some_and(|it| it.len() == head_size / 2),
            "config.json",
            "longrope needs a short_factor and a long_factor of {} numbers each",
            head_size / 2
        );
        let plain = |pair: usize| {
            theta.powf(-2.0 * pair as f64 / head_size as f64) / divisors.map_or(1.0, |it| it[pair])
        };

        // A scaling slows each pair down by `factor`, to a degree between 0 and 1.
        let (factor, degree): (f64, Box<dyn Fn(usize) -> f64>) = match kind {
            // Dynamic scaling starts only past the context, which is never exceeded.
            "default" | "dynamic" | "longrope" => (1.0, Box::new(|_| 0.0)),
            "proportional" => (given.factor.unwrap_or(1.0), Box::new(|_| 1.0)),
            "linear" => (needed(given.factor, "factor")?, Box::new(|_| 1.0)),
            "llama3" => {
                let low = needed(given.low_freq_factor, "low_freq_factor")?;
                let high = needed(given.high_freq_factor, "high_freq_factor")?;
                let degree =
                    move |pair| (high - trained_context * plain(pair) / TAU) / (high - low);
                (needed(given.factor, "factor")?, Box::new(degree))
            }
            "yarn" => {
                let pair_with = |turns: f64| {
                    head_size as f64 * (trained_context / (turns * TAU)).log(theta) / 2.0
                };
                let (low, high) = (
                    pair_with(given.beta_fast.filter(|&it| it != 0.0).unwrap_or(32.0)),
                    pair_with(given.beta_slow.filter(|&it| it != 0.0).unwrap_or(1.0)),
                );
                let (low, high) = if given.truncate == Some(false) {
                    (low, high)
                } else {
                    (low.floor(), high.ceil())
                };
                let (low, high) = (low.max(0.0), high.min(head_size as f64 - 1.0));
                let span = if high == low { 0.001 } else { high - low };
                (
                    given.factor.unwrap_or(context as f64 / trained_context),
                    Box::new(move |pair| (pair as f64 - low) / span),
                )
            }
            other => {
                let message = format!(
                    "the rope_type {other:?} is not supported; linear, dynamic, llama3, yarn, longrope and proportional are"
                );
                return Err(Error::invalid("config.json", message));
            }
        };
        let scaled = |pair| {
            (plain(pair) * (1.0 - degree(pair).clamp(0.0, 1.0) * (1.0 - 1.0 / factor))) as f32
        };
        let mut frequencies: Vec<f32> = (0..head_size / 2).map(scaled).collect();
        let is_usable = frequencies.iter().all(|it| it.is_finite() && *it > 0.0);
        require!(
            is_usable,
            "config.json",
            "rope_theta {theta} and factor {factor} must be positive"
        );
        frequencies.iter_mut().skip(rotated / 2).for_each(|it| *it = 0.0);
        let stretched =
            if matches!(kind, "linear" | "yarn") { trained_context * factor } else { 0.0 };
        Ok(Self {
            context: context.max(stretched as usize),
            frequencies,
            long: None,
            tables: Arc::default(),
            amplitude: match kind {
                "yarn" => given.yarn_amplitude(factor),
                "longrope" => given.attention_factor.unwrap_or_else(|| {
                    let factor = given.factor.unwrap_or(context as f64 / trained_context);
                    (1.0 + factor.max(1.0).ln() / trained_context.max(2.0).ln()).sqrt()
                }),
                _ => 1.0,
            },
        })
    }

    /// The model's context, as far as the scaling stretches it.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The length past which all tokens of a sequence have other frequencies, as in LongRoPE. Their keys are then computed again.
    pub fn switch(&self) -> Option<usize> {
        self.long.as_ref().map(|it| it.0)
    }

    /// By how much each of its frequencies is below that of a plain rope with this base.
    pub(super) fn divisors(&self, base: f64) -> Vec<f32> {
        let plain = |pair: usize| base.powf(-(pair as f64) / self.frequencies.len() as f64);
        self.frequencies
            .iter()
            .enumerate()
            .map(|(pair, &it)| (plain(pair) / f64::from(it)) as f32)
            .collect()
    }

    pub(super) fn amplitude(&self) -> f64 {
        self.amplitude
    }

    pub(super) fn long(&self) -> Option<(usize, &Self)> {
        self.long.as_ref().map(|it| (it.0, &*it.1))
    }

    /// The cosines and sines, as [positions, 1, pairs], for positions below `reach`. `are_long` says whose sequences are past
    /// the switch, unless those are the tokens that are so themselves.
    pub(super) fn at(
        &self,
        positions: &Tensor,
        are_long: Option<Tensor>,
        reach: usize,
    ) -> Result<[Tensor; 2]> {
        let rows_of = |rope: &Self| positions.embedding(&rope.table(reach, positions.device())?);
        let mut rows = rows_of(self)?;
        if let Some((switch, long)) = &self.long {
            let are_long = are_long
                .map_or_else(|| positions.ge((*switch).min(i32::MAX as usize) as i32), Ok)?;
            rows = are_long.unsqueeze(1)?.where_cond(rows_of(long)?, rows)?;
        }
        let rows = rows.unflatten(1, [2, self.frequencies.len()])?;
        Ok([rows.narrow(1, 0, 1)?, rows.narrow(1, 1, 1)?])
    }

    /// It is computed on the host, since a GPU's sine is accurate only for small angles. It stays on the
    /// device, and doubles when it must grow.
    fn table(&self, reach: usize, device: &Device) -> Result<Tensor> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(table) =
            tables.iter().find(|it| it.device() == device && it.shape()[0] >= reach)
        {
            return Ok(table.clone());
        }
        let (count, mut values) = (reach.next_power_of_two(), Vec::new());
        for position in 0..count {
            // The angle is rounded to f32, as it was when the models were trained.
            let angles = self.frequencies.iter().map(|it| f64::from(position as f32 * it));
            let row = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
            values.extend(row.map(|it| (it * self.amplitude) as f32));
        }
        let table = Tensor::from_vec(values, [count, 2 * self.frequencies.len()], device)?;
        tables.retain(|it| it.device() != device);
        tables.push(table.clone());
        Ok(table)
    }
}

impl Parameters {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default")
    }

    fn yarn_amplitude(&self, factor: f64) -> f64 {
        let growth = |rate: f64| 1.0 + 0.1 * rate * factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(rate), Some(other)) if rate != 0.0 && other != 0.0 => {
                growth(rate) / growth(other)
            }
            _ => growth(1.0),
        })
    }
}
