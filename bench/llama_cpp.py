"""Times SmolLM2-135M on coracle and on llama.cpp, from the same GGUF files, and on the CPU on
PyTorch too. All must continue a prompt with the same text.

It needs llama.cpp's programs on the PATH, and the Python packages gguf, torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from figures import Figures, compare, coracle
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, CHECKED_TOKENS, REPEATS = "one, two, three, four, five, six,", 6, 3
# The lengths of the prompt and of the reply.
LENGTHS = {"gpu": (32, 8), "cpu": (128, 32)}


def output(command: list[str], **environment: str) -> str:
    # Without the first, llama.cpp passes over a software adapter.
    variables = {"GGML_VK_VISIBLE_DEVICES": "0"} | dict(os.environ) | environment
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    if result.returncode != 0:
        raise SystemExit(f"{command} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def placement(device: str) -> list[str]:
    threads = ["-t", str(os.cpu_count())]
    return ["-ngl", "99"] if device == "gpu" else ["-ngl", "0", "-dev", "none", *threads]


def llama_bench(model: str, device: str) -> Figures:
    prompt, reply = LENGTHS[device]
    command = ["llama-bench", "-m", model, "-o", "json", *placement(device)]
    prefill, decode = json.loads(
        output([*command, *f"-p {prompt} -n {reply} -r {REPEATS}".split()])
    )
    if device == "gpu" and not ("Vulkan" in decode["backends"] and decode["gpu_info"]):
        raise SystemExit("llama.cpp did not run on a Vulkan adapter")
    return {"prefill_tokens_per_s": prefill["avg_ts"], "decode_tokens_per_s": decode["avg_ts"]}


def coracle_bench(binary: str, model: str, device: str) -> Figures:
    prompt, reply = LENGTHS[device]
    flags = (
        f"--device {device} --repeats {REPEATS} --prompt-tokens {prompt} --decode-tokens {reply}"
    )
    figures = coracle(binary, [model, *flags.split()])
    return {key: figures[key] for key in ["prefill_tokens_per_s", "decode_tokens_per_s"]}


def completions(binary: str, model: str, device: str, tokens: int) -> dict[str, list[str]]:
    ours = [binary, "generate", model, "--raw", "--device", device, "--max-tokens", str(tokens)]
    theirs = ["llama-completion", "-m", model, *placement(device), "-n", str(tokens)]
    theirs += ["--temp", "0", "-c", "256", "-no-cnv", "--no-display-prompt", "--no-warmup"]
    return {"coracle": [*ours, "--prompt", PROMPT], "llama.cpp": [*theirs, "-p", PROMPT]}


def check_agreement(binary: str, model: str, device: str) -> str:
    commands = completions(binary, model, device, CHECKED_TOKENS)
    ours, theirs = (output(command).strip() for command in commands.values())
    if ours != theirs:
        raise SystemExit(f"with {model} coracle says {ours!r}, and llama.cpp {theirs!r}")
    return ours


def first_token(command: list[str]) -> Figures:
    """The whole process, with empty caches for coracle and the driver, and then with those."""
    figures = {}
    with tempfile.TemporaryDirectory() as caches:
        for state in ["cold", "warm"]:
            started = time.perf_counter()
            names = ["CORACLE_CACHE", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"]
            output(command, **dict.fromkeys(names, caches))
            figures[f"first token, {state}, ms"] = 1e3 * (time.perf_counter() - started)
    return figures


def pytorch_prefill(folder: str, expected: str) -> partial[Figures]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=CHECKED_TOKENS, do_sample=False)
    if tokenizer.decode(reply[0, -CHECKED_TOKENS:]).strip() != expected:
        raise SystemExit("PyTorch continues the prompt differently")

    def measure(count: int) -> Figures:
        rates = []
        with torch.inference_mode():
            for _ in range(REPEATS):
                started = time.perf_counter()
                model(torch.arange(100, 100 + count)[None], logits_to_keep=1).logits.argmax().item()
                rates.append(count / (time.perf_counter() - started))
        return {"prefill_tokens_per_s": sorted(rates)[REPEATS // 2]}

    return partial(measure, LENGTHS["cpu"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a heading, such as q4_0")
    options = parser.parse_args()
    binary, rounds = options.coracle, options.rounds

    folder = output([binary, "download", MODEL]).strip()
    converter = str(Path(__file__).parent.parent / "tests/python/to_gguf.py")
    with tempfile.TemporaryDirectory() as scratch:
        whole = f"{scratch}/whole.gguf"
        cases = [("f16", "gpu"), ("q4_0", "gpu"), ("q8_0", "cpu"), ("f32", "cpu")]
        for kind, device in cases:
            if options.only not in (heading := f"SmolLM2-135M in {kind} on the {device}"):
                continue
            print(f"\n{heading}")
            model = f"{scratch}/{kind}.gguf"
            if not Path(whole).exists():
                output([sys.executable, converter, folder, whole])
            output(["llama-quantize", whole, model, kind])
            text = check_agreement(binary, model, device)
            peer = {"llama.cpp": partial(llama_bench, model, device)}
            if kind == "f32":
                peer = {"PyTorch": pytorch_prefill(folder, text)}
            compare({"coracle": partial(coracle_bench, binary, model, device), **peer}, rounds)
            if kind == "q4_0":
                commands = completions(binary, model, device, 1)
                compare({name: partial(first_token, it) for name, it in commands.items()}, rounds)


if __name__ == "__main__":
    main()
