"""Runs every architecture on both devices, and prints the table of docs/pytorch-models.md."""

import sys

import coracle.torch as ct
import torch
from architectures import TIMM, TRANSFORMERS, build, distance

TOLERANCE = 1e-3


def outcome(name, devices):
    """The distance from PyTorch on each device, or what coracle says that it lacks."""
    model, args, kwargs = build(name)
    with torch.no_grad():
        wanted = model(*args, **kwargs)
    try:
        return [distance(ct.inference_model(model, it)(*args, **kwargs), wanted) for it in devices]
    except ct.UnsupportedError as error:
        assert error.missing
        return ", ".join(error.missing)


def row(name, result):
    cells = (
        f"refused: {result} |"
        if isinstance(result, str)
        else " | ".join(f"{it:.0e}" for it in result)
    )
    return f"| {name} | {cells} |"


if __name__ == "__main__":
    for name in sys.argv[1:] or [*TIMM, *TRANSFORMERS]:
        print(row(name, outcome(name, ["cpu", "gpu"])), flush=True)
