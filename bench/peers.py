"""Times kernels on coracle and its peers, which take turns, and checks that their results agree.

Each is a worker process that reads one JSON object on each line. One with an `op` and `inputs`
(files of f32, with their shapes) sets up new work. For every line the worker runs that work once,
reads its result back, writes that to the file `output` if one is named, and prints the seconds, or
null if it cannot do such work.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from figures import Figures, compare
from protocol import Floats

CNN = [[64, 1, 28, 28], [64, 10], [16, 1, 3, 3], [32, 16, 3, 3], [1568, 10]]
WORK: dict[str, tuple[str, list[list[int]]]] = {
    "matmul 1024^3": ("matmul", [[1024, 1024], [1024, 1024]]),
    "matmul 1001 x 999 x 1003": ("matmul", [[1001, 999], [999, 1003]]),
    "matmul 32 x 256^3": ("matmul", [[32, 256, 256], [32, 256, 256]]),
    "matrix-vector 2048 x 8192": ("matmul", [[1, 2048], [2048, 8192]]),
    "convolution 8 x 64 x 56^2, 3^2": ("convolution", [[8, 64, 56, 56], [64, 64, 3, 3]]),
    "depthwise 8 x 64 x 56^2, 3^2": ("convolution", [[8, 64, 56, 56], [64, 1, 3, 3]]),
    "attention 8 x 512 x 64": ("attention", [[1, 8, 512, 64]] * 3),
    "softmax 4096 x 1024": ("softmax", [[4096, 1024]]),
    "layer norm 4096 x 1024": ("layer_norm", [[4096, 1024], [1024], [1024]]),
    "CNN training step, batch 64": ("training_step", CNN),
}
# Enough for every worker to compile and capture.
WARM_UP_RUNS = 3


class Worker:
    def __init__(self, command: list[str], environment: dict[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=dict(os.environ) | (environment or {}),
        )

    def ask(self, **request: object) -> float | None:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"{self.process.args!r} has stopped")
        seconds: float | None = json.loads(answer)
        return seconds

    def measure(self, name: str) -> Figures:
        """The best of a few runs, since a shared machine only ever slows one down."""
        runs = [self.ask() or 0]
        while len(runs) < 5 and sum(runs) < 0.5:
            runs.append(self.ask() or 0)
        return {f"{name}, ms": 1e3 * min(runs)}


def run(
    name: str, op: str, arrays: list[Floats], workers: dict[str, Worker], folder: Path, rounds: int
) -> None:
    inputs = []
    for number, array in enumerate(arrays):
        path = folder / f"input{number}"
        array.tofile(path)
        inputs.append({"path": str(path), "shape": array.shape})
    able = {peer: it for peer, it in workers.items() if it.ask(op=op, inputs=inputs) is not None}
    for peer, worker in list(able.items()):
        for _ in range(WARM_UP_RUNS):
            worker.ask(output=str(folder / peer))
        ours, theirs = (np.fromfile(folder / it, np.float32) for it in ["coracle", peer])
        if ours.shape != theirs.shape or not abs(ours - theirs).max() <= 1e-4 * abs(ours).max():
            raise SystemExit(f"coracle and {peer} disagree on {name}")
    compare({peer: partial(it.measure, name) for peer, it in able.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", required=True, help="the worker in bench/coracle")
    parser.add_argument("--burn", required=True, help="the worker in bench/burn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the name of the work")
    options = parser.parse_args()

    here, libraries = Path(__file__).parent, Path(sysconfig.get_path("purelib"), "pydawn/lib")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    dawn = libraries / f"libwebgpu_dawn_{platform.machine()}.{suffix}"
    workers = {
        "coracle": Worker([options.coracle]),
        "Burn": Worker([options.burn]),
        "tinygrad": Worker(
            [sys.executable, str(here / "tinygrad_worker.py")],
            {"DEV": "WEBGPU", "WEBGPU_PATH": str(dawn)},
        ),
        "ONNX Runtime": Worker([sys.executable, str(here / "onnx_worker.py")]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (op, shapes) in WORK.items():
            if options.only in name:
                random, scale = np.random.default_rng(0), 0.1 if op == "training_step" else 1.0
                arrays = [random.uniform(-scale, scale, it).astype(np.float32) for it in shapes]
                run(name, op, arrays, workers, Path(folder), options.rounds)
    for worker in workers.values():
        worker.process.communicate()


if __name__ == "__main__":
    main()
