//! Gemma 4's attention. Queries, keys and values are all normalised, and the scores are not scaled.

use crate::{
    Error, Result,
    models::{
        Remembered, Rope, Weights,
        families::{
            gemma3::rope_config,
            parts::{Config, Heads, Mixer, SLIDING, step},
        },
    },
    nn::Layer,
};

/// From this layer on, each takes the keys of the last of its type before it.
pub fn first_sharing(config: &Config) -> Result<usize> {
    Ok(config.layers.saturating_sub(config.get("num_kv_shared_layers")?))
}

/// The last layer never does.
fn slides(config: &Config, layer: usize) -> Result<bool> {
    Ok(config.has_type(layer, SLIDING, !(layer + 1).is_multiple_of(6))?
        && layer + 1 < config.layers)
}

/// A layer's heads of keys, and their size.
fn head_shape(config: &Config, layer: usize) -> Result<[usize; 2]> {
    let mut shape = [config.key_heads, config.head_size];
    let Some(by_layer) = config.json.get("per_layer_config") else {
        if !slides(config, layer)? {
            let has_fewer = config.flag("attention_k_eq_v")?
                && !config.json["num_global_key_value_heads"].is_null();
            shape[0] =
                if has_fewer { config.size("num_global_key_value_heads")? } else { shape[0] };
            shape[1] = config.size("global_head_dim")?;
        }
        return Ok(shape);
    };
    let own = by_layer.as_object().into_iter().flatten().filter(|it| it.0.parse() == Ok(layer));
    for (key, value) in own.filter_map(|it| it.1.as_object()).flatten() {
        let place = ["num_key_value_heads", "head_dim"].iter().position(|it| it == key);
        let size = value.as_u64().and_then(|it| u16::try_from(it).ok()).filter(|&it| it > 0);
        let unsupported = || {
            Error::invalid(
                "config.json",
                format!("{key} = {value} in per_layer_config is not supported"),
            )
        };
        let (place, size) = place.zip(size).ok_or_else(unsupported)?;
        shape[place] = size.into();
    }
    Ok(shape)
}

pub fn load(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
    let (is_sliding, [key_count, size]) = (slides(config, layer)?, head_shape(config, layer)?);
    let (has_bias, &Config { width, eps, .. }) = (config.flag("attention_bias")?, config);
    let rope = Rope::new(&rope_config(&config.json, is_sliding)?, size, config.context)?;
    let mut heads = Heads {
        key_count,
        size,
        scale: Some(1.0),
        window: config.window_if(is_sliding)?,
        ..Heads::new(config, Some(rope.clone()))
    };
    let linear = |name: &str, count: usize| weights.at(name).linear(width, count * size, has_bias);
    let (query, query_norm) =
        (linear("q_proj", heads.count)?, weights.at("q_norm").rms_norm(size, eps)?);
    let output = heads.output(config, &weights.at("o_proj"), has_bias)?;

    if layer >= first_sharing(config)? {
        ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|it| weights.at(it).pass_over());
        let owner = (0..first_sharing(config)?)
            .rfind(|&it| slides(config, it).is_ok_and(|it| it == is_sliding));
        let lacking = || {
            Error::invalid(
                "config.json",
                format!(
                    "num_kv_shared_layers leaves no earlier layer whose keys layer {layer} could take"
                ),
            )
        };
        let remembers = Remembered::KeysOf(owner.ok_or_else(lacking)?);
        let forward = step(move |x, pass| {
            let query = pass.rotate(
                &rope,
                &query_norm.forward(&query.forward(x)?.unflatten(-1, (-1, size))?)?,
            )?;
            output.forward(&pass.attend_again(&query, |it| it.scale(1.0))?)
        });
        return Ok(Mixer { forward, remembers, rope: heads.rope });
    }

    let key = linear("k_proj", key_count)?;
    let value = (is_sliding || !config.flag("attention_k_eq_v")?)
        .then(|| linear("v_proj", key_count))
        .transpose()?;
    heads.norms = Some([query_norm, weights.at("k_norm").rms_norm(size, eps)?]);
    Ok(heads.mixer(move |heads, x, pass| {
        let keys = key.forward(x)?;
        let values = value.as_ref().map_or(Ok(keys.clone()), |it| it.forward(x))?;
        let all = [
            heads.apart(&query.forward(x)?)?,
            heads.apart(&keys)?,
            heads.apart(&values)?.rms_norm(size, None, eps)?,
        ];
        output.forward(&heads.attend(all, pass)?)
    }))
}
