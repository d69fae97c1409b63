"""Follows a graph of ATen ops on coracle's tensors. It runs once for each shape, within a trace."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from .._device import Device
from .._tensor import Tensor
from ..errors import Error
from ._aten import ATEN, IGNORED
from ._exchange import DTYPES

# They say where and how PyTorch would store a result, or repeat what the graph says of its dtype.
_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}


def _name(op: Any) -> str:
    if isinstance(op, OpOverload):
        return str(op).removesuffix(".default")
    return f"{getattr(op, 'namespace', op.__module__)}.{op.__name__}"


def _key(op: Any) -> str:
    return _name(op).removeprefix("aten.")


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's definitions, in simpler ops, of the ops that the table lacks."""
    table: Any = torch.export.default_decompositions()
    for op in [it for it in table if _key(it) in ATEN]:
        del table[op]
    materialized: dict[Any, Callable[..., Any]] = table.materialize()
    return materialized


def _examples(node: Node) -> list[Any]:
    """Tensors with no data, that are like the node's results."""
    example = node.meta.get("val")
    return list(example) if isinstance(example, list | tuple) else [example]


def _has_fixed_shape(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return all(isinstance(size, int) for size in example.shape)
    return not isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)


def _stored_order(node: Node) -> list[int] | None:
    """The dimensions from the widest stride down, if the tensor is all that its storage holds."""
    [example] = _examples(node)
    order = sorted(range(example.ndim), key=example.stride, reverse=True)
    is_whole = example.untyped_storage().nbytes() == example.nbytes
    return order if is_whole and example.permute(order).is_contiguous() else None


def _faults(node: Node) -> Iterator[str]:
    for example in _examples(node):
        if isinstance(example, torch.Tensor) and example.dtype not in DTYPES:
            yield f"tensors of {example.dtype}"
    if node.op != "call_function" or node.target is operator.getitem:
        return
    if _key(node.target) in IGNORED:
        return
    is_fixed = all(map(_has_fixed_shape, _examples(node)))
    takes_fixed = all(_has_fixed_shape(it) for arg in node.all_input_nodes for it in _examples(arg))
    if takes_fixed and not is_fixed:
        yield f"{_name(node.target)} (the shape or number that it gives depends on data)"
    elif _key(node.target) not in ATEN and (
        takes_fixed or isinstance(_examples(node)[0], torch.Tensor)
    ):
        yield _name(node.target)
    elif _key(node.target) == "as_strided" and _stored_order(node.all_input_nodes[0]) is None:
        yield "aten.as_strided of a part of a tensor"
    elif node.kwargs.get("generator") is not None:
        yield f"{_name(node.target)} with a generator of its own"


def missing(graph: Graph) -> list[str]:
    return sorted({fault for node in graph.nodes for fault in _faults(node)})


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if _key(node.target) == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p") or any(node.args[4:5]))
    return torch.Tag.nondeterministic_seeded in node.target.tags


def run(graph: Graph, inputs: Sequence[Tensor | None], device: Device) -> list[Tensor]:
    """An input that the graph does not use may be None."""
    given, values = iter(inputs), dict[Node, Any]()
    for node in graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "output":
            return list(args[0])
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif _key(node.target) not in IGNORED:
            try:
                values[node] = _call(node, args, kwargs, device)
            except Exception as error:
                place = "".join((node.stack_trace or "").splitlines(keepends=True)[-2:])
                error.add_note(f"in the model's {_name(node.target)}\n{place}".rstrip())
                raise
    raise AssertionError("a graph ends in its output")


def _call(node: Node, args: Sequence[Any], kwargs: dict[str, Any], device: Device) -> Any:
    """A row of the table gets every argument of its schema, positional or named as it is there."""
    op: Any = node.target
    examples, positional, named = _examples(node), [], {}
    for at, parameter in enumerate(op._schema.arguments):
        value = args[at] if at < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if parameter.name == "dtype":
            value = DTYPES[examples[0].dtype]
        if parameter.name == "device" and not node.all_input_nodes:
            named["device"] = device
        elif not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _STORAGE and parameter.name != "generator":
            named[parameter.name] = value
    if _key(op) == "as_strided":
        positional[0] = args[0].permute(_stored_order(node.all_input_nodes[0])).flatten()
    result = ATEN[_key(op)](*positional, **named)
    if isinstance(result, Tensor):
        return _like(result, examples[0])
    # A row leaves out the results that only PyTorch's own backward pass would use.
    return [
        it if it is None else _like(it, example)
        for it, example in zip(result, examples, strict=False)
    ]


def _like(result: Tensor, example: torch.Tensor) -> Tensor:
    """In PyTorch's dtype, which for indices is wider than ours."""
    if result.shape != example.shape:
        raise Error(f"coracle gives shape {result.shape}, and PyTorch {tuple(example.shape)}")
    return result.to(DTYPES[example.dtype])
