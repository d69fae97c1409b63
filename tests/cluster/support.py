"""Runs programs, waits for them, and reads what they print."""

import pathlib
import re
import subprocess
import time

ROOT = pathlib.Path(__file__).parents[2]


def run(*words, timeout=300, **options):
    """The stdout of a command, which must succeed."""
    words = [str(it) for it in words]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, f"{' '.join(words)}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def wait_for(what, is_done, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)


def losses_in(log):
    """The loss of each step that `coracle finetune` has reported, as it was printed."""
    return {int(step): loss for step, loss in re.findall(r"step (\d+)/\d+: loss ([\d.]+),", log)}
