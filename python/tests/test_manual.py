"""Runs the manual's `coracle` commands and its Python, as a reader of each page would."""

import contextlib
import functools
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import require

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.full

# By page, a text in each command or block that is left out, and the reason. All others are run.
NOT_RUN = {
    "clusters.md": {"srun ": "the stage `slurm` runs it"},
    "containers.md": {
        "podman ": "it needs a container engine and the built image",
        "apptainer ": "it needs Apptainer and the built image",
    },
    "graphs.md": {"torch_geometric": "test_the_export_of_cora runs it"},
}
# It runs their Python, and checks what that prints.
IN_TEST_GUIDE = {"python.md", "pytorch.md"}
# By page, what it promises that its commands print, in this order.
PROMISED = {
    "README.md": ["Paris"],
    "command-line.md": ["Paris", '"city"'],
    "fine-tuning.md": ["⟦", "The first ferry leaves at 6:40.", "A ticket costs 3 pounds."],
    "server.md": ["chat.completion", "Paris", '"embedding"'],
}
TYPED_IN_CHAT = "What is the capital of France?\n/exit\n"
ADDRESS = "http://127.0.0.1:8080"
# For each command, on a software GPU.
SECONDS = 1800


def write_chats(path):
    def chat(number):
        question = {"role": "user", "content": f"What follows {number}?"}
        return {"messages": [question, {"role": "assistant", "content": f"{number + 1}."}]}

    path.write_text("".join(json.dumps(chat(it)) + "\n" for it in range(64)))


def write_classifier(path):
    """An ONNX model that gives the mean of each channel of `images`."""

    def field(number, *parts):
        body = b"".join(parts)
        assert len(body) < 128, "a length must fit in one byte"
        return bytes([number << 3 | 2, len(body)]) + body

    # The environment has no `onnx`, so these are the fields of onnx.proto, by their numbers.
    floats = field(2, field(1, b"\x08\x01"))
    node = field(1, field(1, b"images"), field(2, b"scores"), field(4, b"GlobalAveragePool"))
    ports = field(11, field(1, b"images"), floats) + field(12, field(1, b"scores"), floats)
    ir_version, opset = b"\x08\x08", field(8, b"\x10\x11")
    path.write_bytes(ir_version + field(7, node, ports) + opset)


def write_text(path):
    shutil.copy(ROOT / "README.md", path)


# The files that a page may take for granted.
GIVEN = {
    "README.md": write_text,
    "text.txt": write_text,
    "chats.jsonl": write_chats,
    "model.onnx": write_classifier,
    "classifier.onnx": write_classifier,
    "images.npy": lambda path: np.save(path, np.ones((1, 3, 8, 8), np.float32)),
}


def concerns_the_command(line):
    """Whether it calls `coracle`, asks its server or writes a file. Installs and builds do not."""
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'|\s#.*", "", line)
    calls = re.search(r"(^|[\s/])coracle(\.sif)? +([a-z]|--help|--version)", unquoted)
    return bool(calls) or line.startswith("cat > ") or (line.startswith("curl") and ADDRESS in line)


def commands_of(script):
    script = re.sub(r"\\\n\s*", "", script).replace("cargo run --release -- ", "coracle ")
    # A here-document belongs to the line that starts it.
    lines = re.finditer(r"^.*<<'?(\w+)'?\n(?s:.*?)\n\1$|^[^#\n].*", script, re.MULTILINE)
    return [("shell", it[0]) for it in lines if concerns_the_command(it[0])]


def steps_of(text):
    """The language and the code of each command and each Python block, in order."""
    steps = []
    for at, part in enumerate(text.split("```")):
        language, _, code = part.partition("\n")
        if at % 2 == 0:
            steps += commands_of("\n".join(re.findall(r"^    (.*)", part, re.MULTILINE)))
        elif language == "bash":
            steps += commands_of(code)
        elif language == "python":
            steps.append(("python", code))
    return steps


def steps_to_run(page):
    return [
        (language, code)
        for language, code in steps_of(page.read_text(encoding="utf-8"))
        if not any(it in code for it in NOT_RUN.get(page.name, ()))
        and not (language == "python" and page.name in IN_TEST_GUIDE)
    ]


def environment_in(folder):
    """One whose `coracle` is the package under test, with a cache of its own."""
    program = folder / "coracle"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m coracle "$@"\n')
    program.chmod(0o755)
    mpi = [Path(it).parent for it in [os.environ.get("CORACLE_MPIRUN")] if it]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, [folder, *mpi, os.environ["PATH"]])),
        "CORACLE_CACHE": str(folder / "cache"),
        "CORACLE_AUTOTUNE": "0",
        "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        # Open MPI must run on one small machine, perhaps as root.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
    }


# Runs each line of its input as a block of code, and answers with what the block printed.
INTERPRETER = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(line), names)
    print(json.dumps(printed.getvalue()), flush=True)
"""


class Reader(contextlib.ExitStack):
    """Follows a page in one folder. What fails leaves its stderr in pytest's report."""

    def __init__(self, folder, environment):
        super().__init__()
        self.folder, self.environment = folder, environment
        self.server = self.url = None

    def start(self, *words):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        process = subprocess.Popen(
            words, cwd=self.folder, env=self.environment, start_new_session=True, **pipes
        )
        self.enter_context(process)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    @functools.cached_property
    def interpreter(self):
        return self.start(sys.executable, "-c", INTERPRETER)

    def follow(self, language, code):
        """Returns what the step printed."""
        for name in GIVEN.keys() & set(re.findall(r"[\w.-]+", re.sub(r"--out \S+", "", code))):
            if not (self.folder / name).exists():
                GIVEN[name](self.folder / name)
        if ADDRESS in code:
            assert self.url, f"the page has started no server for {code}"
            code = code.replace(ADDRESS, self.url)
        if language == "python":
            return self.run_python(code)
        return self.serve(code) if code.startswith("coracle serve") else self.run_command(code)

    def run_python(self, code):
        print(json.dumps(code), file=self.interpreter.stdin, flush=True)
        answer = self.interpreter.stdout.readline()
        assert answer, f"this block failed:\n{code}"
        return json.loads(answer)

    def run_command(self, line):
        line = re.sub(r"^curl", "curl --silent --show-error --fail-with-body", line)
        assert "--remove" not in line, "it would take a model from the developer's own cache"
        is_chat = re.search(r"coracle chat\b", line)
        process = self.start("bash", "-o", "pipefail", "-c", line)
        printed, _ = process.communicate(TYPED_IN_CHAT if is_chat else "", SECONDS)
        assert process.returncode == 0, f"{line}\n{printed}"
        assert printed.strip() or line.startswith("cat"), f"{line} printed nothing"
        return printed

    def serve(self, line):
        """It takes a free port, since another program may have the page's."""
        self.stop_server()
        self.server = self.start("coracle", *shlex.split(line, comments=True)[1:], "--port", "0")
        printed = self.server.stdout.readline()
        assert printed.startswith("listening on http://127.0.0.1:"), line
        self.url = printed.split()[-1]
        return printed + self.run_command(f"curl {self.url}/v1/models")

    def stop_server(self):
        if self.server:
            self.server.send_signal(signal.SIGINT)
            assert self.server.wait(SECONDS) == 0


@pytest.mark.parametrize("page", [it for it in PAGES if steps_to_run(it)], ids=lambda it: it.name)
def test_a_page_can_be_followed(page, gpu, tmp_path, tmp_path_factory):
    require("bash", os.name == "posix" and shutil.which("bash"))
    tools, printed = tmp_path_factory.mktemp("tools"), ""
    with Reader(tmp_path, environment_in(tools)) as reader:
        for language, code in steps_to_run(page):
            print(code)
            output = reader.follow(language, code)
            print(output)
            printed += output
        reader.stop_server()
    assert re.search(".*".join(map(re.escape, PROMISED.get(page.name, []))), printed, re.DOTALL)
    # Tuned models take gigabytes, and pytest keeps the folders of its last runs.
    shutil.rmtree(tmp_path)
    shutil.rmtree(tools)


def write_planetoid(folder, features, labels, neighbours):
    """Cora's raw files, with 8 nodes for training, 500 for validation and the rest for testing."""
    folder.mkdir(parents=True)
    contents = {"graph": neighbours}
    for prefix, nodes in {"": slice(8), "all": slice(508), "t": slice(508, None)}.items():
        contents[f"{prefix}x"] = features[nodes]
        contents[f"{prefix}y"] = np.eye(7)[labels[nodes]]
    for name, content in contents.items():
        (folder / f"ind.cora.{name}").write_bytes(pickle.dumps(content))
    np.savetxt(folder / "ind.cora.test.index", range(508, len(labels)), "%d")


def test_the_export_of_cora(tmp_path):
    """PyTorch Geometric downloads nothing if its files are there, so they hold a made-up graph."""
    python = os.environ.get("CORACLE_GEOMETRIC")
    require("PyTorch Geometric", python)
    nodes = np.arange(520)
    features, labels = np.stack([nodes, -nodes], 1), nodes % 7
    pairs = {node: [node ^ 1] for node in nodes.tolist()}
    write_planetoid(tmp_path / "planetoid/Cora/raw", features, labels, pairs)
    [(_, code)] = steps_of((ROOT / "docs/graphs.md").read_text(encoding="utf-8"))
    subprocess.run([python, "-c", code], cwd=tmp_path, check=True, timeout=SECONDS)

    # These are the arrays that the example `gcn` reads.
    saved = {name: array.tolist() for name, array in np.load(tmp_path / "cora.npz").items()}
    assert sorted(zip(*saved.pop("edge_index"), strict=True)) == [(it, it ^ 1) for it in nodes]
    splits = dict(zip(["train", "val", "test"], np.split(nodes, [8, 508]), strict=True))
    wanted = {"x": features, "y": labels, **splits}
    assert saved == {name: array.tolist() for name, array in wanted.items()}


def test_the_lists_name_what_the_manual_has():
    steps = {it.name: steps_of(it.read_text(encoding="utf-8")) for it in PAGES}
    for page, texts in NOT_RUN.items():
        for text in texts:
            assert any(text in code for _, code in steps[page]), f"{page} has no {text}"
    assert all(steps[it] for it in [*PROMISED, *IN_TEST_GUIDE])


def test_commands_are_found_however_they_are_written():
    page = (
        "Say `coracle devices`.\n\n    pip install ./python\n    git clone URL coracle\n"
        "    cargo run --release -- chat \\\n        --raw\n    echo a | A=1 coracle embed b\n"
        "```bash\n# coracle check\ncat > a <<'END'\ncoracle b\nEND\nsrun coracle devices\n```\n"
        "```python\nif a:\n    coracle = b\n```\n"
    )
    assert steps_of(page) == [
        ("shell", "coracle chat --raw"),
        ("shell", "echo a | A=1 coracle embed b"),
        ("shell", "cat > a <<'END'\ncoracle b\nEND"),
        ("shell", "srun coracle devices"),
        ("python", "if a:\n    coracle = b\n"),
    ]
