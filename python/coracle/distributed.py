"""The job that mpirun or srun started. Without a launcher, this process is its only rank.

The first call of any function here joins the job, and waits for the other ranks to do so. All ranks
must make the calls that involve each other in the same order.
"""

import atexit
import sys
from typing import Any, Literal

from . import _native
from ._create import tensor
from ._tensor import Tensor
from .errors import Error


def rank() -> int:
    """This process's number, from 0."""
    return _native.place()[0]


def size() -> int:
    """The number of ranks."""
    return _native.place()[1]


def local_rank() -> int:
    """This process's number among the ranks on its machine."""
    return _native.place()[2]


def local_size() -> int:
    """The number of ranks on this machine."""
    return _native.place()[3]


def barrier() -> None:
    """Waits until every rank has called it."""
    _native.barrier()


def all_reduce(x: Any, op: Literal["sum", "mean", "min", "max"] = "sum") -> Tensor:
    """Combines the tensors of all ranks, element by element. It takes numbers and arrays too."""
    return _native.all_reduce(x if isinstance(x, Tensor) else tensor(x, device="cpu"), op)


@atexit.register
def _leave() -> None:
    # A rank that exits without leaving aborts the job, which is right after an exception.
    if not hasattr(sys, "last_value"):
        try:
            _native.leave()
        except Error as error:
            print(f"coracle: {error}", file=sys.stderr, flush=True)
