"""These tests need Linux and root. `cargo xtask test --full` installs what they use, and names the
command in CORACLE_PROGRAM and a tiny language model in CORACLE_TINY_MODEL."""

import json
import os
import pathlib

import pytest


def named_path(variable):
    if variable not in os.environ:
        pytest.fail(f"{variable} is not set; run `cargo xtask test --only image,slurm,namespaces`")
    return pathlib.Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def program():
    """A `coracle` command that has MPI."""
    return named_path("CORACLE_PROGRAM")


@pytest.fixture(scope="session")
def model():
    return named_path("CORACLE_TINY_MODEL")


@pytest.fixture
def chats(tmp_path):
    def chat(number):
        turns = [("user", f"{number}+1?"), ("assistant", f"It is {number + 1}.")]
        return json.dumps({"messages": [{"role": who, "content": it} for who, it in turns]})

    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(map(chat, range(600))))
    return path
