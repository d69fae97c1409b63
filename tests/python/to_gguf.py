"""Writes a model in the Hugging Face layout as an f32 GGUF file, through the `gguf` package.

    python tests/python/to_gguf.py FOLDER FILE

It knows Llama, Qwen2, Qwen3 and GPT-2, with a byte-level tokenizer that is GPT-2's or SmolLM's.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file


def add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] == "gpt2":
        writer.add_context_length(config["n_positions"])
        writer.add_embedding_length(config["n_embd"])
        writer.add_feed_forward_length(4 * config["n_embd"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
        return
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if size := config.get("head_dim"):
        writer.add_key_length(size)
        writer.add_value_length(size)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, count: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens, kinds = [f"[PAD{at}]" for at in range(count)], [gguf.TokenType.UNUSED] * count
    for text, at in tokenizer["model"]["vocab"].items():
        tokens[at], kinds[at] = text, gguf.TokenType.NORMAL
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        tokens[token["id"]], kinds[token["id"]] = token["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(tokenizer["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def stored(name: str, tensor: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    if config["model_type"] == "gpt2" and ".h." in name and tensor.ndim == 2:
        return tensor.T
    if config["model_type"] == "llama" and (found := re.search(r"\.([qk])_proj\.", name)):
        # The rows that RoPE turns together become neighbours.
        heads = config["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return tensor


def convert(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    kind, layers = config["model_type"], config.get("num_hidden_layers", config.get("n_layer"))
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(layers)
    add_settings(writer, config)
    add_tokenizer(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            values = stored(name, tensor, config).float().contiguous().numpy()
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
