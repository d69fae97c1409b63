"""Times a Llama-family model on coracle and on llama.cpp's Vulkan back end, on the same adapter.

It needs `llama-bench` on the PATH, and the Python packages gguf, safetensors and torch.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
from figures import Figures, compare, coracle
from safetensors.torch import load_file

PROMPT_TOKENS, DECODE_TOKENS, REPEATS = "32", "8", "3"


def write_gguf(folder: Path, path: Path) -> None:
    """The weights as f16. It is good for timing alone: it has no vocabulary, and its rotary pairs
    are not put in llama.cpp's order."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(model: Path) -> Figures:
    command = ["llama-bench", "-m", str(model), "-ngl", "99", "-o", "json"]
    command += ["-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, "-r", REPEATS]
    # Without this it passes over a software adapter.
    environment = {"GGML_VK_VISIBLE_DEVICES": "0"} | dict(os.environ)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    prefill, decode = json.loads(output)
    if "Vulkan" not in decode["backends"] or not decode["gpu_info"]:
        raise SystemExit("llama.cpp did not run on a Vulkan adapter")
    return {"prefill_tokens_per_s": prefill["avg_ts"], "decode_tokens_per_s": decode["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    folder = subprocess.check_output([options.coracle, "download", options.model], text=True)
    ours = [options.model, "--device", "gpu", "--repeats", REPEATS]
    ours += ["--prompt-tokens", PROMPT_TOKENS, "--decode-tokens", DECODE_TOKENS]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.gguf")
        write_gguf(Path(folder.strip()), model)
        compare(
            {
                "coracle": lambda: coracle(options.coracle, ours),
                "llama.cpp": lambda: llama_cpp(model),
            },
            options.rounds,
        )


if __name__ == "__main__":
    main()
