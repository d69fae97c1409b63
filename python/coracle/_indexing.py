"""Indexing by lists, masks and several tensors at once, by PyTorch's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np

from . import _create, _ops, _tensor
from ._dtype import DType
from .errors import OutOfRangeError

if TYPE_CHECKING:
    from ._tensor import Tensor

Index: TypeAlias = "SupportsIndex | slice | EllipsisType | Tensor | Sequence[Any] | None"
Key: TypeAlias = "Index | tuple[Index, ...]"


def pick(x: Tensor, key: Key) -> Tensor:
    """`x[key]`"""
    parts = [_as_tensor(it, x) for it in (key if isinstance(key, tuple) else (key,))]
    if not any(isinstance(it, _tensor.Tensor) for it in parts):
        return x._index(parts)
    # Numbers and slices are applied first. `lists` then has an entry for each dimension.
    basic: list[Index] = []
    lists: list[Tensor | None] = []
    masks: list[tuple[int, Tensor]] = []
    for part in parts:
        if isinstance(part, _tensor.Tensor):
            basic += [slice(None)] * _dimensions(part)
            if part.dtype == DType.bool:
                masks.append((len(lists), part))
            lists += part.nonzero().unbind(1) if part.dtype == DType.bool else [part]
            continue
        basic.append(part)
        if part is ...:
            lists += [None] * (x.ndim - sum(map(_dimensions, parts)))
        elif part is None or isinstance(part, slice):
            lists.append(None)
    view = x._index(basic)
    for at, mask in masks:
        if view.shape[at : at + mask.ndim] != mask.shape or not mask.ndim:
            raise OutOfRangeError(f"a mask of shape {mask.shape} does not fit shape {x.shape}")
    return gather(view, lists)


def gives_view(key: Key) -> bool:
    """Whether PyTorch's `x[key]` would share the memory of `x`."""
    parts = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(it, Sequence | np.ndarray | _tensor.Tensor) for it in parts)


def _as_tensor(part: Any, x: Tensor) -> Any:
    if not isinstance(part, list | tuple | range | np.ndarray):
        return part
    listed = np.asarray(part)
    return _create.tensor(listed if listed.size else listed.astype(np.int64), device=x.device)


def _dimensions(part: Index) -> int:
    """How many of the tensor's dimensions it names."""
    if isinstance(part, _tensor.Tensor) and part.dtype == DType.bool:
        return part.ndim
    return int(part is not None and part is not ...)


def gather(x: Tensor, lists: Sequence[Tensor | None]) -> Tensor:
    """Indexes each dimension by its tensor of integers, and keeps those that have none."""
    given = {axis: it for axis, it in enumerate(lists) if it is not None}
    axes = list(given)
    flat = given[axes[0]]
    if len(axes) > 1:
        flat = _ops.zeros((), dtype=DType.int32, device=x.device)
        for axis, positions in given.items():
            # The lookup counts negative positions from the end, and refuses those out of range.
            checked = _ops.arange(x.shape[axis], device=x.device)._index([positions])
            flat = flat * x.shape[axis] + checked
    # The new dimensions stand where the indexed ones did, or first if those are apart.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    joined = x.movedim(axes, range(start, start + len(axes))).flatten(start, start + len(axes) - 1)
    return joined._index([slice(None)] * start + [flat])


def positions_of(x: Tensor) -> Tensor:
    """The place of each element in row-major order."""
    return _ops.arange(math.prod(x.shape), device=x.device).reshape(x.shape)


def put(x: Tensor, positions: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with other values at some of its `positions_of`."""
    while values.ndim > positions.ndim and values.shape[0] == 1:
        values = values.squeeze(0)
    spread = values.to(x.dtype).expand(positions.shape).flatten()
    flat = x.flatten().index_put([positions.flatten()], spread, accumulate=accumulate)
    return flat.reshape(x.shape)
