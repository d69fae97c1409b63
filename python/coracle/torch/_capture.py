"""Takes a model's graph of ATen ops from `torch.export`."""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ..errors import UnsupportedError
from . import _lowering
from ._behind import catch_up
from ._tracing import Faithful, Memory, generators
from ._trees import Structure, flatten


@dataclass
class Graph:
    """A model as a pure function, from its weights and then its inputs to a list of tensors.

    Those are the new values of what it `changes`, and then the tensors of its `results`.
    """

    nodes: torch.fx.Graph
    weights: list[torch.Tensor]
    # Places among the weights and inputs.
    changes: list[int]
    # What the model returns, and by their positions or names the arguments whose objects it alters.
    results: Structure
    # For each tensor of the results, whether a gradient flows through it.
    is_differentiable: list[bool]
    # The tensors of the results that are views of an input: its place, and the view's example.
    views: dict[int, tuple[int, torch.Tensor]]
    is_random: bool
    # What the model's Python does that the graph does not.
    gaps: list[str]
    # What keeps coracle from giving PyTorch's gradients.
    gradient_gaps: list[str]

    def check(self, with_gradients: bool) -> None:
        """Raises one error that names all that coracle lacks for it."""
        gaps = self.gaps + (self.gradient_gaps if with_gradients else [])
        missing = _lowering.missing(self.nodes) + gaps
        if missing:
            listed = "".join(f"\n  {it}" for it in missing)
            raise UnsupportedError(f"the model uses what coracle lacks:{listed}", tuple(missing))


def _custom_gradients(results: Sequence[torch.Tensor]) -> Iterator[str]:
    """An exported graph has the forward of a `torch.autograd.Function`, but not its backward."""
    waiting, seen = [it.grad_fn for it in results], set()
    while waiting:
        step: Any = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [it for it, _ in step.next_functions]
            name = type(step).__name__
            # A custom op stays in the graph, and gets its gradient from its row or is missing.
            is_of_op = name.startswith("GeneratedBackwardFor")
            if isinstance(step, torch.autograd.function.BackwardCFunction) and not is_of_op:
                yield f"the backward pass of an autograd function, {name}"


class _Flat(torch.nn.Module):
    """The model as a function of tensors alone."""

    def __init__(self, model: torch.nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.model = model
        # Tracing undoes what is assigned to a module, but not what a function keeps.
        found: dict[str, Any] = {"gaps": [], "gradient_gaps": set(), "assigns": False}
        self.found: Callable[[], dict[str, Any]] = lambda: found
        self._fill = arguments.filled

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found, (args, kwargs) = self.found(), self._fill(tensors)
        given = {**dict(enumerate(args)), **kwargs}
        before = {name: _state(it) for name, it in given.items()}
        memory, draws = Memory(self.model), generators()
        with Faithful(found["gradient_gaps"]):
            result = self.model(*args, **kwargs)
        drawn = [name for name, state in generators().items() if state != draws[name]]
        found["gaps"] = [f"{it} in forward (torch.rand draws afresh at each call)" for it in drawn]
        altered = {name: it for name, it in given.items() if _state(it) != before[name]}
        results, found["results"] = flatten((result, altered))
        found["gradient_gaps"].update(_custom_gradients(results))
        found["is_differentiable"] = [it.requires_grad for it in results]
        found["views"] = {
            at: (place, it)
            for at, it in enumerate(results)
            for place, base in enumerate(tensors)
            if it is base or it._base is base
        }
        results = memory.write_buffers(results)
        found["assigns"] = memory.has_changed()
        return tuple(results)


class _Twice(_Flat):
    """A second call tells state, which it reads and changes again, from a cache."""

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for _ in range(2):
            (args, kwargs), memory = self._fill(tensors), Memory(self.model)
            with Faithful(set()) as mode:
                self.model(*args, **kwargs)
            memory.write_buffers([])
        self.found()["gaps"] = memory.carried(mode.read)
        return ()


def _state(value: object) -> object:
    tensors, structure = flatten(value)
    return structure, [id(it) for it in tensors]


def capture(model: torch.nn.Module, inputs: Sequence[torch.Tensor], arguments: Structure) -> Graph:
    """Traces the model on tensors like these, in the present mode of PyTorch's autograd."""
    for tensor in (*model.parameters(), *model.buffers()):
        catch_up(tensor)
    is_recording = torch.is_grad_enabled()
    # A model that was made in inference mode can be traced only there.
    is_inference = any(it.is_inference() for it in model.parameters())
    with torch.inference_mode(is_inference), torch.set_grad_enabled(is_recording):
        flat = _Flat(model, arguments)
        graph = _capture(flat, inputs)
        if flat.found()["assigns"]:
            _export(twice := _Twice(model, arguments), inputs)
            graph.gaps += twice.found()["gaps"]
        return graph


def _place_of(error: Exception) -> str:
    """The last line of the model's code that it came through."""
    tracer = re.compile(r"[/\\](torch[/\\](_|fx|export|utils|overrides)|coracle[/\\]torch[/\\])")
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if not tracer.search(it.filename)][-1:]
    return "".join(traceback.format_list(own)).rstrip()


def _export(flat: _Flat, inputs: Sequence[torch.Tensor]) -> torch.export.ExportedProgram:
    # Views of one tensor, or a tensor of inference mode, would be traced as such.
    examples = tuple(
        torch.empty(it.shape, dtype=it.dtype, requires_grad=it.requires_grad) for it in inputs
    )
    with warnings.catch_warnings():
        # PyTorch warns of its own use of what it has deprecated.
        warnings.simplefilter("ignore", FutureWarning)
        # And of assignments, which `_Twice` judges.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        try:
            return torch.export.export(flat, examples, strict=False)
        except (
            torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
            torch._subclasses.fake_tensor.DataDependentOutputException,
            torch._subclasses.fake_tensor.DynamicOutputShapeException,
        ) as error:
            raise UnsupportedError(
                "the model's Python code depends on the values in a tensor, so it cannot be "
                'exported whole; torch.compile(model, backend="coracle") runs such code\n'
                + _place_of(error),
                ("control flow that depends on data",),
            ) from error


def _capture(flat: _Flat, inputs: Sequence[torch.Tensor]) -> Graph:
    exported = _export(flat, inputs)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        exported = exported.run_decompositions(_lowering.decompositions())
    signature, found = exported.graph_signature, flat.found()
    held: dict[str | None, Any] = {
        **exported.constants,
        **dict(flat.named_parameters(remove_duplicate=False)),
        **dict(flat.named_buffers(remove_duplicate=False)),
    }
    specs = signature.input_specs
    names = [it.arg.name if it.kind == InputKind.USER_INPUT else it.target for it in specs]
    weights = [held[it.target] for it in specs if it.kind != InputKind.USER_INPUT]
    if any(it._backward_hooks or it._post_accumulate_grad_hooks for it in weights):
        found["gradient_gaps"].add("hooks on the gradient of a parameter")
    outputs = signature.output_specs
    changes = [names.index(it.target) for it in outputs if it.kind != OutputKind.USER_OUTPUT]
    changed = [[*weights, *inputs][at] for at in changes]
    if any(it.requires_grad and it.is_leaf for it in changed):
        found["gradient_gaps"].add("a change that forward makes to a parameter that is trained")
    return Graph(
        nodes=exported.graph,
        weights=weights,
        changes=changes,
        results=found["results"],
        is_differentiable=found["is_differentiable"],
        views=found["views"],
        is_random=any(map(_lowering.is_random, exported.graph.nodes)),
        gaps=found["gaps"],
        gradient_gaps=sorted(found["gradient_gaps"]),
    )
