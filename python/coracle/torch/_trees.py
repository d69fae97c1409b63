"""Takes the tensors out of any arguments or results, and puts others in their places.

It is built on pickle, which knows dataclasses, named tuples and transformers' caches alike. The
bytes never leave the process.
"""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..errors import UnsupportedError

_KEPT = (type, types.FunctionType)


class Structure(NamedTuple):
    """All of a value but its tensors. Equal ones stand for values that differ only in those."""

    pickled: bytes
    # Classes and functions, which may have no name that pickle could find them by.
    kept: tuple[object, ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        return _Filler(self, tensors).load()


class _Taker(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.kept: list[object] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, torch.Tensor):
            place = self._places.setdefault(id(value), len(self.tensors))
            self.tensors[place : place + 1] = [value]
            return place
        if isinstance(value, _KEPT) or type(value) is object:
            self.kept.append(value)
            return -len(self.kept)
        # A tokenizer leaves its notes on each text in its batch, and no model reads them.
        if type(value).__module__ == "tokenizers":
            self.kept.append(None)
            return -len(self.kept)
        return None


class _Filler(pickle.Unpickler):
    def __init__(self, structure: Structure, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self._values = [*tensors, *reversed(structure.kept)]

    def persistent_load(self, place: int) -> object:
        return self._values[place]


def flatten(value: object) -> tuple[list[torch.Tensor], Structure]:
    """Each of its tensors once, and the rest of it."""
    file = io.BytesIO()
    taker = _Taker(file)
    try:
        taker.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        message = f"a model's arguments and results must be tensors or data around them: {error}"
        raise UnsupportedError(message) from error
    return taker.tensors, Structure(file.getvalue(), tuple(taker.kept))


def overwrite(target: Any, source: Any) -> None:
    """Makes a list, a dict or an object like another of its type."""
    if isinstance(target, tuple):
        for part, new in zip(target, source, strict=True):
            overwrite(part, new)
    elif isinstance(target, list):
        target[:] = source
    elif isinstance(target, dict):
        target.clear()
        target.update(source)
    elif hasattr(target, "__dict__") and not isinstance(target, (torch.Tensor, *_KEPT)):
        overwrite(vars(target), vars(source))
