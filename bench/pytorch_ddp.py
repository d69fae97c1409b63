"""Trains the Fashion-MNIST example's network on one rank and on two, of one thread each, with
coracle and with PyTorch's DDP. Each rank takes 64 images in a step."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from figures import Figures, compare
from pytorch_cnn import BATCH_SIZE, network, pytorch
from torch import distributed, nn

ONE_THREAD = {**os.environ, "RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -np".split()

Command = Callable[[int, str], list[str]]


def ddp_rank(data: Path, steps: int, folder: str) -> None:
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ["RANK", "SIZE"])
    model = network()
    if size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        model = nn.parallel.DistributedDataParallel(model)
    pytorch(data, 10, "cpu", model)
    rate = pytorch(data, steps, "cpu", model)["images_per_s"]
    if rank == 0:
        print(f"{size * rate:.0f} images/s")
    if size > 1:
        distributed.destroy_process_group()


def rates(command: Command, jobs: list[int]) -> list[float]:
    """Runs jobs of so many ranks at once."""
    with tempfile.TemporaryDirectory() as folder:
        running = []
        for number, ranks in enumerate(jobs):
            own = Path(folder, str(number))
            own.mkdir()
            line = [*MPIRUN, str(ranks), *command(ranks, str(own))]
            environment = {**ONE_THREAD, "TMPDIR": str(own)}
            pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
            running.append(subprocess.Popen(line, stdout=pipe, stderr=quiet, env=environment))
        printed = [job.communicate()[0].decode() for job in running]
    return [float(re.findall(r"(\d+) images/s", text)[0]) for text in printed]


def scaling(command: Command) -> Figures:
    """Two jobs that exchange nothing show what the machine's second core is worth."""
    [one], [two], apart = (rates(command, jobs) for jobs in [[1], [2], [1, 1]])
    return {
        "one_rank_images_per_s": one,
        "two_ranks_images_per_s": two,
        "efficiency_percent": 50 * two / one,
        "efficiency_of_two_separate_jobs_percent": 50 * sum(apart) / one,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the gzipped IDX files")
    parser.add_argument("--example", default="target/release/examples/fashion_mnist")
    parser.add_argument(
        "--steps", type=int, default=200, help="at most 249, to write no checkpoint"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as-rank", metavar="FOLDER", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return ddp_rank(options.data, options.steps, options.as_rank)
    steps = ["--steps", str(options.steps)]

    def ours(ranks: int, folder: str) -> list[str]:
        flags = ["--device", "cpu", "--batch-size", str(ranks * BATCH_SIZE), *steps]
        return [options.example, "--data", str(options.data), "--out", folder, *flags]

    def theirs(_: int, folder: str) -> list[str]:
        return [sys.executable, __file__, str(options.data), "--as-rank", folder, *steps]

    print("PyTorch", torch.__version__)
    compare({"coracle": lambda: scaling(ours), "PyTorch": lambda: scaling(theirs)}, options.rounds)


if __name__ == "__main__":
    main()
