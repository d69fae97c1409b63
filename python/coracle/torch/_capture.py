"""Takes a model's graph of ATen ops from `torch.export`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedError
from . import _lowering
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
    # What keeps coracle from giving PyTorch's gradients.
    gradient_gaps: list[str]

    def check(self, with_gradients: bool) -> None:
        """Raises one error that names all that coracle lacks for it."""
        missing = _lowering.missing(self.nodes) + (self.gradient_gaps if with_gradients else [])
        if missing:
            listed = "".join(f"\n  {it}" for it in missing)
            raise UnsupportedError(f"the model uses what coracle lacks:{listed}", tuple(missing))


class _KeepGradients(TorchFunctionMode):
    """An exported graph forgets where no gradient flows. This writes that out as `detach`."""

    def __init__(self, gaps: set[str]) -> None:
        super().__init__()
        self._gaps = gaps

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if function == vars(torch._C.TensorBase)["data"].__get__:
            return args[0].detach()
        if first is not None and first.requires_grad:
            is_in_place = name == "__setitem__" or (name.endswith("_") and name[0] != "_")
            if name in ("detach_", "register_hook"):
                self._gaps.add(f"Tensor.{name}")
            elif is_in_place and not torch.is_grad_enabled():
                self._gaps.add(f"Tensor.{name} of a tensor with gradients, within no_grad")
        if not torch.is_grad_enabled() and name not in ("__get__", "__set__"):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, _cut, (args, kwargs))
        return function(*args, **kwargs)


def _cut(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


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
        found: dict[str, Any] = {"gaps": set()}
        self.found: Callable[[], dict[str, Any]] = lambda: found
        self._fill = arguments.filled

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found, (args, kwargs) = self.found(), self._fill(tensors)
        given = {**dict(enumerate(args)), **kwargs}
        before = {name: _state(it) for name, it in given.items()}
        with _KeepGradients(found["gaps"]):
            result = self.model(*args, **kwargs)
        altered = {name: it for name, it in given.items() if _state(it) != before[name]}
        results, found["results"] = flatten((result, altered))
        found["gaps"].update(_custom_gradients(results))
        found["is_differentiable"] = [it.requires_grad for it in results]
        found["views"] = {
            at: (place, it)
            for at, it in enumerate(results)
            for place, base in enumerate(tensors)
            if it is base or it._base is base
        }
        return tuple(results)


def _state(value: object) -> object:
    tensors, structure = flatten(value)
    return structure, [id(it) for it in tensors]


def capture(model: torch.nn.Module, inputs: Sequence[torch.Tensor], arguments: Structure) -> Graph:
    """Traces the model on tensors like these, in the present mode of PyTorch's autograd."""
    is_recording = torch.is_grad_enabled()
    # A model that was made in inference mode can be traced only there.
    is_inference = any(it.is_inference() for it in model.parameters())
    with torch.inference_mode(is_inference), torch.set_grad_enabled(is_recording):
        return _capture(_Flat(model, arguments), inputs)


def _capture(flat: _Flat, inputs: Sequence[torch.Tensor]) -> Graph:
    # Views of one tensor, or a tensor of inference mode, would be traced as such.
    examples = tuple(
        torch.empty(it.shape, dtype=it.dtype, requires_grad=it.requires_grad) for it in inputs
    )
    with warnings.catch_warnings():
        # PyTorch warns of its own use of what it has deprecated.
        warnings.simplefilter("ignore", FutureWarning)
        try:
            exported = torch.export.export(flat, examples, strict=False)
        except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
            raise UnsupportedError(
                "the model's Python code depends on the values in a tensor, so it cannot be "
                'exported whole; torch.compile(model, backend="coracle") runs such code',
                ("control flow that depends on data",),
            ) from error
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
        found["gaps"].add("hooks on the gradient of a parameter")
    return Graph(
        nodes=exported.graph,
        weights=weights,
        changes=[
            names.index(it.target)
            for it in signature.output_specs
            if it.kind != OutputKind.USER_OUTPUT
        ],
        results=found["results"],
        is_differentiable=found["is_differentiable"],
        views=found["views"],
        is_random=any(map(_lowering.is_random, exported.graph.nodes)),
        gradient_gaps=sorted(found["gaps"]),
    )
