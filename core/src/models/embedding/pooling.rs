//! From the states of a text's tokens to one vector.

use std::ops::Range;

use serde_json::Value;

use crate::{
    Result, Tensor,
    models::config::{is_set, items},
};

#[derive(Clone, Copy, Debug)]
enum Mode {
    First,
    Max,
    Mean,
    /// The sum, over the square root of the count.
    MeanOverRoot,
    /// Each token counts as much as its position, from 1.
    WeightedMean,
    Last,
}

/// Each with its name, and the end of the flag that older versions have for it.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "cls_token"),
    (Mode::Max, "max", "max_tokens"),
    (Mode::Mean, "mean", "mean_tokens"),
    (Mode::MeanOverRoot, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Mode::Last, "lasttoken", "lasttoken"),
];

#[derive(Debug)]
pub(super) struct Pooling {
    /// Their results lie end to end.
    modes: Vec<Mode>,
    pub includes_prompt: bool,
}

impl Pooling {
    /// Without settings it takes the mean.
    pub fn of(settings: &Value) -> Result<Self, String> {
        let named = |name: &Value| {
            let found = MODES.iter().find(|it| name == it.1).map(|it| it.0);
            found.ok_or_else(|| format!("its pooling_mode {name} is not supported"))
        };
        let mut modes: Vec<_> =
            items(&settings["pooling_mode"]).iter().map(named).collect::<Result<_, _>>()?;
        if modes.is_empty() {
            let flagged =
                MODES.iter().filter(|it| is_set(&settings[format!("pooling_mode_{}", it.2)]));
            modes.extend(flagged.map(|it| it.0));
        }
        if modes.is_empty() {
            modes.push(Mode::Mean);
        }
        Ok(Self { modes, includes_prompt: settings["include_prompt"] != false })
    }

    /// How many times as wide as a state its result is.
    pub fn parts(&self) -> usize {
        self.modes.len()
    }

    /// From [texts, tokens, width] to [texts, parts * width]. Each text has a span of tokens that count.
    pub fn forward(&self, states: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
        let len = states.size(1)?;
        let pooled = |&mode: &Mode| {
            let weights =
                spans.iter().flat_map(|span| (0..len).map(move |at| mode.weight(at, span)));
            let weights =
                Tensor::from_vec(weights.collect(), [spans.len(), len, 1], states.device())?;
            match mode {
                Mode::Max => weights.gt(0)?.where_cond(states, f32::MIN)?.amax(1, false),
                _ => states.mul(weights)?.sum(1, false),
            }
        };
        Tensor::cat(&self.modes.iter().map(pooled).collect::<Result<Vec<_>>>()?, 1)
    }
}

impl Mode {
    fn weight(self, at: usize, span: &Range<usize>) -> f32 {
        let count = span.len() as f32;
        match self {
            _ if !span.contains(&at) => 0.0,
            Self::First => f32::from(at == span.start),
            Self::Last => f32::from(at + 1 == span.end),
            Self::Max => 1.0,
            Self::Mean => count.recip(),
            Self::MeanOverRoot => count.sqrt().recip(),
            Self::WeightedMean => {
                (at + 1) as f32 / (count * (span.start + 1 + span.end) as f32 / 2.0)
            }
        }
    }
}
