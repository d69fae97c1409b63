"""The images of native/packaging, built from this checkout."""

import json
import os
import pathlib
import re
import shutil
import tempfile

import pytest
from images import BASES, CONTAINERFILE, Store
from support import ROOT, run

GENERATE = "generate /model --prompt Hello --max-tokens 8 --temperature 0 --json".split()


@pytest.fixture(scope="module")
def store():
    # A folder that is named keeps its layers for the next run.
    if kept := os.environ.get("CORACLE_IMAGE_STORE"):
        yield Store(pathlib.Path(kept))
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Store(pathlib.Path(folder))


@pytest.fixture(scope="module")
def images(store):
    return {target: store.build(target) for target in ("cpu", "gpu")}


@pytest.fixture(scope="module")
def readable_model(model):
    """A copy that the image's user may read."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True)
        run("chmod", "-R", "a+rX", folder)
        yield folder


@pytest.fixture
def inside(store, images, readable_model):
    options = ["--volume", f"{readable_model}:/model:ro"]
    return lambda target, *command: store.run_in(images[target], *command, options=options)


@pytest.fixture(scope="module")
def wanted_tokens(program, model):
    words = [model if it == "/model" else it for it in GENERATE]
    tokens = json.loads(run(program, *words, "--device", "cpu"))["tokens"]
    assert len(tokens) == 8
    return tokens


@pytest.mark.parametrize(("target", "device"), [("cpu", "cpu"), ("gpu", "cpu"), ("gpu", "gpu")])
def test_it_generates_text(inside, wanted_tokens, target, device):
    reply = json.loads(inside(target, "coracle", *GENERATE, "--device", device))
    assert reply["tokens"] == wanted_tokens


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_it_runs_python_as_a_plain_user(inside, target):
    script = "import coracle, os; print(os.getuid(), coracle.tensor([1, 2]).sum().numpy())"
    assert inside(target, "python", "-c", script) == "1000 3"


def test_only_the_gpu_image_has_vulkan(inside):
    assert "gpu:0" not in inside("cpu", "coracle", "devices")
    drivers = inside("gpu", "ls", "/usr/share/vulkan/icd.d")
    assert "radeon" in drivers and "intel" in drivers


def test_it_trains_on_two_ranks(inside):
    text = "/usr/share/common-licenses/Apache-2.0"
    finetune = f"coracle finetune /model --data {text} --out tuned --steps 3 --seq-len 16 --json"
    mpirun = "mpirun -np 2 --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm"
    alone = json.loads(inside("cpu", *finetune.split()))
    together = json.loads(inside("cpu", *mpirun.split(), *finetune.split()))
    assert together["ranks"] == 2
    assert together["losses"] == pytest.approx(alone["losses"], abs=1e-4)


def test_apptainer_generates_text(store, images, readable_model, wanted_tokens, tmp_path):
    store.run("push", images["gpu"], f"oci-archive:{tmp_path}/coracle.tar")
    own = {"APPTAINER_CACHEDIR": str(tmp_path), "APPTAINER_CONFIGDIR": str(tmp_path)}
    options = {"cwd": tmp_path, "env": os.environ | own, "timeout": 1800}
    # For root, Apptainer asks for every capability, and root in a container lacks some. So the
    # image runs with none, as it does for a cluster's user, and its test comes after the build.
    definition = ROOT / "native/packaging/coracle.def"
    run("apptainer", "build", "--notest", "coracle.sif", definition, **options)
    # The variables of these tests name a Vulkan driver outside the image.
    plainly = ["--no-privs", "--no-home", "--cleanenv", "--bind", f"{readable_model}:/model"]
    plainly.append("coracle.sif")
    assert "cpu" in run("apptainer", "test", *plainly, **options)
    start = ["apptainer", "run", *plainly]
    reply = json.loads(run(*start, *GENERATE, "--device", "gpu", **options))
    assert reply["tokens"] == wanted_tokens
    (tmp_path / "coracle.tar").unlink()
    (tmp_path / "coracle.sif").unlink()


@pytest.mark.parametrize("base", BASES)
def test_debian_has_its_packages_for_ppc64le(store, base):
    """Nothing is built for that machine: apt only finds a way to install each list."""
    stages = CONTAINERFILE.read_text().partition("FROM ${BASE}")
    lists = re.findall(r"-recommends \\\n(.*) \\", stages[2] if base == "BASE" else stages[0])
    assert lists
    apt = "apt-get -o APT::Architecture=ppc64el -o APT::Architectures=ppc64el"
    apt += " -o Dir::State::status=/dev/null"
    script = f"{apt} update && {apt} install --simulate --no-install-recommends {' '.join(lists)}"
    assert "[ppc64el]" in store.run_in(store.make_base(BASES[base]), "sh", "-c", script)
