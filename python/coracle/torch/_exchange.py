"""Tensors between PyTorch and coracle."""

import torch

from .. import _native
from .._device import Device
from .._dtype import DType
from .._tensor import Tensor
from ..errors import InvalidArgumentError, UnsupportedError

DTYPES: dict[torch.dtype, DType] = {getattr(torch, it.name): it for it in DType}


def memory_of(tensor: torch.Tensor) -> _native.Memory:
    if not tensor.is_cpu:
        raise InvalidArgumentError(
            f"a tensor is on {tensor.device}; keep the model and its inputs on PyTorch's CPU, "
            "and coracle moves what it needs"
        )
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        kind = str(tensor.layout if tensor.dtype in DTYPES else tensor.dtype)
        raise UnsupportedError(f"coracle has no tensors of {kind}", (kind,))
    return _native.Memory(tensor.detach().resolve_conj().resolve_neg())


def borrow(tensor: torch.Tensor, device: Device) -> Tensor:
    """It reads PyTorch's memory in place, so that must not change while it is in use."""
    return memory_of(tensor).tensor(device)


def read(tensor: Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.utils.dlpack.from_dlpack(_native.to_capsule(tensor, False))
    return result


def write(target: torch.Tensor, value: Tensor) -> None:
    # A tensor that was made in inference mode can be changed only there.
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(read(value))
