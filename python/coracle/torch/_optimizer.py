"""Follows a PyTorch optimizer with one of ours: its groups, its settings and its state."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from ..errors import UnsupportedError
from ._behind import as_it_is
from ._exchange import memory_of, read
from ._weights import Watch, Weight, Weights

_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def check_kind(optimizer: torch.optim.Optimizer) -> None:
    # A subclass is known if it takes the steps of its parent.
    if not any(type(optimizer).step is it.step for it in _KNOWN):
        name = type(optimizer).__name__
        raise UnsupportedError(f"coracle follows SGD, Adam and AdamW, but not {name}", (name,))


def _settings(group: dict[str, Any]) -> tuple[Any, ...]:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    if "nesterov" in group:
        return lr, float(group["momentum"]), group["dampening"], decay, group["nesterov"]
    betas = tuple(map(float, group["betas"]))
    return lr, betas, group["eps"], decay, group["amsgrad"], group["decoupled_weight_decay"]


def _rule(settings: tuple[Any, ...]) -> _native.Rule:
    is_adam = isinstance(settings[1], tuple)
    return _native.Rule.adam(*settings) if is_adam else _native.Rule.sgd(*settings)


def _identities(groups: Sequence[dict[str, Any]]) -> list[object]:
    return [(it["maximize"], list(map(id, it["params"]))) for it in groups]


class Follower:
    """Our optimizer for the parameters that the user's has now."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        weights: Weights,
        before: "Follower | None",
    ) -> None:
        self._optimizer = optimizer
        self._weights = weights
        self._state, self._state_len = optimizer.state, len(optimizer.state)
        self._groups = [list(it["params"]) for it in optimizer.param_groups]
        self._settings = [_settings(it) for it in optimizer.param_groups]
        self.parameters = [it for group in self._groups for it in group]
        self._identities = _identities(optimizer.param_groups)
        self._watch = Watch(self.parameters, weights)
        self.held = self._watch.held
        _check_parameters(self.parameters, self.held)

        everything = dict([*model.named_parameters(), *model.named_buffers()])
        cells = {name: weights.of(it).cell for name, it in everything.items()}
        # Our optimizer has no empty group.
        self._numbers = [at for at, group in enumerate(self._groups) if group]
        groups = [
            ([weights.of(it).cell for it in self._groups[at]], _rule(self._settings[at]))
            for at in self._numbers
        ]
        learnt = before._learnt() if before and before._has_same_state() else {}
        states = [learnt.get(id(it)) or self._from_host(it) for it in self.parameters]
        self.trainer = _native.Trainer(cells, groups, states)
        if _native.place()[0] > 0:
            # They are those of rank 0 now.
            for host in everything.values():
                weights.of(host).go_ahead()

    def _has_same_state(self) -> bool:
        """`load_state_dict` replaces the state, and a user may clear it."""
        return self._optimizer.state is self._state and len(self._state) >= self._state_len

    def _learnt(self) -> dict[int, Any]:
        all_states = zip(self.parameters, self.held, self.trainer.states(), strict=True)
        return {id(host): state for host, weight, state in all_states if weight.fits(host)}

    def _from_host(self, parameter: torch.Tensor) -> Any:
        state = dict(self._optimizer.state.get(parameter, {}))
        # SGD does not count, and only its first step differs from the others.
        steps = int(state.pop("step", 1))
        wide = torch.promote_types(parameter.dtype, torch.float32)
        tensors = {
            name: memory_of(it.to(wide)).copy(self._weights.device)
            for name, it in state.items()
            if it is not None
        }
        return (steps, tensors) if tensors and steps else (0, {})

    def follow(self) -> bool:
        """Takes the settings of now. It is false if the optimizer has other parameters or state."""
        groups = self._optimizer.param_groups
        if self._optimizer._optimizer_step_pre_hooks or self._optimizer._optimizer_step_post_hooks:
            what = "hooks on the optimizer's step"
            raise UnsupportedError(f"coracle does not run {what}", (what,))
        if (
            _identities(groups) != self._identities
            or not self._has_same_state()
            or not self._watch.refresh()
        ):
            return False
        for number, at in enumerate(self._numbers):
            settings = _settings(groups[at])
            if settings != self._settings[at]:
                self.trainer.set_rule(number, _rule(settings))
                self._settings[at] = settings
        return True

    def maximized(self) -> list[_native.Cell]:
        groups = self._optimizer.param_groups
        chosen = [it for group in groups if group["maximize"] for it in group["params"]]
        return [self._weights.of(it).cell for it in chosen]

    def copy_to_host(self) -> None:
        if not self._has_same_state():
            return
        for parameter, (steps, tensors) in zip(self.parameters, self.trainer.states(), strict=True):
            if tensors:
                state = {name: read(it).to(parameter.dtype) for name, it in tensors.items()}
                counted = {"step": torch.tensor(float(steps))} if "exp_avg" in state else {}
                self._state[parameter] = counted | state
        self._state_len = len(self._state)


def _check_parameters(parameters: Sequence[torch.Tensor], held: Sequence[Weight]) -> None:
    if not all(it.is_parameter for it in held):
        raise UnsupportedError("the optimizer has a tensor that is no torch.nn.Parameter of floats")
    with as_it_is():
        places = [it.data_ptr() for it in parameters if it.numel()]
    if len(set(places)) < len(places):
        raise UnsupportedError(
            "two parameters share their memory; use one Parameter in both places"
        )
