"""Runs every architecture on both devices, and prints the table of docs/pytorch-models.md."""

import sys

import coracle.torch as ct
import torch
from architectures import TIMM, TRANSFORMERS, build, distance

TOLERANCE = 1e-3


def count_hooks(model):
    return sum(len(it._forward_hooks) for it in model.modules())


def gap(model, device, args, kwargs):
    run, hooks = ct.inference_model(model, device), count_hooks(model)
    results = [run(*args, **kwargs) for _ in range(3)]
    # A model of transformers adds hooks to itself when it first gathers hidden states.
    assert run.compilations == 1 + (count_hooks(model) > hooks)
    # PyTorch runs last, since a model such as LeViT changes itself by filling a cache.
    with torch.no_grad():
        wanted = model(*args, **kwargs)
    return max(distance(it, wanted) for it in results)


def outcome(name, devices):
    """The distance from PyTorch on each device, or what coracle says that it lacks."""
    model, args, kwargs = build(name)
    try:
        return [gap(model, it, args, kwargs) for it in devices]
    except ct.UnsupportedError as error:
        assert error.missing
        return ", ".join(error.missing)


def gap_in_float64(name):
    """It tells a wrong op from a model that magnifies the rounding of float32."""
    model, args, kwargs = build(name)
    return gap(model.double(), "cpu", [it.double() for it in args], kwargs)


def row(name, result):
    if isinstance(result, str):
        return f"| {name} | refused: {result} | |"
    cells = [f"{it:.0e}" for it in result]
    if max(result) >= TOLERANCE:
        name += f" (beyond the limit; {gap_in_float64(name):.0e} in float64)"
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for name in sys.argv[1:] or [*TIMM, *TRANSFORMERS]:
        print(row(name, outcome(name, ["cpu", "gpu"])), flush=True)
