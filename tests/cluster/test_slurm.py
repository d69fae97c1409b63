"""The batch script of docs/clusters.md, word for word, on a real Slurm."""

import json
import os
import re
import shutil
import signal

import pytest
import slurm as daemons
from support import ROOT, losses_in, run, wait_for

SCRIPT = re.search(r"```bash\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
MODEL = re.search(r"coracle finetune (\S+)", SCRIPT)[1]
BATCH_SIZE = re.search(r"--batch-size (\d+)", SCRIPT)[1]


@pytest.fixture
def slurm():
    with daemons.one_node() as started:
        yield started


class User:
    """Has the script, the data, and in a cache the tiny model under the name of the script's."""

    def __init__(self, slurm, program, model, folder):
        self.slurm, self.folder = slurm, folder
        (folder / "job.sh").write_text(SCRIPT)
        cached, commit = (
            folder / "huggingface/hub" / f"models--{MODEL.replace('/', '--')}",
            "0" * 40,
        )
        shutil.copytree(model, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)
        # Without the list of its files, the model would count as partly downloaded.
        listing = {"format_version": 1, "files": {it.name: {} for it in model.iterdir()}}
        (cached / ".coracle").mkdir()
        (cached / ".coracle" / f"{commit}.json").write_text(json.dumps(listing))
        programs = folder / "bin"
        programs.mkdir()
        (programs / "coracle").symlink_to(program)
        # Open MPI is installed for everyone, so there is no module to load.
        (programs / "module").symlink_to(shutil.which("true"))
        self.environment = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "SCRATCH": str(folder),
            # The node has fewer cores than it claims.
            "RAYON_NUM_THREADS": "1",
        }

    def submit(self, gpus=0):
        size = ["--nodes=1", "--ntasks-per-node=2", f"--gpus-per-node={gpus}"]
        command = ["sbatch", "--parsable", *size, "job.sh"]
        return self.slurm.run(*command, cwd=self.folder, env=self.environment).strip()

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def train(self, steps):
        """Returns a job that has taken so many steps, and goes on."""
        job = self.submit()

        def has_trained():
            assert self.slurm.state_of(job) in ("PENDING", "RUNNING"), self.log(job)
            return len(losses_in(self.log(job))) >= steps

        wait_for(f"{steps} steps", has_trained, 600)
        assert "on 2 ranks" in self.log(job)
        return job

    def saved_step(self, job):
        """Waits for a job that was asked to stop, which must save the last step that it took."""
        self.slurm.wait_for_end(job, 120)
        last = max(losses_in(self.log(job)))
        assert f"SIGTERM stopped the run; step {last} is saved" in self.log(job)
        return last


@pytest.fixture
def user(slurm, program, model, chats):
    return User(slurm, program, model, chats.parent)


def test_the_job_resumes_however_it_was_stopped(slurm, user, program, model, chats, tmp_path):
    cancelled = user.train(steps=3)
    slurm.run("scancel", cancelled)
    first_stop = user.saved_step(cancelled)
    assert slurm.state_of(cancelled) == "CANCELLED"

    # With five minutes left, Slurm sends the signal that the script asks for.
    late = user.train(steps=3)
    slurm.run("scontrol", "update", f"JobId={late}", "TimeLimit=5")
    second_stop = user.saved_step(late)

    killed = user.train(steps=3)
    os.kill(slurm.host.ranks()[1], signal.SIGKILL)
    assert slurm.wait_for_end(killed, 60) == "FAILED"
    assert "task 1: Killed" in user.log(killed) and not slurm.host.ranks()

    last = user.train(steps=3)
    slurm.run("scancel", last)
    steps = user.saved_step(last)

    losses = [losses_in(user.log(it)) for it in (cancelled, late, killed, last)]
    assert [min(it) for it in losses[:3]] == [1, first_stop + 1, second_stop + 1]
    assert second_stop < min(losses[3]) <= max(losses[2]) + 1
    steps = max(steps, *losses[2])
    flags = f"--device cpu --batch-size {BATCH_SIZE} --steps {steps} --json".split()
    alone = run(program, "finetune", model, "--data", chats, "--out", tmp_path / "alone", *flags)
    wanted = json.loads(alone)["losses"]
    for step, loss in (pair for it in losses for pair in it.items()):
        assert float(loss) == pytest.approx(wanted[step - 1], abs=1e-4), f"step {step}"


def test_a_job_that_cannot_use_its_gpus_does_not_train(slurm, user):
    # As on a node with no Vulkan driver.
    user.environment |= {it: "/dev/null" for it in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")}
    job = user.submit(gpus=2)
    assert slurm.wait_for_end(job, 120) == "FAILED"
    assert "this Slurm job was given GPUs" in user.log(job) and not losses_in(user.log(job))
