"""Rewrites what `torch.compile` puts in its graphs, and `torch.export` does not take."""

from typing import Any

import torch
from torch.fx import GraphModule


class Number(float):
    """A float that changes comes as a tensor, of which the graph takes the `item`."""

    def item(self) -> float:
        return float(self)


def places_of_numbers(module: GraphModule) -> set[int]:
    arguments = [it.meta.get("grapharg") for it in module.graph.find_nodes(op="placeholder")]
    return {
        at for at, it in enumerate(arguments) if it and it.pass_arg_as_tensor and not it.is_tensor
    }


def _call_through(body: GraphModule, *args: Any, **_: Any) -> Any:
    return body(*args)


def simplify(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
                    node.target = torch.detach
                # The backward pass computes all activations again in any case.
                elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    node.target = _call_through
            part.recompile()
