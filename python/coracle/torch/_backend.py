"""The back end of `torch.compile`, which gets the parts of a program between its graph breaks."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._autograd import set_grad_enabled
from .._device import Device
from .._tensor import Tensor
from ._capture import Graph, capture
from ._dynamo import Number, places_of_numbers, simplify
from ._exchange import borrow, memory_of, read
from ._program import Program, kind_of, open_device, remember, seed_for
from ._trees import flatten
from ._weights import Weights


@functools.cache
def _shared_weights(
    device: Device | str | None = None,
    gpu_memory: int | str | None = None,
    host_memory: int | str | None = None,
) -> Weights:
    """All parts of all programs with these options share a device, and the weights on it."""
    return Weights(open_device(device, gpu_memory, host_memory))


class _Part(Program):
    """A part for one set of shapes. The model's weights are among its inputs."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        graph.check(with_gradients=False)
        super().__init__(graph, weights)
        self.changed = [at - len(graph.weights) for at in graph.changes]
        self.all_weights = weights
        self._forward = _native.Compiled(self.cells, self.device)
        # By which outputs have a gradient, each with the inputs that then get one.
        self._backward: dict[tuple[bool, ...], tuple[_native.Compiled, list[int]]] = {}
        self._turn = threading.Lock()

    def on_device(self, at: int, host: torch.Tensor) -> Tensor:
        if at in self.changed:
            # The backward pass needs it as it was.
            return memory_of(host).copy(self.device)
        if isinstance(host, torch.nn.Parameter):
            return self.all_weights.of(host).cell.get()
        return borrow(host, self.device)

    def forward(self, inputs: list[Tensor], seed: int | None) -> tuple[torch.Tensor, ...]:
        with self._turn:
            return tuple(map(read, self._forward.call(self.trace, inputs, seed)))

    def backward(
        self,
        inputs: list[Tensor],
        needs_grad: Sequence[bool],
        grads: Sequence[torch.Tensor | None],
        seed: int | None,
    ) -> dict[int, torch.Tensor]:
        """It runs the forward pass again, so that no activation crosses to the host and back."""
        self.graph.check(with_gradients=True)
        given = [it for it in grads if it is not None]
        has_grad = tuple(it is not None for it in grads)

        def trace(tensors: list[Tensor]) -> list[Tensor]:
            leaves = [
                it.requires_grad_(needs) for it, needs in zip(tensors, needs_grad, strict=False)
            ]
            outputs = [it for it, has in zip(self.trace(leaves), has_grad, strict=True) if has]
            pairs = zip(outputs, tensors[len(leaves) :], strict=True)
            # The gradient of this sum gives each output its own.
            terms = [(it * grad.conj()).real().sum() for it, grad in pairs if it.requires_grad]
            if terms:
                sum(terms[1:], terms[0]).backward()
            found = {at: it.grad for at, it in enumerate(leaves) if it.grad is not None}
            reached[:] = found
            return list(found.values())

        with self._turn, set_grad_enabled(True):
            if has_grad not in self._backward:
                self._backward[has_grad] = _native.Compiled(self.cells, self.device), []
            compiled, reached = self._backward[has_grad]
            results = compiled.call(trace, inputs + self.borrowed(given), seed)
        return dict(zip(reached, map(read, results), strict=True))


class _Run(torch.autograd.Function):
    """Puts a part on PyTorch's tape."""

    @staticmethod
    def forward(ctx: Any, part: _Part, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        moved = [part.on_device(at, it) for at, it in enumerate(inputs)]
        ctx.part, ctx.seed = part, seed_for(part.graph)
        ctx.earlier = {at: moved[at] for at in part.changed}
        ctx.save_for_backward(*(None if at in part.changed else it for at, it in enumerate(inputs)))
        ctx.set_materialize_grads(False)
        outputs = part.forward(moved, ctx.seed)
        flows = [inputs[at].requires_grad for at in part.changed] + part.graph.is_differentiable
        ctx.mark_non_differentiable(*(it for it, on in zip(outputs, flows, strict=True) if not on))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        part: _Part = ctx.part
        moved = [
            ctx.earlier[at] if it is None else part.on_device(at, it)
            for at, it in enumerate(ctx.saved_tensors)
        ]
        found = part.backward(moved, ctx.needs_input_grad[1:], grads, ctx.seed)
        # Whatever updates them next may do so unseen, as through `.data`.
        for at in found:
            if (host := ctx.saved_tensors[at]) is not None:
                part.all_weights.doubt(host)
        return None, *map(found.get, range(len(moved)))


def _run(part: _Part, inputs: Sequence[torch.Tensor]) -> Any:
    outputs = list(_Run.apply(part, *inputs))  # type: ignore[no-untyped-call]
    for at in part.changed:
        value = outputs.pop(0)
        with torch.set_grad_enabled(value.requires_grad and not inputs[at].is_leaf):
            inputs[at].copy_(value)
    # The code after a graph break may write through a view.
    for at, (place, view) in part.graph.views.items():
        base = inputs[place]
        if base.is_contiguous() and view.dtype == base.dtype:
            offset = base.storage_offset() + view.storage_offset()
            outputs[at] = base.as_strided(view.shape, view.stride(), offset)
    return part.graph.results.filled(outputs)[0]


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="coracle")` calls.

    Its `options` may have `device`, `gpu_memory` and `host_memory`, as for `inference_model`.
    Every `mode` gives the same programs.
    """
    weights = _shared_weights(**(options or {}))
    parts: dict[Hashable, _Part] = {}
    numbers = places_of_numbers(module)
    simplify(module)

    def run(*args: Any) -> Any:
        args = tuple(Number(it) if at in numbers else it for at, it in enumerate(args))
        # Sizes that PyTorch has left open come as numbers, so each shape gets a program.
        inputs, arguments = flatten((args, {}))
        is_recording = torch.is_grad_enabled()
        kind = kind_of(inputs, arguments), is_recording, *[it.requires_grad for it in inputs]
        part = parts.pop(kind, None)
        if part is None or not part.watch.refresh():
            part = _Part(capture(module, inputs, arguments), weights)
        remember(parts, kind, part)
        return _run(part, inputs)

    return run
