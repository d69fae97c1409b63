"""Hosts that are network namespaces. They have no way to the machine's own network."""

import contextlib
import os
import pathlib
import signal

from support import run, wait_for


class Host:
    def __init__(self, name):
        self.namespace = f"coracle-{os.getpid()}-{name}"
        # What goes before a command that is to run here.
        self.enter = ["ip", "netns", "exec", self.namespace]

    def __enter__(self):
        run("ip", "netns", "add", self.namespace)
        self.ip("link set lo up")
        return self

    def __exit__(self, *_):
        try:
            wait_for("the host's processes to end", lambda: not self.kill_processes())
        finally:
            run("ip", "netns", "delete", self.namespace)

    def ip(self, arguments):
        return run("ip", "-netns", self.namespace, *arguments.split())

    def processes(self):
        return [int(it) for it in run("ip", "netns", "pids", self.namespace).split()]

    def kill_processes(self):
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        return processes

    def ranks(self):
        """The process of each MPI rank that runs here."""
        found = {}
        for process in self.processes():
            with contextlib.suppress(OSError):
                for variable in pathlib.Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
                    if variable.startswith(b"PMIX_RANK="):
                        found[int(variable.partition(b"=")[2])] = process
        return found
