"""Times linear algebra and FFTs on the CPU in coracle and PyTorch, in turns.

Each is a worker as `peers.py` describes them. Both compute the whole result and read its last
row, on which they must agree.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peers import Worker, run
from protocol import Floats, Work, serve


def inputs() -> dict[str, tuple[str, list[Floats]]]:
    def noise(*shape: int) -> Floats:
        return random.uniform(-1, 1, shape).astype(np.float32)

    random = np.random.default_rng(0)
    a = noise(2048, 2048)
    definite = a @ a.T + 100 * np.eye(2048, dtype=np.float32)
    return {
        "solve 2048^2": ("solve", [np.roll(definite, 1000, 0), noise(2048, 1)]),
        "cholesky 2048^2": ("cholesky", [definite]),
        "svd 512^2": ("svd", [noise(512, 512)]),
        "1024 FFTs of 4096": ("fft", [noise(1024, 4096, 2)]),
    }


def in_pytorch(op: str, arrays: list[Floats]) -> Work:
    x, *others = map(torch.from_numpy, arrays)

    def compute() -> torch.Tensor:
        if op == "svd":
            u, s, vh = torch.linalg.svd(x, full_matrices=False)
            return torch.matmul(u[-1] * s, vh)
        if op == "fft":
            return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))[-1])
        result: torch.Tensor = getattr(torch.linalg, op)(x, *others)
        return result[-1] if op == "cholesky" else result

    return lambda: compute().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle-worker")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the name of the work")
    parser.add_argument("--worker", action="store_true", help="be PyTorch's worker")
    options = parser.parse_args()
    if options.worker:
        serve(in_pytorch)
        return
    workers = {
        "coracle": Worker([options.coracle, "cpu"]),
        "PyTorch": Worker([sys.executable, __file__, "--worker"]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (op, arrays) in inputs().items():
            if options.only in f"science {name}":
                run(name, op, arrays, workers, Path(folder), options.rounds)
    for worker in workers.values():
        worker.process.communicate()


if __name__ == "__main__":
    main()
