"""What `torch.export` would lose of a model's Python: it is written out as ops, or noted."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedError

_DATA = vars(torch._C.TensorBase)["data"]


class Faithful(TorchFunctionMode):
    """An exported graph forgets where no gradient flows, and what is assigned to `.data`."""

    def __init__(self, gradient_gaps: set[str]) -> None:
        super().__init__()
        self._gaps = gradient_gaps
        self._draws: list[torch.Tensor] = []
        # By their ids, which stay theirs while they are kept here.
        self.read: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name != "__get__" or isinstance(function(*args), torch.Tensor):
            leaves = torch.utils._pytree.tree_leaves((args, kwargs))
            self.read.update({id(it): it for it in leaves if isinstance(it, torch.Tensor)})
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            return _assign(*args)
        if name in ("lt", "__lt__") and self._is_never_below(*args):
            return False
        if first is not None and first.requires_grad:
            is_in_place = name == "__setitem__" or (name.endswith("_") and name[0] != "_")
            if name in ("detach_", "register_hook"):
                self._gaps.add(f"Tensor.{name}")
            elif is_in_place and not torch.is_grad_enabled():
                self._gaps.add(f"Tensor.{name} of a tensor with gradients, within no_grad")
        if not torch.is_grad_enabled() and name not in ("__get__", "__set__"):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, _cut, (args, kwargs))
        result = function(*args, **kwargs)
        if function is torch.rand and not result.ndim:
            self._draws.append(result)
        return result

    def _is_never_below(self, value: object, limit: object = None) -> bool:
        """LayerDrop branches on `torch.rand([]) < share` even where its share is 0."""
        is_drawn = any(value is it for it in self._draws)
        return is_drawn and isinstance(limit, int | float) and limit <= 0


def _cut(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _is_like(old: object, new: object) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    return (old.shape, old.dtype) == (new.shape, new.dtype)


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    if not _is_like(target, value):
        what = "an assignment to Tensor.data of another shape or dtype"
        raise UnsupportedError(f"the model uses what coracle lacks: {what}", (what,))
    target.detach().copy_(value.detach())


class Memory:
    """What the modules of a model hold, to learn what its forward assigns."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables: list[tuple[str, dict[str, Any], dict[str, Any], bool]] = [
            (f"{type(module).__name__}.", table, dict(table), table is module._buffers)
            for module in model.modules()
            for table in (vars(module), module._buffers)
        ]

    def _assigned(self) -> Iterator[tuple[str, Any, Any]]:
        for owner, table, before, _ in self._tables:
            for name, new in table.items():
                old = before.get(name)
                is_number = isinstance(new, int | float) and isinstance(old, int | float | None)
                if (is_number and new != old) or (isinstance(new, torch.Tensor) and new is not old):
                    yield owner + name, old, new

    def write_buffers(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Turns an assignment to a buffer into a change of it, which the results must not see."""
        changes: list[tuple[Any, str, Any, torch.Tensor]] = [
            (table, name, before[name], new.detach().clone())
            for _, table, before, are_buffers in self._tables
            for name, new in table.items()
            if are_buffers and new is not before.get(name) and _is_like(before.get(name), new)
        ]
        kept = [it.clone() if changes else it for it in results]
        for table, name, old, new in changes:
            table[name] = old.copy_(new)
        return kept

    def has_changed(self) -> bool:
        return any(self._assigned())

    def carried(self, read: dict[int, torch.Tensor]) -> list[str]:
        """The attributes that have changed and are no mere cache."""
        return [
            f"{name}, which forward changes at each call (a buffer of one shape can do that)"
            for name, old, new in self._assigned()
            if id(old) in read or not isinstance(new, torch.Tensor)
        ]


def generators() -> dict[str, object]:
    """The states of the generators whose draws a trace would take for constants."""
    _, keys, *place = np.random.get_state()
    return {"random": random.getstate(), "numpy.random": (np.asarray(keys).tobytes(), place)}
