"""Trains the gcn example's network with coracle and with PyTorch, on the CPU."""

import argparse
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from figures import Figures, compare
from torch.nn import functional

Propagate = Callable[[torch.Tensor], torch.Tensor]


def propagator(edge_index: torch.Tensor, nodes: int, is_sparse: bool) -> Propagate:
    """The normalised weights are computed once. Either way is common in PyTorch Geometric."""
    source, target = torch.cat([edge_index, torch.arange(nodes).expand(2, -1)], 1)
    scales = torch.bincount(target).rsqrt()
    weights = scales[source] * scales[target]
    if is_sparse:
        matrix = torch.sparse_coo_tensor(torch.stack([target, source]), weights).to_sparse_csr()
        return lambda x: matrix @ x
    return lambda x: torch.zeros_like(x).index_add_(0, target, x[source] * weights[:, None])


def pytorch(path: Path, epochs: int, is_sparse: bool) -> Figures:
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    x, train = functional.normalize(data["x"], p=1), data["train"]
    propagate = propagator(data["edge_index"], len(x), is_sparse)
    first, second = torch.nn.Linear(x.shape[1], 16), torch.nn.Linear(16, int(data["y"].max()) + 1)
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters, 0.01, weight_decay=5e-4)
    started = time.perf_counter()
    for _ in range(epochs):
        optimizer.zero_grad()
        hidden = (propagate(functional.dropout(x) @ first.weight.T) + first.bias).relu()
        logits = propagate(functional.dropout(hidden) @ second.weight.T) + second.bias
        loss = functional.cross_entropy(logits[train], data["y"][train])
        torch.autograd.backward(loss)
        optimizer.step()
        loss.item()
    return {"epochs_per_s": epochs / (time.perf_counter() - started)}


def example(binary: str, path: Path, epochs: int) -> Figures:
    command = [binary, "--data", str(path), "--device", "cpu", "--epochs", str(epochs)]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return {"epochs_per_s": 1000 / float(re.findall(r"([\d.]+) ms an epoch", log)[0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="cora.npz")
    parser.add_argument("--example", default="target/release/examples/gcn")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    print("PyTorch", torch.__version__, "with", torch.get_num_threads(), "threads")
    pytorch(options.data, 5, True)
    compare(
        {
            "coracle": lambda: example(options.example, options.data, options.epochs),
            "PyTorch, sparse": lambda: pytorch(options.data, options.epochs, True),
            "PyTorch, index_add": lambda: pytorch(options.data, options.epochs, False),
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
