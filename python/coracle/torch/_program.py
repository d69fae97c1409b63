"""A model's graph for one kind of arguments, and the model that keeps such programs."""

import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch

from .._device import Device, device_of
from .._tensor import Tensor
from . import _lowering
from ._capture import Graph
from ._exchange import borrow, read, write
from ._layout import Layout
from ._trees import Structure, flatten, overwrite
from ._weights import Watch, Weights

_MOST_PROGRAMS = 64
_MANY_COMPILATIONS = 8


def open_device(
    device: Device | str | None, gpu_memory: int | str | None, host_memory: int | str | None
) -> Device:
    """A budget needs a device of its own. Without one, all users of a name share theirs."""
    if gpu_memory is None and host_memory is None:
        return device_of(device)
    if isinstance(device, Device):
        raise TypeError("a Device has its budgets already; give them to it, or name the device")
    return Device(device or device_of(None).name, gpu_memory=gpu_memory, host_memory=host_memory)


def kind_of(inputs: Sequence[torch.Tensor], arguments: Structure) -> Hashable:
    """What tells apart the calls that need programs of their own."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return arguments, autocast, *[(it.shape, it.dtype) for it in inputs]


def seed_for(graph: Graph) -> int | None:
    """PyTorch's generator draws it, so that `torch.manual_seed` makes a run repeatable."""
    return int(torch.randint(1 << 62, ())) if graph.is_random else None


class Program:
    """A graph with the cells of its weights."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph = graph
        self.device = weights.device
        placeholders = graph.nodes.find_nodes(op="placeholder")
        # One that the graph does not use is never read, and may be of any dtype.
        self._used = [
            at for at in range(len(graph.weights)) if placeholders[at].users or at in graph.changes
        ]
        self.watch = Watch([graph.weights[at] for at in self._used], weights)
        self.weights = dict(zip(self._used, self.watch.held, strict=True))
        self.cells = [it.cell for it in self.watch.held]

    def trace(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The new values of what it changes, and its results."""
        count = len(self.graph.weights)
        held = [self.weights[at].cell.get() if at in self.weights else None for at in range(count)]
        return _lowering.run(self.graph.nodes, [*held, *inputs], self.device)

    def borrowed(self, inputs: Sequence[torch.Tensor]) -> list[Tensor]:
        return [borrow(it, self.device) for it in inputs]

    def deliver(
        self, outputs: Sequence[Tensor], changed: Sequence[torch.Tensor], args: Any, kwargs: Any
    ) -> Any:
        """Writes the first outputs to the tensors that the model changes, and builds its result."""
        results = [read(it) for it in outputs[len(changed) :]]
        for target, value in zip(changed, outputs, strict=False):
            write(target, value)
        result, altered = self.graph.results.filled(results)
        for name, value in altered.items():
            overwrite(args[name] if isinstance(name, int) else kwargs[name], value)
        return result


P = TypeVar("P", bound=Program)


def remember(programs: dict[Any, P], kind: Hashable, program: P) -> None:
    """Adds the latest, and drops the one that was used longest ago if there are too many."""
    programs[kind] = program
    if len(programs) > _MOST_PROGRAMS:
        del programs[next(iter(programs))]


class Wrapper(Generic[P]):
    """What inference and training share: a program for each shape, and the device's weights."""

    def __init__(self, model: torch.nn.Module, weights: Weights) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.device = weights.device
        self.compilations = 0
        """How often the model was traced."""
        self._weights = weights
        self._turn = threading.RLock()
        self._layout: Layout | None = None
        self._compiled_for: Counter[Hashable] = Counter()
        self._programs: dict[tuple[Hashable, Layout], P] = {}

    def _compile(self, inputs: Sequence[torch.Tensor], arguments: Structure) -> P:
        raise NotImplementedError

    def _program_for(self, args: Any, kwargs: Any) -> tuple[P, list[torch.Tensor]]:
        inputs, arguments = flatten((args, kwargs))
        if self._layout is None or not self._layout.is_current():
            self._layout = Layout(self.model)
            # Comparing two layouts is slow, so the keys that are equal to it take it for their own.
            self._programs = {
                (call, self._layout if layout == self._layout else layout): program
                for (call, layout), program in self._programs.items()
            }
        kind = (kind_of(inputs, arguments), self._layout)
        program = self._programs.pop(kind, None)
        if program is None or not program.watch.refresh():
            program = self._compile(inputs, arguments)
            self.compilations += 1
            self._warn_of_repeats(inputs)
        remember(self._programs, kind, program)
        return program, inputs

    def _warn_of_repeats(self, inputs: Sequence[torch.Tensor]) -> None:
        shapes = tuple(it.shape for it in inputs)
        self._compiled_for[shapes] += 1
        if self._compiled_for[shapes] == _MANY_COMPILATIONS:
            warnings.warn(
                f"the model was compiled {_MANY_COMPILATIONS} times for the same shapes, since an "
                "attribute or an argument that is no tensor keeps changing; make that a tensor, "
                "or leave it out",
                stacklevel=4,
            )

    def copy_weights_to_device(self) -> None:
        """Reads parameters and buffers from the model again, but for those that are newer here.

        Calls see a change by themselves, unless it went through `.data` or NumPy and touched only
        a part of a tensor.
        """
        with self._turn:
            for host, weight in self._weights.items():
                if not weight.is_ahead:
                    weight.copy_to_device(host)
