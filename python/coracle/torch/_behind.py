"""Lets a PyTorch tensor fetch its trained value from the device when something uses it.

While it is behind, its class is a subclass of its own, which sees every function that takes it.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

# They do not depend on the values.
_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "element_size", "dtype"),
    *("device", "layout", "is_cpu", "is_cuda", "is_floating_point", "is_complex", "is_inference"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "__hash__"),
}

# For each tensor that is behind: its own class, and what writes its value to it.
_behind: Any = WeakIdKeyDictionary()

# Within it, a tensor that is behind stays so.
as_it_is = torch._C.DisableTorchFunctionSubclass


def fall_behind(tensor: torch.Tensor, fetch: Callable[[torch.Tensor], None]) -> None:
    own: Any = type(tensor)
    _behind[tensor] = own, fetch
    tensor.__class__ = _watching(own)


def forget(tensor: torch.Tensor) -> None:
    """Takes the value that it has for the right one."""
    if tensor in _behind:
        tensor.__class__ = _behind.pop(tensor)[0]


def catch_up(tensor: torch.Tensor) -> None:
    if tensor in _behind:
        with as_it_is():
            _behind[tensor][1](tensor)
        forget(tensor)


def _catch_up_all(values: object) -> None:
    torch.utils._pytree.tree_map_only(torch.Tensor, catch_up, values)


@functools.cache
def _watching(own: Any) -> Any:
    fetch_all = torch.compiler.disable(_catch_up_all)  # type: ignore[no-untyped-call]

    class Behind(own):  # type: ignore[misc]
        __slots__ = ()

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            is_property = function.__name__ in ("__get__", "__set__")
            if (function.__self__ if is_property else function).__name__ not in _OF_FORM:
                fetch_all((args, kwargs))
            with as_it_is():
                return function(*args, **kwargs or {})

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            catch_up(self)
            return copy.deepcopy(self, memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            catch_up(self)
            return self.__reduce_ex__(protocol)

    return Behind
