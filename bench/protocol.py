"""The Python workers' side of `peers.py`, which describes the protocol."""

import json
import sys
import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
# Runs the work once, and reads its result.
Work = Callable[[], Floats]


def serve(prepare: Callable[[str, list[Floats]], Work | None]) -> None:
    work = None
    for line in sys.stdin:
        request = json.loads(line)
        if "op" in request:
            inputs = [
                np.fromfile(it["path"], np.float32).reshape(it["shape"]) for it in request["inputs"]
            ]
            work = prepare(request["op"], inputs)
        if work is None:
            print("null", flush=True)
            continue
        started = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - started
        if "output" in request:
            result.tofile(request["output"])
        print(seconds, flush=True)
