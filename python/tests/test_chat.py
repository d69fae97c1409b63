"""`coracle chat` at a terminal, and the flags that it shares with `generate`."""

import json
import os
import pty
import select

import chat_model
import pytest
from chat_model import run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, chat_model.write(folder)[1]


def prompts(result, tokenizer):
    return [tokenizer.decode(it["prompt_tokens"]) for it in result["turns"]]


def test_commands(tiny):
    lines = b"One\n/system Be brief\n/etc/hosts\n/clear\nTwo\n/exit\nThree\n"
    result = run("chat", tiny[0], "--device", "cpu", "--max-tokens", 1, piped=lines)
    first, second, third = prompts(result, tiny[1])
    assert "brief" not in first and all(it in second for it in ("One", "brief", "/etc/hosts"))
    assert "brief" in third and "One" not in third


def test_editing_history_pasting_and_ctrl_c(tiny, tmp_path):
    flags = "--device", "cpu", "--logit-bias", "0=-100", "--max-tokens", 3, "--json"
    child, terminal = pty.fork()
    if not child:
        os.dup2(os.open(tmp_path / "out", os.O_WRONLY | os.O_CREAT), 1)
        line = chat_model.command("chat", tiny[0], *flags)
        os.execve(line[0], line, chat_model.ENVIRONMENT | {"TERM": "xterm"})
    for keys in (b"bc\x01a\r", b"\x1b[Ad\r", b"\x1b[200~one\rtwo\x1b[201~\r", b"no\x03", b"\x04"):
        wait_for(terminal, b"\x1b[?2004h")
        os.write(terminal, keys)
    assert os.waitpid(child, 0)[1] == 0
    asked = prompts(json.loads((tmp_path / "out").read_text()), tiny[1])
    assert [it.split("user\n")[-1].split("<|")[0] for it in asked] == ["abc", "abcd", "one\ntwo"]


def test_ctrl_c_stops_the_reply_and_not_the_chat(tiny, gpu):
    letter = tiny[1].convert_tokens_to_ids("z")
    flags = "--device", gpu, "--logit-bias", f"{letter}=100", "--max-tokens", 1000
    child, terminal = pty.fork()
    if not child:
        line = chat_model.command("chat", tiny[0], *flags)
        os.execve(line[0], line, chat_model.ENVIRONMENT | {"TERM": "xterm"})
    for shown, keys in (
        (b"> ", b"Hi\r"),
        (b"zz", b"\x03"),
        (b"was stopped", b""),
        (b"> ", b"/exit\r"),
    ):
        wait_for(terminal, shown)
        os.write(terminal, keys)
    assert os.waitpid(child, 0)[1] == 0


def wait_for(terminal, text):
    shown = b""
    while not shown.endswith(text):
        assert select.select([terminal], [], [], 120)[0], shown
        shown += os.read(terminal, 1)


def test_stop_strings_scores_and_a_schema(tiny):
    def generate(*flags):
        return run("generate", tiny[0], "--device", "cpu", "--prompt", "Hi", *flags)

    schema = "--json-schema", '{"const": {"port": "Hull"}}'
    whole, stopped = generate(*schema, "--logprobs", 2), generate(*schema, "--stop", "Hull")
    assert (json.loads(whole["text"]), whole["stop_reason"]) == ({"port": "Hull"}, "complete")
    assert (stopped["text"], stopped["stop_reason"]) == (
        whole["text"].split("Hull")[0],
        "stop_string",
    )
    assert len(whole["logprobs"]) == len(whole["top_logprobs"]) == len(whole["tokens"])
