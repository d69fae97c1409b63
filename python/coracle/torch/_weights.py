"""A model's parameters and buffers on the device, and how it learns that they have changed."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._device import Device
from ._behind import as_it_is, catch_up, fall_behind, forget
from ._exchange import memory_of, write

_version = operator.attrgetter("_version")


class Weight:
    """A cell that starts as a view of a PyTorch tensor. It does not keep that tensor alive."""

    def __init__(self, host: torch.Tensor, device: Device, may_train: bool) -> None:
        self._host = weakref.ref(host)
        self._device = device
        self._form = _form(host)
        self._note(host)
        is_parameter = may_train and isinstance(host, torch.nn.Parameter)
        self.is_parameter = is_parameter and (host.is_floating_point() or host.is_complex())
        self.cell = _native.Cell(self.memory.tensor(device), self.is_parameter)
        # The device has a newer value than the host.
        self.is_ahead = False

    def _note(self, host: torch.Tensor) -> None:
        self.memory = memory_of(host)
        self._version, self._place = _version_of(host), _place(host)
        self._contents = _native.samples([self.memory])

    def fits(self, host: torch.Tensor) -> bool:
        return self._form == _form(host)

    def has_changed(self, host: torch.Tensor) -> bool:
        with as_it_is():
            # A host that is behind catches up before it changes, and may share its version.
            is_newer = not self.is_ahead and self._version != _version_of(host)
            # Memory that has moved may be gone, so it is sampled only if it has not.
            has_moved = self._place != _place(host)
        return is_newer or has_moved or self._contents != _native.samples([self.memory])

    def copy_to_device(self, host: torch.Tensor) -> None:
        forget(host)
        self._note(host)
        self.cell.set(self.memory.tensor(self._device))
        self.is_ahead = False

    def go_ahead(self) -> None:
        """The device has changed it."""
        if not self.is_ahead and (host := self._host()) is not None:
            self.is_ahead = True
            # Its copies on other devices are out of date too.
            torch.autograd.graph.increment_version(host)
            fall_behind(host, self._copy_to_host)

    def _copy_to_host(self, host: torch.Tensor) -> None:
        if not self.has_changed(host):
            write(host, self.cell.get())
            self._note(host)
        self.is_ahead = False


def _form(host: torch.Tensor) -> tuple[object, ...]:
    return host.shape, host.dtype


def _place(host: torch.Tensor) -> tuple[object, ...]:
    return host.data_ptr(), host.stride()


def _version_of(host: torch.Tensor) -> int | None:
    return None if host.is_inference() else host._version


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """PyTorch's fused optimizers leave the versions of their parameters as they were."""
    fused = [it for group in optimizer.param_groups if group.get("fused") for it in group["params"]]
    torch.autograd.graph.increment_version([it for it in fused if it.grad is not None])


register_optimizer_step_post_hook(_count_fused_step)


class Weights:
    """One `Weight` for each tensor, so that tied ones stay tied and all shapes share them."""

    def __init__(self, device: Device, may_train: bool = False) -> None:
        self.device = device
        self._may_train = may_train
        self._all: Any = WeakIdKeyDictionary()

    def of(self, host: torch.Tensor) -> Weight:
        """It is read again if the host has changed it."""
        weight: Weight | None = self._all.get(host)
        if weight is None or not weight.is_ahead:
            catch_up(host)
        if weight is None or not weight.fits(host):
            weight = self._all[host] = Weight(host, self.device, self._may_train)
        elif weight.has_changed(host):
            weight.copy_to_device(host)
        return weight

    def doubt(self, host: torch.Tensor) -> None:
        """It is read again at its next use."""
        self._all.pop(host, None)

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
        with as_it_is():
            versions = list(map(_version, self._counted))
            return versions, list(map(torch.Tensor.data_ptr, self._hosts))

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
