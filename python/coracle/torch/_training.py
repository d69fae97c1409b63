"""`training_model`"""

import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _native, distributed
from .._autograd import set_grad_enabled
from .._device import Device
from .._tensor import Tensor
from ..errors import InvalidArgumentError
from ._behind import as_it_is, catch_up
from ._capture import Graph, capture
from ._optimizer import Follower, check_kind
from ._program import Program, Wrapper, open_device, seed_for
from ._trees import Structure
from ._weights import Weight, Weights

_requires_grad = operator.attrgetter("requires_grad")


class _Loss(torch.nn.Module):
    """A model that returns its loss alone, so that nothing else is read back."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = self.model(*args, **kwargs)
        loss = (
            result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = (
                f"shape {tuple(loss.shape)}"
                if isinstance(loss, torch.Tensor)
                else type(loss).__name__
            )
            raise InvalidArgumentError(
                f"the model's forward must return one number, its loss, alone or as `.loss`, and "
                f"it gives {given}; pass its labels, or wrap it in a module that has the loss"
            )
        return loss


class _Backward(Program):
    """The forward and the backward pass. The weights that the model changes stay on the device."""

    def __init__(self, graph: Graph, weights: Weights, share: float) -> None:
        super().__init__(graph, weights)
        self._share = share
        self.accumulating = _native.Compiled(self.cells, self.device)
        self.stepping = _native.Compiled(self.cells, self.device)
        self.changing = [it for at, it in self.weights.items() if at in graph.changes]
        self.changed_inputs = [
            at - len(graph.weights) for at in graph.changes if at not in self.weights
        ]

    def backward(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs, changes = self.trace(inputs), self.graph.changes
        loss = outputs[len(changes)]
        (loss if self._share == 1 else loss * self._share).backward()
        for at, value in zip(changes, outputs, strict=False):
            if at in self.weights:
                self.weights[at].cell.set(value)
        kept = [it for at, it in zip(changes, outputs, strict=False) if at not in self.weights]
        return kept + outputs[len(changes) :]


class TrainingModel(Wrapper[_Backward]):
    """Called like its model. It takes a training step, and returns the loss.

    The trained weights are on the device. Each comes back to the model when something uses it.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        weights: Weights,
        accumulation_steps: int,
        max_grad_norm: float | None,
        max_grad_value: float | None,
    ) -> None:
        super().__init__(model, weights)
        self.optimizer = optimizer
        self._accumulation_steps = accumulation_steps
        self._max_grad_norm, self._max_grad_value = max_grad_norm, max_grad_value
        self._accumulated = 0
        self._rank, self._is_alone = distributed.rank(), distributed.size() == 1
        self._follower = Follower(model, optimizer, weights, None)
        self._trained: list[bool] = []
        self._updated: list[Weight] = []
        copy_state = weakref.WeakMethod(self.copy_optimizer_to_host)
        optimizer.register_state_dict_pre_hook(lambda _: (copy := copy_state()) and copy())

    def _compile(self, inputs: Sequence[torch.Tensor], arguments: Structure) -> _Backward:
        with torch.enable_grad():
            graph = capture(_Loss(self.model), [it.detach() for it in inputs], arguments)
        graph.check(with_gradients=True)
        program = _Backward(graph, self._weights, 1 / self._accumulation_steps)
        self._freeze()
        return program

    def _follow_optimizer(self) -> None:
        follower = self._follower
        if not follower.follow():
            self._follower = Follower(self.model, self.optimizer, self._weights, follower)
            self._trained = []
        with as_it_is():
            trained = list(map(_requires_grad, self._follower.parameters))
        if trained != self._trained:
            self._trained = trained
            self._updated = list(itertools.compress(self._follower.held, trained))
            # Where no gradient flows is a part of what was traced.
            self._programs.clear()

    def _freeze(self) -> None:
        """Only what the optimizer updates gets a gradient."""
        trained = {id(it) for it in self._follower.parameters if it.requires_grad}
        for host, weight in self._weights.items():
            if weight.is_parameter:
                weight.cell.set_requires_grad(id(host) in trained)

    def _adjust_gradients(self) -> None:
        cells = [it.cell for it in self._follower.held]
        if self._max_grad_norm is not None:
            _native.clip_grad_norm(cells, self._max_grad_norm)
        if (limit := self._max_grad_value) is not None:
            for cell in cells:
                cell.set_grad(None if (grad := cell.grad()) is None else grad.clamp(-limit, limit))
        for cell in self._follower.maximized():
            cell.set_grad(None if (grad := cell.grad()) is None else -grad)

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not torch.is_grad_enabled():
            raise InvalidArgumentError(
                "a training step changes the weights, so it does not run within no_grad; "
                "evaluate with coracle.torch.inference_model(model)"
            )
        with self._turn, set_grad_enabled(True):
            self._follow_optimizer()
            program, inputs = self._program_for(args, kwargs)
            try:
                outputs = self._run(program, program.borrowed(inputs))
                changed = [inputs[at] for at in program.changed_inputs]
                loss: torch.Tensor = program.deliver(outputs, changed, args, kwargs)
            except BaseException:
                # Whether this batch has added its gradients is unknown, so the group starts again.
                self._follower.trainer.zero_grad()
                self._accumulated = 0
                raise
            finally:
                for weight in program.changing + self._updated:
                    weight.go_ahead()
            self._accumulated = (self._accumulated + 1) % self._accumulation_steps
            return loss

    def _run(self, program: _Backward, inputs: list[Tensor]) -> list[Tensor]:
        trainer, seed = self._follower.trainer, seed_for(program.graph)
        # Ranks that seed PyTorch alike must still drop other elements.
        seed = None if seed is None else seed + self._rank
        if self._accumulated + 1 < self._accumulation_steps:
            return program.accumulating.call(program.backward, inputs, seed)
        # A scheduler warns if it steps before its optimizer has.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if not self._is_alone:
            outputs = program.accumulating.call(program.backward, inputs, seed)
            trainer.step_together(self._adjust_gradients)
            return outputs

        def backward_and_adjust(inputs: list[Tensor]) -> list[Tensor]:
            outputs = program.backward(inputs)
            self._adjust_gradients()
            return outputs

        return trainer.step(program.stepping, backward_and_adjust, inputs, seed)

    def copy_weights_to_host(self) -> None:
        """Writes all trained parameters and buffers into the model now."""
        with self._turn:
            for host, _ in self._weights.items():
                catch_up(host)

    def copy_optimizer_to_host(self) -> None:
        """Writes the optimizer's state, such as Adam's averages, into `optimizer.state`."""
        with self._turn:
            self._follower.copy_to_host()


def training_model(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    device: Device | str | None = None,
    *,
    gpu_memory: int | str | None = None,
    host_memory: int | str | None = None,
    accumulation_steps: int = 1,
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
) -> TrainingModel:
    """Trains a model whose forward returns its loss, alone or as `.loss`.

    Each call runs forward, backward and the optimizer, which is SGD, Adam or AdamW. With
    `accumulation_steps`, only every so many calls update, by the mean of their gradients.
    `max_grad_norm` and `max_grad_value` clip those first. Under mpirun, gradients are averaged over
    the ranks, which all start from the weights of rank 0.
    """
    check_kind(optimizer)
    if operator.index(accumulation_steps) < 1:
        raise InvalidArgumentError(
            f"accumulation_steps is {accumulation_steps}, and must be 1 or more"
        )
    for name, limit in (("max_grad_norm", max_grad_norm), ("max_grad_value", max_grad_value)):
        if limit is not None and not limit > 0:
            raise InvalidArgumentError(f"{name} is {limit}, and must be above 0")
    # The job is joined first, since each rank takes its own GPU and its share of the host's memory.
    distributed.size()
    weights = Weights(open_device(device, gpu_memory, host_memory), may_train=True)
    return TrainingModel(
        model, optimizer, weights, accumulation_steps, max_grad_norm, max_grad_value
    )
