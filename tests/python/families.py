"""Settings for a tiny model of each family, with as few defaults as can be. As a program it records
what transformers computes for the smallest, in the form of tiny_models.jsonl.

    python tests/python/families.py > tests/python/families.jsonl
"""

import json
from typing import Any

import torch
from tiny_models import record

Settings = dict[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def rope(kind: str = "default", theta: float = 700.0, **more: Any) -> Settings:
    return {"rope_type": kind, "rope_theta": theta, **more}


def long_rope(pairs: int, switch: int) -> Settings:
    short, long = ([1 + step * at for at in range(pairs)] for step in (0.05, 0.7))
    return {
        "original_max_position_embeddings": switch,
        "rope_parameters": rope("longrope", short_factor=short, long_factor=long),
    }


def families(width: int, head: int, inner: int, window: int) -> dict[str, tuple[str, Settings]]:
    """The model type and the config of each. A "usual" one keeps to what GGUF files can say."""
    base = {
        "hidden_size": width,
        "intermediate_size": 2 * inner,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 3e-3,
        "pad_token_id": None,
        "rope_parameters": rope(),
    }
    own_heads = base | {"head_dim": head}
    sliding = {"sliding_window": window, "layer_types": [SLIDING, SLIDING, FULL]}
    sparse = {"intermediate_size": inner, "num_local_experts": 6, "num_experts_per_tok": 3}
    qwen_sparse = {"moe_intermediate_size": inner, "num_experts": 6, "num_experts_per_tok": 2}
    stretch = {"factor": 32.0, "original_max_position_embeddings": 32}
    gemma3 = own_heads | sliding
    gemma3["rope_parameters"] = {FULL: rope("linear", factor=4.0), SLIDING: rope(theta=90.0)}
    gemma4 = own_heads | sliding | {"global_head_dim": 2 * head, "final_logit_softcapping": 3.0}
    gemma4["rope_parameters"] = {
        FULL: rope("proportional", partial_rotary_factor=0.5),
        SLIDING: rope(theta=90.0),
    }
    granite = base | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    }
    qwen3_5 = own_heads | {
        "layer_types": [LINEAR, FULL, LINEAR],
        "linear_conv_kernel_dim": 3,
        "linear_key_head_dim": head // 2,
        "linear_value_head_dim": head,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "rope_parameters": rope(partial_rotary_factor=0.5, mrope_section=[head // 4 - 2, 1, 1]),
    }
    return {
        "gemma3": (
            "gemma3_text",
            gemma3 | {"query_pre_attn_scalar": 3 * head, "final_logit_softcapping": 3.0},
        ),
        "gemma3_usual": (
            "gemma3_text",
            gemma3 | {"query_pre_attn_scalar": head, "num_hidden_layers": 7, "layer_types": None},
        ),
        "gemma4": (
            "gemma4_text",
            gemma4
            | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, FULL]}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"hidden_size_per_layer_input": head},
        ),
        "gemma4_moe": (
            "gemma4_text",
            gemma4
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": inner},
        ),
        "qwen3_moe": ("qwen3_moe", own_heads | qwen_sparse | {"norm_topk_prob": True}),
        "qwen3_moe_mixed": (
            "qwen3_moe",
            own_heads
            | qwen_sparse
            | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": window},
        ),
        "qwen3_5": ("qwen3_5_text", qwen3_5 | {"tie_word_embeddings": True}),
        "qwen3_5_moe": (
            "qwen3_5_moe_text",
            qwen3_5 | qwen_sparse | {"shared_expert_intermediate_size": 2 * inner},
        ),
        "gpt_oss": (
            "gpt_oss",
            own_heads
            | sparse
            | {"sliding_window": window}
            | {"rope_parameters": rope("yarn", truncate=False, beta_fast=3.0, **stretch)},
        ),
        "mixtral": ("mixtral", base | sparse | {"sliding_window": window}),
        "mixtral_usual": ("mixtral", base | sparse),
        "granite": ("granite", granite | {"attention_bias": True, "mlp_bias": True}),
        "granite_moe": ("granitemoe", granite | sparse | {"tie_word_embeddings": True}),
        "phi3": ("phi3", base | {"sliding_window": window} | long_rope(width // 8, 512)),
        "phi3_long": (
            "phi3",
            base | {"partial_rotary_factor": 0.5} | long_rope(width // 16, 8),
        ),
        "lfm2": (
            "lfm2",
            base
            | {"layer_types": ["conv", FULL, "conv"], "conv_L_cache": 4, "norm_eps": 3e-3}
            | {"intermediate_size": 3 * inner, "block_multiple_of": inner},
        ),
        "smollm3": ("smollm3", base | {"num_hidden_layers": 4}),
        "smollm3_sliding": (
            "smollm3",
            base
            | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": window},
        ),
        "ministral3": (
            "ministral3",
            own_heads
            | {
                "rope_parameters": rope(
                    "yarn",
                    factor=64.0,
                    original_max_position_embeddings=16,
                    llama_4_scaling_beta=0.4,
                    mscale=1.0,
                    mscale_all_dim=1.0,
                )
            },
        ),
    }


if __name__ == "__main__":
    for name, (kind, settings) in families(width=32, head=16, inner=16, window=5).items():
        if not name.endswith("_usual"):
            extra = {"vocab_size_per_layer_input": 260} if kind == "gemma4_text" else {}
            print(
                json.dumps(
                    record(name, kind, torch.float32, settings | extra), separators=(",", ":")
                )
            )
