"""Times `coracle.torch`: its warm call beside Rust's, and whole models beside eager PyTorch."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable

import coracle.torch as ct
import timm
import torch
import transformers
from figures import compare

WIDTH = 16


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def warm_call(rust: str, device: str, depth: int, rounds: int) -> None:
    layers = [it for _ in range(depth) for it in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
    run, x = ct.inference_model(torch.nn.Sequential(*layers), device), torch.ones(1, WIDTH)
    key = f"a warm call of {depth} layers on {device}, microseconds"
    contenders = {
        "Python": lambda: {key: 1e6 * seconds(lambda: run(x), 500)},
        "Rust": lambda: {key: float(subprocess.check_output([rust, device, str(depth)]))},
    }
    compare(contenders, rounds)


def whole_model(name: str, model: torch.nn.Module, x: torch.Tensor, rounds: int) -> None:
    run, key = ct.inference_model(model.eval(), "cpu"), f"{name}, batch {len(x)}, examples a second"
    torch.testing.assert_close(run(x)[0], model(x)[0], rtol=1e-3, atol=1e-3)
    contenders = {
        "coracle": lambda: {key: len(x) / seconds(lambda: run(x), 7)},
        "eager PyTorch": lambda: {key: len(x) / seconds(lambda: model(x), 7)},
    }
    compare(contenders, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rust", default="target/release/coracle-warm-call")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="text that the work's name must hold")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.only in "bridge warm call":
        # 160 layers have as many tensors as ResNet-50.
        for device, depth in [("cpu", 2), ("cpu", 160), ("gpu", 2)]:
            warm_call(arguments.rust, device, depth, arguments.rounds)
    for batch in (1, 8):
        if arguments.only in "bridge ResNet-50":
            images = torch.randn(batch, 3, 224, 224)
            whole_model("ResNet-50", timm.create_model("resnet50"), images, arguments.rounds)
        if arguments.only in "bridge BERT":
            bert = transformers.BertModel(transformers.BertConfig())
            whole_model("BERT", bert, torch.randint(1000, (batch, 128)), arguments.rounds)


if __name__ == "__main__":
    main()
