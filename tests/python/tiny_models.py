"""Records what transformers computes for tiny models of each architecture.

    python tests/python/tiny_models.py > tests/python/tiny_models.jsonl

Each model is saved and loaded again, so the record has the names that real checkpoints have.
The weights follow from those names, as in tests/src/tiny.rs, and so need not be stored.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from noise import noise
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = [(37 * at + 11) % 260 for at in range(21)]
RECORDED_LOGITS = 12

COMMON = {"vocab_size": 260, "bos_token_id": None, "eos_token_id": None}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 1024}


def rope(kind: str, **settings: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
MODELS: list[tuple[str, str, torch.dtype, dict[str, Any]]] = [
    ("llama2", "llama", torch.float16, LLAMA | {"num_key_value_heads": 4}),
    ("llama3", "llama", torch.bfloat16, LLAMA | LLAMA3 | {"tie_word_embeddings": True}),
    ("llama_linear", "llama", torch.float32, LLAMA | rope("linear", factor=3.0)),
    ("llama_biases", "llama", torch.float32, LLAMA | {"attention_bias": True, "mlp_bias": True}),
    ("llama_odd_heads", "llama", torch.bfloat16, LLAMA | {"head_dim": 6}),
    ("mistral", "mistral", torch.bfloat16, LLAMA | {"sliding_window": 5}),
    ("qwen2", "qwen2", torch.bfloat16, LLAMA | WINDOW),
    ("qwen3", "qwen3", torch.bfloat16, LLAMA | {"head_dim": 16}),
    ("qwen3_yarn", "qwen3", torch.bfloat16, LLAMA | {"head_dim": 16} | rope("yarn", **STRETCH)),
    ("gpt2", "gpt2", torch.float32, GPT2),
]


def weight(name: str, shape: torch.Size) -> torch.Tensor:
    is_gain = len(shape) == 1 and name.endswith("weight")
    return noise(name, shape) / (1 if is_gain else 2)


def record(name: str, kind: str, dtype: torch.dtype, settings: dict[str, Any]) -> dict[str, Any]:
    config = AutoConfig.for_model(kind, **COMMON, **settings)
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.save_pretrained(folder, max_shard_size="30KB" if kind == "qwen2" else "1GB")
        files, shapes = sorted(Path(folder).glob("*.safetensors")), {}
        for file in files:
            saved = {key: weight(key, it.shape).to(dtype) for key, it in load_file(file).items()}
            save_file(saved, file, metadata={"format": "pt"})
            shapes |= {key: list(tensor.shape) for key, tensor in saved.items()}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model(torch.tensor([TOKENS])).logits[0, :, :RECORDED_LOGITS].tolist()
        return {
            "name": name,
            "config": json.loads(Path(folder, "config.json").read_text()),
            "files": len(files),
            "shapes": shapes,
            "tokens": TOKENS,
            "logits": [[round(logit, 5) for logit in row] for row in logits],
        }


if __name__ == "__main__":
    for entry in MODELS:
        print(json.dumps(record(*entry), separators=(",", ":")))
