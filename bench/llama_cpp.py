"""Times SmolLM2-135M on coracle and on llama.cpp, from the same GGUF files, and on the CPU on
PyTorch too. All must continue a prompt with the same text.

It needs llama.cpp's programs on the PATH, and the Python packages gguf, torch and transformers. On
the CPU the peer is a llama-bench that was built for this processor.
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
from typing import NamedTuple

import torch
from figures import Figures, compare, coracle
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, CHECKED_TOKENS, REPEATS = "one, two, three, four, five, six,", 6, 3


class Case(NamedTuple):
    kind: str
    device: str
    prompt: int = 128
    reply: int = 32

    @property
    def repeats(self) -> int:
        return REPEATS if self.prompt < 1000 else 1


CASES = [
    *(Case(kind, "gpu", 32, 8) for kind in ["f16", "q4_0"]),
    *(Case(kind, "cpu", prompt) for prompt in [128, 6000] for kind in ["q8_0", "q4_0", "Q4_K_M"]),
    Case("f32", "cpu"),
]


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


def llama_bench(program: str, model: str, case: Case) -> Figures:
    def rate(flags: str) -> float:
        command = [program, "-m", model, "-o", "json", "-r", str(case.repeats), *flags.split()]
        (row,) = json.loads(output([*command, *placement(case.device)]))
        if case.device == "gpu" and not ("Vulkan" in row["backends"] and row["gpu_info"]):
            raise SystemExit("llama.cpp did not run on a Vulkan adapter")
        return float(row["avg_ts"])

    return {
        "prefill_tokens_per_s": rate(f"-p {case.prompt} -n 0"),
        "decode_tokens_per_s": rate(f"-p 0 -n {case.reply} -d {case.prompt}"),
    }


def coracle_bench(binary: str, model: str, case: Case) -> Figures:
    flags = f"--device {case.device} --repeats {case.repeats}"
    flags += f" --prompt-tokens {case.prompt} --decode-tokens {case.reply}"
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


def pytorch_prefill(folder: str, expected: str, tokens: int) -> partial[Figures]:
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

    return partial(measure, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument("--cpu-peer", required=True, help="a llama-bench for this processor")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a heading, such as q4_0")
    options = parser.parse_args()
    binary, rounds = options.coracle, options.rounds

    folder = output([binary, "download", MODEL]).strip()
    converter = str(Path(__file__).parent.parent / "tests/python/to_gguf.py")
    with tempfile.TemporaryDirectory() as scratch:
        whole = f"{scratch}/whole.gguf"
        for case in CASES:
            kind, device = case.kind, case.device
            heading = f"SmolLM2-135M in {kind} on the {device}, {case.prompt} tokens"
            if options.only not in heading:
                continue
            print(f"\n{heading}")
            model = f"{scratch}/{kind}.gguf"
            if not Path(whole).exists():
                output([sys.executable, converter, folder, whole])
            output(["llama-quantize", whole, model, kind])
            text = check_agreement(binary, model, device)
            program = options.cpu_peer if device == "cpu" else "llama-bench"
            peer = {"llama.cpp": partial(llama_bench, program, model, case)}
            if kind == "f32":
                peer = {"PyTorch": pytorch_prefill(folder, text, case.prompt)}
            compare({"coracle": partial(coracle_bench, binary, model, case), **peer}, rounds)
            if (kind, device) == ("q4_0", "gpu"):
                commands = completions(binary, model, device, 1)
                compare({name: partial(first_token, it) for name, it in commands.items()}, rounds)


if __name__ == "__main__":
    main()
