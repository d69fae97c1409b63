"""`inference_model`"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._device import Device
from ._capture import Graph, capture
from ._program import Program, Wrapper, open_device, seed_for
from ._trees import Structure
from ._weights import Weights


class _Forward(Program):
    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        self.compiled = _native.Compiled(self.cells, self.device)


class InferenceModel(Wrapper[_Forward]):
    """Called like its model, and gives what that would, with no gradients."""

    def _compile(self, inputs: Sequence[torch.Tensor], arguments: Structure) -> _Forward:
        with torch.no_grad():
            graph = capture(self.model, [it.detach() for it in inputs], arguments)
        graph.check(with_gradients=False)
        return _Forward(graph, self._weights)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            program, inputs = self._program_for(args, kwargs)
            graph = program.graph
            outputs = program.compiled.call(
                program.trace, program.borrowed(inputs), seed_for(graph)
            )
            changed = [[*graph.weights, *inputs][at] for at in graph.changes]
            return program.deliver(outputs, changed, args, kwargs)


def inference_model(
    model: torch.nn.Module,
    device: Device | str | None = None,
    *,
    gpu_memory: int | str | None = None,
    host_memory: int | str | None = None,
) -> InferenceModel:
    """Runs a model on a device, and pages what exceeds the budgets, such as `gpu_memory="2GiB"`.

    The model and its inputs stay on PyTorch's CPU. The first call with each set of shapes compiles.
    """
    return InferenceModel(model, Weights(open_device(device, gpu_memory, host_memory)))
