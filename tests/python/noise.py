"""Numbers that follow from a name, as in tests/src/array.rs, so that records need not hold them."""

import math
from collections.abc import Sequence

import torch


def noise(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Multiples of 1/128 in [-1, 1)."""
    state = 0
    for byte in name.encode():
        state = (state * 31 + byte) % 2**32
    values = []
    for _ in range(math.prod(shape)):
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            bits = (bits ^ bits >> shift) * factor % 2**64
        values.append(bits % 256 / 128 - 1)
    return torch.tensor(values).reshape(tuple(shape))
