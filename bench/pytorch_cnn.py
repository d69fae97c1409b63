"""Trains the Fashion-MNIST example's network with coracle and with PyTorch, on the same device."""

import argparse
import gzip
import re
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from figures import Figures, compare
from torch import nn

BATCH_SIZE = 64


def read_idx(path: Path, header_bytes: int) -> torch.Tensor:
    data = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, 16), (16, 32)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def pytorch(data: Path, steps: int, device: str, model: nn.Module | None = None) -> Figures:
    """Batches are cut straight from one tensor, which is faster than a DataLoader."""
    images = read_idx(data / "train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read_idx(data / "train-labels-idx1-ubyte.gz", 8).long()
    model = model or network().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batches = torch.randperm(len(labels))[: steps * BATCH_SIZE].reshape(steps, BATCH_SIZE)
    started = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        logits = model(images[batch].to(device) / 255)
        loss = nn.functional.cross_entropy(logits, labels[batch].to(device))
        torch.autograd.backward(loss)
        optimizer.step()
        loss.item()
    return {"images_per_s": steps * BATCH_SIZE / (time.perf_counter() - started)}


def example(binary: str, data: Path, steps: int, device: str) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command = [binary, "--data", str(data), "--out", out, "--device", device]
        output = subprocess.check_output([*command, "--steps", str(steps)], text=True)
    return {"images_per_s": float(re.findall(r"(\d+) images/s", output)[0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the gzipped IDX files")
    parser.add_argument("--example", default="target/release/examples/fashion_mnist")
    parser.add_argument("--cuda", action="store_true", help="use an NVIDIA GPU, not the CPU")
    parser.add_argument("--steps", type=int, default=200, help="at most one epoch")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    ours, theirs = ("gpu", "cuda") if options.cuda else ("cpu", "cpu")
    print("PyTorch", torch.__version__, "with", torch.get_num_threads(), "threads")
    pytorch(options.data, 10, theirs)
    compare(
        {
            "coracle": lambda: example(options.example, options.data, options.steps, ours),
            "PyTorch": lambda: pytorch(options.data, options.steps, theirs),
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
