"""Tensors from Python's numbers and other libraries' arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from . import _ops, _tensor
from ._device import Device, device_of
from ._dtype import DType
from ._native import Memory

if TYPE_CHECKING:
    from ._tensor import Tensor

# NumPy's types that coracle lacks, each with one that holds all its values.
_WIDER = {"int8": np.int32, "int16": np.int32, "uint16": np.int32}


def tensor(
    data: Any,
    dtype: DType | None = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Copies a number, nested lists, or an array of NumPy or of any library with DLPack.

    As in PyTorch, Python's floats give float32 and its integers int64, and an array keeps its type.
    """
    dtype = None if dtype is None else DType(dtype)
    if isinstance(data, _tensor.Tensor):
        made = data.detach().clone() if device is None else data.detach().clone().to(device)
    elif hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        made = from_dlpack(data, device)
    else:
        made = from_dlpack(_array(data, dtype), device)
    return (made if dtype is None else made.to(dtype)).requires_grad_(requires_grad)


def _array(data: Any, dtype: DType | None) -> np.ndarray[Any, Any]:
    array = np.asarray(data)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"a tensor holds numbers, not {array.dtype}")
    wanted: Any = _WIDER.get(array.dtype.name, array.dtype.name)
    if dtype is not None:
        # Casting here spares a GPU without float64 from ever holding one.
        wanted = "float32" if dtype == DType.bfloat16 else dtype.name
        array = np.asarray(data, dtype=wanted)
    elif not isinstance(data, np.ndarray | np.generic):
        wanted = {"f": np.float32, "c": np.complex64}.get(array.dtype.kind, wanted)
    return np.require(array, dtype=wanted, requirements=["C", "A", "W"])


def from_dlpack(array: Any, device: Device | str | None = None) -> Tensor:
    """Copies an array on the host, of any library with DLPack."""
    return Memory(array).copy(device_of(device))


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """From `start` up to `end`, or from 0 up to the only number. Integers give int32 or int64."""
    start, end = (0, start) if end is None else (start, end)
    made = _ops.arange(start, end, step, device=device)
    if dtype == DType.float64:
        made = _ops.arange(len(made), device=device).to(dtype) * step + start
    return (made if dtype is None else made.to(dtype)).requires_grad_(requires_grad)
