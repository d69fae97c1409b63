"""Ranks on three hosts, which reach each other only by TCP, through a bridge on a fourth."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from network import Host
from support import losses_in, run, wait_for

RANKS = 3
STEPS = 200
CHECKPOINT_EVERY = 10

# mpirun calls this in place of ssh. With a name of its own, each host counts as another machine.
REMOTE_SHELL = """#!/bin/sh
name=node${1##*.}
shift
exec ip netns exec "%s-$name" unshare --uts sh -c "hostname $name; $*"
"""


class Cluster:
    def __init__(self, head, nodes, folder):
        self.head, self.nodes, self.shell = head, nodes, folder / "remote-shell"
        self.shell.write_text(REMOTE_SHELL % head.namespace.removesuffix("-head"))
        self.shell.chmod(0o755)
        self.addresses = [f"10.0.0.{number}" for number in range(1, len(nodes) + 1)]
        head.ip("link add bridge type bridge")
        head.ip("address add 10.0.0.254/24 dev bridge")
        head.ip("link set bridge up")
        for port, (node, address) in enumerate(zip(nodes, self.addresses, strict=True)):
            head.ip(f"link add port{port} type veth peer name wire netns {node.namespace}")
            head.ip(f"link set port{port} master bridge up")
            node.ip(f"address add {address}/24 dev wire")
            node.ip("link set wire up")

    def mpirun(self, *command):
        flags = "--allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,tcp"
        # The hosts share the machine's cores, so a rank that waits must not spin.
        flags += " --mca mpi_yield_when_idle 1"
        hosts = ["--mca", "plm_rsh_agent", self.shell, "--host", ",".join(self.addresses)]
        return [*self.head.enter, "mpirun", *flags.split(), *hosts, *command]

    def bytes_sent(self):
        links = [json.loads(it.ip("-json -statistics link show wire"))[0] for it in self.nodes]
        return [it["stats64"]["tx"]["bytes"] for it in links]


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as hosts:
        head = hosts.enter_context(Host("head"))
        nodes = [hosts.enter_context(Host(f"node{it + 1}")) for it in range(RANKS)]
        yield Cluster(head, nodes, tmp_path)


@pytest.fixture
def finetune(program, model, chats, tmp_path):
    flags = f"--device cpu --batch-size 6 --steps {STEPS} --checkpoint-every {CHECKPOINT_EVERY}"
    command = [program, "finetune", model, "--data", chats, *flags.split(), "--json"]
    return lambda out, *more: [*command, "--out", tmp_path / out, *more]


def test_ranks_on_several_hosts_give_the_losses_of_one_process(cluster, finetune):
    alone = json.loads(run(*finetune("alone")))
    together = json.loads(run(*cluster.mpirun(*finetune("together"))))
    assert together["ranks"] == RANKS and len(together["losses"]) == STEPS
    assert together["losses"] == pytest.approx(alone["losses"], abs=1e-4)
    # Each rank must send out all of its gradients at least once in a step.
    assert min(cluster.bytes_sent()) > STEPS * together["traffic"]["reduced"] > 0


@pytest.mark.parametrize("victim", [0, RANKS - 1])
def test_a_killed_rank_ends_the_job_and_it_resumes(cluster, finetune, tmp_path, victim):
    whole = json.loads(run(*cluster.mpirun(*finetune("whole", "--shard-optimizer"))))["losses"]

    command, log = cluster.mpirun(*finetune("broken", "--shard-optimizer")), tmp_path / "log"
    with log.open("w") as file:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    wait_for("two checkpoints", lambda: 2 * CHECKPOINT_EVERY + 1 in losses_in(log.read_text()))
    os.kill(cluster.nodes[victim].ranks()[victim], signal.SIGKILL)

    assert job.wait(timeout=30) != 0
    assert f"process rank {victim} with PID" in log.read_text()
    assert "exited on signal 9 (Killed)" in log.read_text()
    wait_for("the other ranks to end", lambda: not any(it.ranks() for it in cluster.nodes), 10)

    resume = finetune("broken", "--shard-optimizer", "--resume")
    rest = json.loads(run(*cluster.mpirun(*resume)))["losses"]
    saved, reached = STEPS - len(rest), max(losses_in(log.read_text()))
    assert rest and saved % CHECKPOINT_EVERY == 0 and saved >= reached - CHECKPOINT_EVERY
    assert rest == whole[saved:]
    weights = [(tmp_path / it / "model.safetensors").read_bytes() for it in ("broken", "whole")]
    assert weights[0] == weights[1]
