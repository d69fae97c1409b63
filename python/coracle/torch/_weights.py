"""A model's parameters and buffers on the device, and how it learns that they have changed."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._device import Device
from ._exchange import memory_of, write

_version = operator.attrgetter("_version")


class Weight:
    """A cell that starts as a view of a PyTorch tensor. It does not keep that tensor alive."""

    def __init__(self, host: torch.Tensor, device: Device, may_train: bool) -> None:
        self._device = device
        self._form = _form(host)
        self._note(host)
        is_parameter = may_train and isinstance(host, torch.nn.Parameter)
        self.is_parameter = is_parameter and (host.is_floating_point() or host.is_complex())
        self.cell = _native.Cell(self.memory.tensor(device), self.is_parameter)
        # The device may have a newer value than the host.
        self.is_ahead = False

    def _note(self, host: torch.Tensor) -> None:
        self.memory = memory_of(host)
        self._place, self._contents = _place(host), _native.samples([self.memory])

    def fits(self, host: torch.Tensor) -> bool:
        return self._form == _form(host)

    def has_changed(self, host: torch.Tensor) -> bool:
        # Memory that has moved may be gone, so it is sampled only if it has not.
        return self._place != _place(host) or self._contents != _native.samples([self.memory])

    def copy_to_device(self, host: torch.Tensor) -> None:
        self._note(host)
        self.cell.set(self.memory.tensor(self._device))
        self.is_ahead = False

    def copy_to_host(self, host: torch.Tensor) -> None:
        if self.is_ahead and not self.has_changed(host):
            write(host, self.cell.get())
            self._note(host)


def _form(host: torch.Tensor) -> tuple[object, ...]:
    return host.shape, host.dtype


def _place(host: torch.Tensor) -> tuple[object, ...]:
    return None if host.is_inference() else host._version, host.data_ptr(), host.stride()


class Weights:
    """One `Weight` for each tensor, so that tied ones stay tied and all shapes share them."""

    def __init__(self, device: Device, may_train: bool = False) -> None:
        self.device = device
        self._may_train = may_train
        self._all: Any = WeakIdKeyDictionary()

    def of(self, host: torch.Tensor) -> Weight:
        """It is read again if the host has changed it."""
        weight: Weight | None = self._all.get(host)
        if weight is None or not weight.fits(host):
            weight = self._all[host] = Weight(host, self.device, self._may_train)
        elif weight.has_changed(host):
            weight.copy_to_device(host)
        return weight

    def items(self) -> list[tuple[torch.Tensor, Weight]]:
        return [it for it in self._all.items() if it[1].fits(it[0])]


class Watch:
    """Keeps some weights up to date. Every call asks it, so it looks at all of them at once."""

    def __init__(self, hosts: Iterable[torch.Tensor], weights: Weights) -> None:
        self._weights = weights
        self._hosts = list(hosts)
        self._counted = [it for it in self._hosts if not it.is_inference()]
        self.held = [weights.of(it) for it in self._hosts]
        self._note()

    def _places(self) -> tuple[list[int], list[int]]:
        return list(map(_version, self._counted)), list(map(torch.Tensor.data_ptr, self._hosts))

    def _note(self) -> None:
        self._memories = [it.memory for it in self.held]
        self._before, self._contents = self._places(), _native.samples(self._memories)

    def refresh(self) -> bool:
        """Reads again what has changed. It is false if a tensor has another shape or dtype now."""
        if self._before == self._places() and self._contents == _native.samples(self._memories):
            return True
        is_same = self.held == [self._weights.of(it) for it in self._hosts]
        if is_same:
            self._note()
        return is_same
