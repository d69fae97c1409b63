//! How GGUF files store Qwen3.5.

use serde_json::{Value, json};

use super::{LINEAR, delta::Sizes};
use crate::{
    Error, Result, Tensor,
    models::{GgufForm, GgufModel, config::items, families::parts::FULL},
};

pub const fn form(architecture: &'static str) -> GgufForm {
    let honoured = &["expert_count", "nextn_predict_layers", "rope.dimension_count"];
    GgufForm::new(architecture)
        .names(&NAMES)
        .honours(honoured)
        .config(config)
        .values(values)
        .tensors(tensors)
}

const NAMES: [(&str, &str); 16] = [
    ("post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("attn_qkv", "model.layers.#.linear_attn.in_proj_qkv"),
    ("attn_gate", "model.layers.#.linear_attn.in_proj_z"),
    ("attn_qkv_gate", "model.layers.#.linear_attn.in_proj_qkv_z"),
    ("ssm_beta", "model.layers.#.linear_attn.in_proj_b"),
    ("ssm_alpha", "model.layers.#.linear_attn.in_proj_a"),
    ("ssm_beta_alpha", "model.layers.#.linear_attn.in_proj_b_a"),
    ("ssm_a", "model.layers.#.linear_attn.A_log"),
    ("ssm_dt.bias", "model.layers.#.linear_attn.dt_bias"),
    ("ssm_conv1d", "model.layers.#.linear_attn.conv1d"),
    ("ssm_norm", "model.layers.#.linear_attn.norm"),
    ("ssm_out", "model.layers.#.linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "model.layers.#.mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "model.layers.#.mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "model.layers.#.mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "model.layers.#.mlp.shared_expert.down_proj"),
];

fn sizes(file: &GgufModel) -> Result<Sizes> {
    let (groups, heads) = (file.size("ssm.group_count")?, file.size("ssm.time_step_rank")?);
    Ok(Sizes {
        groups,
        heads,
        key: file.size("ssm.state_size")?,
        value: file.size("ssm.inner_size")? / heads,
    })
}

fn config(file: &GgufModel, config: &mut Value) -> Result<()> {
    let (sizes, has_experts) = (sizes(file)?, file.size("expert_count").is_ok());
    config["model_type"] = json!(if has_experts { "qwen3_5_moe_text" } else { "qwen3_5_text" });
    config["full_attention_interval"] = file.setting("full_attention_interval").clone();
    if let listed @ Value::Array(_) = file.setting("attention.recurrent_layers") {
        config["layer_types"] =
            items(listed).iter().map(|it| if it == true { LINEAR } else { FULL }).collect();
    }
    config["shared_expert_intermediate_size"] =
        file.setting("expert_shared_feed_forward_length").clone();
    config["linear_conv_kernel_dim"] = json!(file.size("ssm.conv_kernel")?);
    config["linear_num_key_heads"] = json!(sizes.groups);
    config["linear_num_value_heads"] = json!(sizes.heads);
    config["linear_key_head_dim"] = json!(sizes.key);
    config["linear_value_head_dim"] = json!(sizes.value);
    Ok(())
}

fn values(name: &str) -> Option<fn(f32) -> f32> {
    match name {
        _ if name.ends_with("A_log") => Some(|it| (-it).ln()),
        _ if name.ends_with("norm.weight") && !name.contains("linear_attn") => Some(|it| it - 1.0),
        _ => None,
    }
}

/// Some files join two projections. All have the first head of each group before the second of any.
fn tensors(file: &GgufModel, name: String, tensor: Tensor) -> Result<Vec<(String, Tensor)>> {
    let sizes = sizes(file)?;
    let (channels, Sizes { groups, heads, value, .. }) = (sizes.channels(), sizes);
    let Some((layer, part)) = name.split_once("linear_attn.") else {
        let is_row = name.ends_with("shared_expert_gate.weight") && tensor.ndim() == 1;
        return Ok(vec![(name, if is_row { tensor.unsqueeze(0)? } else { tensor })]);
    };
    let renamed = |part: &str| format!("{layer}linear_attn.{part}");
    let halves = |parts: [&str; 2], rows: [usize; 2]| {
        let apart = parts.into_iter().zip(tensor.split_with_sizes(&rows, 0)?);
        Ok(apart
            .map(|(part, half)| tensors(file, renamed(part), half))
            .collect::<Result<Vec<_>>>()?
            .concat())
    };
    // The rows before the heads of values, and those of each.
    let (before, each) = match part {
        "in_proj_qkv_z.weight" => {
            return halves(
                ["in_proj_qkv.weight", "in_proj_z.weight"],
                [channels.iter().sum(), channels[2]],
            );
        }
        "in_proj_b_a.weight" => {
            return halves(["in_proj_b.weight", "in_proj_a.weight"], [heads; 2]);
        }
        "out_proj.weight" if heads != groups => {
            return Ok(vec![(renamed("out_proj.weight_by_members"), tensor)]);
        }
        "in_proj_qkv.weight" | "conv1d.weight" => (2 * channels[0], value),
        "in_proj_z.weight" => (0, value),
        "in_proj_b.weight" | "in_proj_a.weight" | "A_log" | "dt_bias" => (0, 1),
        _ => return Ok(vec![(name, tensor)]),
    };
    let misfit = || Error::invalid("load", format!("{name} does not fit the file's ssm settings"));
    if tensor.size(0)? != before + heads * each || !heads.is_multiple_of(groups) || each == 0 {
        return Err(misfit());
    }
    let (members, mut parts) = (heads / groups, vec![tensor.narrow(0, 0, before)?]);
    for head in 0..heads {
        let stored = head % members * groups + head / members;
        parts.push(tensor.narrow(0, (before + stored * each) as isize, each)?);
    }
    parts.retain(|it| it.numel() > 0);
    Ok(vec![(name.clone(), Tensor::cat_stored(&parts).ok_or_else(misfit)?)])
}
