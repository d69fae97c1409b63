"""What a trace of a model depends on besides its arguments and the values of its weights."""

from collections.abc import Hashable
from typing import Any

import torch

from .. import _native

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Layout:
    """The modules of a model with their attributes, such as `training`, and their hooks."""

    def __init__(self, model: torch.nn.Module) -> None:
        attributes = [vars(it) for it in model.modules()]
        tables = [it[name] for it in attributes for name in _TABLES if isinstance(it[name], dict)]
        self._dicts: list[dict[Any, Any]] = attributes + tables
        self._values = [value for table in self._dicts for value in table.values()]
        self._key = _identity(attributes)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        """Equal ones have the same programs, as after `eval` and `train` again."""
        return isinstance(other, Layout) and (self._hash, self._key) == (other._hash, other._key)

    def __hash__(self) -> int:
        return self._hash

    def is_current(self) -> bool:
        return _native.still_hold(self._dicts, self._values)


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def _identity(value: object, within: tuple[int, ...] = ()) -> Hashable:
    """Containers count by what they hold, since tracing puts copies in their places."""
    if isinstance(value, _PLAIN):
        return type(value).__name__, value
    if id(value) in within:
        return within.index(id(value))
    if isinstance(value, list | tuple | set):
        return tuple(_identity(it, (*within, id(value))) for it in value)
    if isinstance(value, dict):
        return frozenset((name, _identity(it, (*within, id(value)))) for name, it in value.items())
    return _Same(value)
