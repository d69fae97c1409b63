"""A Slurm of one node, with its own settings, key and state, on the loopback of its own host."""

import contextlib
import os
import pathlib
import re
import subprocess
import tempfile

from network import Host
from support import run, wait_for

# The node claims the cores that the manual's job asks for, and GPUs that are not there.
SETTINGS = """
ClusterName=coracle
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
TmpFS={folder}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4
PartitionName=all Nodes=node Default=YES
"""


class Slurm:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        # Nothing of a job that these tests may themselves run in gets through.
        self.environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *words, env=None, **options):
        return run(*self.host.enter, *words, env=self.environment | (env or {}), **options)

    def start(self, daemon, *arguments):
        with (self.folder / f"{daemon}.log").open("w") as log:
            command = [*self.host.enter, daemon, *arguments]
            return subprocess.Popen(
                command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def state_of(self, job):
        return re.search(r"JobState=(\w+)", self.run("scontrol", "show", "job", job))[1]

    def wait_for_end(self, job, seconds):
        """Returns the job's last state."""
        live = ("PENDING", "RUNNING", "SIGNALING", "COMPLETING")
        wait_for(f"the end of job {job}", lambda: self.state_of(job) not in live, seconds)
        return self.state_of(job)


@contextlib.contextmanager
def one_node():
    # The paths of sockets must be short, which those of pytest's folders are not.
    with tempfile.TemporaryDirectory() as name, Host("slurm") as host:
        folder = pathlib.Path(name)
        folder.chmod(0o755)
        # Slurm's look-ups fail on a host whose only address is 127.0.0.1.
        host.ip("address add 127.0.0.2/8 dev lo")
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        # No job gets a cgroup. Unless the kind is named, slurmd looks for one, and fails.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "spool").mkdir()
        cards = [folder / f"card{it}" for it in range(4)]
        (folder / "gres.conf").write_text("".join(f"Name=gpu File={it}\n" for it in cards))
        for card in cards:
            card.symlink_to("/dev/null")
        slurm = Slurm(host, folder)
        try:
            start_daemons(slurm, folder)
            yield slurm
        finally:
            # pytest shows these if a test fails.
            for log in folder.glob("*.log"):
                print(f"{log.name}:\n{log.read_text()[-4000:]}")


def start_daemons(slurm, folder):
    run("mungekey", "--create", "--keyfile", folder / "munge.key")
    files = [f"--{it}-file={folder}/munge.{it}" for it in ("key", "pid", "seed")]
    slurm.start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
    wait_for("munged", (folder / "munge.socket").exists)
    slurm.start("slurmctld", "-D")
    slurm.start("slurmd", "-D", "-N", "node")
    wait_for("the node", lambda: slurm.run("sinfo", "--noheader", "--format=%T").strip() == "idle")
