"""Times coracle beside llama.cpp's Vulkan back end on a real GPU, with no download.

The models have random q4_0 weights in the shapes of Llama 3.2 1B and 3.1 8B. It needs llama.cpp's
programs on the PATH, the Python package gguf, and 5 GB of disk and of GPU memory.
"""

import argparse
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import random_llama
from figures import Figures, compare, coracle

PROMPTS, DECODE_TOKENS, REPEATS = (512, 8192), 128, 3
DECODE = f"decode of {DECODE_TOKENS}, tokens/s"


def prefill(tokens: int) -> str:
    return f"prefill of {tokens}, tokens/s"


def ours(binary: str, model: Path) -> Figures:
    def bench(prompt: int, reply: int) -> Figures:
        flags = f"--repeats {REPEATS} --prompt-tokens {prompt} --decode-tokens {reply}"
        return coracle(binary, [str(model), "--device", "gpu", *flags.split()])

    # llama-bench decodes from an empty context too.
    figures = {DECODE: bench(1, DECODE_TOKENS)["decode_tokens_per_s"]}
    return figures | {prefill(it): bench(it, 1)["prefill_tokens_per_s"] for it in PROMPTS}


def theirs(model: Path) -> Figures:
    flags = f"-o json -ngl 99 -fa 1 -r {REPEATS} -n {DECODE_TOKENS} -p {PROMPTS[0]},{PROMPTS[1]}"
    # wgpu has the KHR cooperative matrices, and not NVIDIA's own.
    variables = dict(os.environ) | {"GGML_VK_DISABLE_COOPMAT2": "1"}
    command = ["llama-bench", "-m", str(model), *flags.split()]
    rows = json.loads(subprocess.check_output(command, env=variables))
    if not all("Vulkan" in row["backends"] and row["gpu_info"] for row in rows):
        raise SystemExit("llama.cpp did not run on a Vulkan adapter")
    return {prefill(row["n_prompt"]) if row["n_prompt"] else DECODE: row["avg_ts"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a model's name, such as 8B")
    options = parser.parse_args()

    for name, shape in random_llama.SHAPES.items():
        if options.only not in name:
            continue
        print(f"\n{name} in q4_0")
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "random.gguf")
            random_llama.write(shape, model)
            contenders = {
                "coracle": partial(ours, options.coracle, model),
                "llama.cpp": partial(theirs, model),
            }
            compare({**contenders}, options.rounds)


if __name__ == "__main__":
    main()
