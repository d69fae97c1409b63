"""Times large products, attention and training steps beside PyTorch on a real GPU.

The models have random weights in the shapes of Llama 3.2 1B and ResNet-18, so nothing is
downloaded. It needs torch for that GPU, with transformers, peft and timm. PyTorch runs eagerly, and
its f32 product does not use TF32.
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from figures import Figures, compare
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from timm.models import save_for_hf
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import LlamaConfig, LlamaForCausalLM

UNTIMED_RUNS, TIMED_RUNS = 20, 10
Work = Callable[[], torch.Tensor]


class Sizes(NamedTuple):
    side: int
    layers: int
    width: int
    vocabulary: int
    tokens: int
    images: int
    pixels: int


FULL = Sizes(
    side=4096, layers=16, width=2048, vocabulary=128_256, tokens=512, images=64, pixels=224
)
SMALL = Sizes(side=128, layers=1, width=128, vocabulary=256, tokens=16, images=4, pixels=64)


def make_inputs(sizes: Sizes) -> dict[str, torch.Tensor]:
    return {
        "singles": torch.randn(sizes.side, sizes.side),
        "halves": torch.randn(sizes.side, sizes.side).half(),
        "heads": torch.randn(1, 32, sizes.side, 128).half(),
        "tokens": torch.randint(sizes.vocabulary, (4, sizes.tokens)),
        "images": torch.randn(sizes.images, 3, sizes.pixels, sizes.pixels),
        "classes": torch.randint(1000, (sizes.images,)),
    }


def make_llama(sizes: Sizes) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).bfloat16()


def training(loss_of: Work, optimizer: torch.optim.Optimizer, device: str) -> Work:
    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def their_work(sizes: Sizes, folder: Path, device: str) -> dict[str, Work]:
    """It also saves the inputs and the models, for coracle."""
    inputs, llama, resnet = make_inputs(sizes), make_llama(sizes), timm.create_model("resnet18")
    save_file(inputs, folder / "inputs.safetensors")
    llama.save_pretrained(folder / "llama")
    save_for_hf(resnet, str(folder / "resnet"), safe_serialization=True)

    singles, halves, heads, tokens, images, classes = (it.to(device) for it in inputs.values())
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    tuned, resnet = get_peft_model(llama, adapter).to(device), resnet.to(device)
    adam = torch.optim.AdamW([it for it in tuned.parameters() if it.requires_grad], 1e-4)
    sgd = torch.optim.SGD(resnet.parameters(), 0.01, momentum=0.9)

    def lora_loss() -> torch.Tensor:
        return cross_entropy(tuned(tokens).logits.flatten(0, 1), tokens.flatten())

    return {
        "f32 product": lambda: singles @ singles.T,
        "f16 product": lambda: halves @ halves.T,
        "attention": lambda: scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        "LoRA step": training(lora_loss, adam, device),
        "ResNet-18 step": training(lambda: cross_entropy(resnet(images), classes), sgd, device),
    }


def seconds(work: Work, runs: int) -> float:
    started = time.perf_counter()
    for _ in range(runs):
        result = work()
    result.flatten()[0].item()
    return (time.perf_counter() - started) / runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle-large")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="it runs if this is a part of its heading")
    parser.add_argument("--small", action="store_true", help="try the script, on the CPU")
    options = parser.parse_args()
    if options.only not in (heading := "large work beside PyTorch"):
        return
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if not (gpu or options.small):
        print(f"\nThis PyTorch cannot use the GPU, so the {heading} is left out.")
        return
    device = gpu.type if gpu and not options.small else "cpu"

    with tempfile.TemporaryDirectory() as folder:
        all_work = their_work(SMALL if options.small else FULL, Path(folder), device)
        firsts = {name: work().float().abs().mean().item() for name, work in all_work.items()}

        def ours() -> Figures:
            command = [options.coracle, "cpu" if options.small else "gpu", folder]
            results = json.loads(subprocess.check_output(command))
            for name, (_, first) in results.items():
                if not math.isclose(first, firsts[name], rel_tol=0.02):
                    raise SystemExit(f"{name}: coracle gives {first}, and PyTorch {firsts[name]}")
            return {f"{name}, a second": 1 / it for name, (it, _) in results.items()}

        def theirs() -> Figures:
            for work in all_work.values():
                seconds(work, UNTIMED_RUNS)
            return {f"{key}, a second": 1 / seconds(it, TIMED_RUNS) for key, it in all_work.items()}

        print(f"\n{heading} {torch.__version__}, on {device}")
        compare({"coracle": ours, "PyTorch": theirs}, options.rounds)


if __name__ == "__main__":
    main()
