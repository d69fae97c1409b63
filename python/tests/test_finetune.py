"""From data as people have it to a model that other programs run."""

import csv
import gzip
import io
import json
import os
import pathlib
import subprocess

import chat_model
import numpy as np
import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from chat_model import refusal, run
from conftest import require

PAIRS = [
    (f'What is {it}, "then"?\n\nA boat; é', f"It is {it * it},\nno more" + "." * it)
    for it in range(12)
]


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def in_parts(*pair):
    return [it | {"content": [{"type": "text", "text": it["content"]}]} for it in turns(*pair)]


LAYOUTS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"messages": in_parts(q, a)},
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "alpaca": lambda q, a: dict(
        zip(("instruction", "input"), q.split("\n\n"), strict=True), output=a, text="no"
    ),
    "lists": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "completion": lambda q, a: {"Prompt": q, "Completion": a},
}


def as_csv(records, separator=",", above=""):
    table = csv.writer(text := io.StringIO(), delimiter=separator)
    table.writerow(records[0])
    table.writerows(
        [it if isinstance(it, str) else json.dumps(it) for it in row.values()] for row in records
    )
    return (above + text.getvalue()).encode()


def as_parquet(records, compression="snappy"):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, compression=compression)
    return file.getvalue()


FORMATS = {
    "a.jsonl": lambda records: "\n".join(map(json.dumps, records)).encode(),
    "a.json": lambda records: json.dumps(records, indent=2).encode(),
    "a.csv": as_csv,
    "b.csv": lambda records: as_csv(records, ";", "\ufeffText;\r\n;\r\n"),
    "a.tsv.gz": lambda records: gzip.compress(as_csv(records, "\t")),
    "a.parquet": as_parquet,
    "b.parquet": lambda records: as_parquet(records, "zstd"),
}


class Job:
    def __init__(self, folder):
        self.folder, self.base = folder, folder / "base"
        self.model, self.tokenizer = chat_model.write(self.base)
        self.data = self.file("data.csv", as_csv([LAYOUTS["completion"](*it) for it in PAIRS]))

    def file(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def line(self, out, flags, data=None):
        device = () if "--device" in flags else ("--device", "cpu")
        return (
            "finetune",
            self.base,
            "--data",
            data or self.data,
            "--out",
            self.folder / out,
            *flags.split(),
            *device,
        )

    def tune(self, *arguments, piped=b""):
        return run(*self.line(*arguments), piped=piped)

    def loss(self, model, pairs):
        """PyTorch's mean over the tokens of the answers."""
        losses = []
        for pair in pairs:
            asked = self.tokenizer.apply_chat_template(turns(*pair)[:1], add_generation_prompt=True)
            tokens = torch.tensor(self.tokenizer.apply_chat_template(turns(*pair))["input_ids"])
            each = torch.nn.functional.cross_entropy(
                model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
            )
            losses.append(each[len(asked["input_ids"]) - 1 :])
        return torch.cat(losses).mean()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_every_layout_and_format_gives_the_same_losses(job):
    wanted = job.tune("first", "--steps 3")["losses"]
    for layout, record in LAYOUTS.items():
        records = [record(*it) for it in PAIRS]
        for name, write in FORMATS.items():
            got = job.tune(layout + name, "--steps 3", job.file(name, write(records)))
            assert got["losses"] == wanted, (layout, name)
        for at, write in enumerate((as_csv, as_parquet)):
            assert (
                job.tune(f"{layout}{at}", "--steps 3", "-", piped=write(records))["losses"]
                == wanted
            )
    renamed = job.file(
        "c.csv", as_csv([{"Frage": q, "output": "no", "Antwort": a} for q, a in PAIRS])
    )
    assert "--column" in refusal(*job.line("c", "--steps 3", renamed))
    assert (
        job.tune("c", "--steps 3 --column prompt=Frage --column completion=Antwort", renamed)[
            "losses"
        ]
        == wanted
    )


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote is not closed"),
        ("prompt,completion\n\na,b, c\n", "line 3: this row has 3 cells"),
        ("prompt,completion\na\n", "line 2: this row has 1 cells"),
        ("prompt,answer,output\na,b,c\n", "both"),
        ("prompt,output,output\na,b,c\n", "two columns"),
    ],
)
def test_an_ambiguous_table_is_refused(job, table, cause):
    assert cause in refusal(*job.line("out", "--steps 1", job.file("a.csv", table.encode())))


def test_the_arguments_of_a_call_are_the_same_in_every_form(job):
    def records(pack):
        calls = [{"function": {"name": "f", "arguments": pack(it)}} for it in ({"a": 1}, {"b": 2})]
        return [
            {"messages": [turns("Hi", "")[0], {"role": "assistant", "tool_calls": [it]}]}
            for it in calls
        ]

    for name, pack in (("a.jsonl", dict), ("a.jsonl", json.dumps), ("a.parquet", dict)):
        found = job.tune("out", "--dry-run", job.file(name, FORMATS[name](records(pack))))
        assert '⟦{"name": "f", "arguments": {"a": 1}}<' in found["example"]["text"]


def test_a_dry_run_marks_what_is_learned_and_counts_what_is_not(job):
    table = f"question,answer\nWhat is it?,A boat\nNothing,\nLong,{'é' * 40}\n{'é' * 40},Lost\n"
    found = job.tune("out", "--dry-run --seq-len 40", job.file("a.csv", table.encode()))
    text = "<|im_start|>user\nWhat is it?<|im_end|>\n<|im_start|>assistant\n⟦A boat<|im_end|>\n⟧"
    assert (
        found["example"]["text"],
        found["examples"],
        found["cut"],
        found["nothing_to_learn"],
    ) == (text, 2, 2, 2)
    assert job.tune("out", "--dry-run --raw")["example"]["text"] == "{}⟦{}<|im_end|>⟧".format(
        *PAIRS[0]
    )
    assert not (job.folder / "out").exists()


@pytest.mark.parametrize("more", ["--micro-batch 5", "--pack --seq-len 200 --micro-batch 2"])
def test_the_recipe_takes_pytorchs_steps(job, device, more):
    flags = "--epochs 5 --batch-size 12 --lr 2e-3 --warmup 2 --schedule linear"
    flags += " --max-grad-norm 0.5 --weight-decay 3"
    flags = flags.replace("--epochs", "--steps") if "--pack" in more else flags
    held_out = job.file("held.csv", as_csv([LAYOUTS["completion"]("Why?" * 30, "It floats.")]))
    got = job.tune(
        "out", f"{flags} {more} --validation {held_out} --device {device} --precision highest"
    )
    optimizer, losses, validated = torch.optim.AdamW(job.model.parameters(), weight_decay=3), [], []
    for factor in (1 / 2, 1, 1, 2 / 3, 1 / 3):
        optimizer.param_groups[0]["lr"] = 2e-3 * factor
        validated.append(job.loss(job.model, [("Why?" * 30, "It floats.")]).item())
        (loss := job.loss(job.model, PAIRS)).backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    np.testing.assert_allclose(got["losses"], losses, atol=1e-3)
    np.testing.assert_allclose([it["loss"] for it in got["validation"][:5]], validated, atol=1e-3)


def test_a_run_resumes_with_its_recipe(job):
    flags = "--lora-rank 4 --lora-dropout 0.3 --pack --warmup 3 --max-grad-norm 1"
    flags += " --validation-share 0.2 --lr 1e-2"
    wanted = job.tune("whole", f"{flags} --steps 5")["losses"]
    assert job.tune("parts", f"{flags} --steps 2")["losses"] == wanted[:2]
    assert "had --warmup 3, not 4" in refusal(*job.line("parts", "--resume --steps 5 --warmup 4"))
    assert job.tune("parts", "--resume --steps 5")["losses"] == wanted[2:]
    assert job.tune("plain", flags.replace("0.3", "0") + " --steps 5")["losses"][2:] != wanted[2:]


def test_the_best_checkpoint_is_that_of_the_lowest_validation_loss(job):
    held_out = job.file("held.csv", as_csv([LAYOUTS["completion"](PAIRS[0][0], "It is a river.")]))
    got = job.tune("out", f"--epochs 12 --lr 5e-3 --validation {held_out}")
    best = min(got["validation"][1:], key=lambda it: it["loss"])
    assert got["steps"] == 36 > got["best"]["step"] == best["step"]
    kept = transformers.AutoModelForCausalLM.from_pretrained(got["best"]["path"])
    assert abs(job.loss(kept, [(PAIRS[0][0], "It is a river.")]) - best["loss"]) < 1e-3


def tuned(job):
    flags = "--lora-rank 4 --lora-alpha 24 --lora-targets q_proj,k_proj,down_proj --lr 1e-2"
    job.tune("adapter", f"{flags} --epochs 30 --validation-share 0.2")
    return job.base, "--adapter", job.folder / "adapter"


def test_a_merged_model_has_the_logits_of_peft(job, device):
    source, tokens = tuned(job), torch.arange(2, 40)[None]
    run(
        "export",
        *source,
        "--out",
        job.folder / "merged",
        "--device",
        device,
        "--gpu-memory",
        "3MiB",
    )
    before = job.model(tokens).logits
    adapted = peft.PeftModel.from_pretrained(job.model, source[2])
    assert (
        adapted.active_peft_config.lora_alpha,
        len(adapted.active_peft_config.target_modules),
    ) == (24, 3)
    merged = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "merged")
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)
    assert (merged(tokens).logits - before).abs().max() > 0.1
    assert (
        transformers.AutoTokenizer.from_pretrained(job.folder / "merged").chat_template
        == chat_model.TEMPLATE
    )
    assert "exists already" in refusal(
        "export", *source, "--out", job.folder / "merged", "--device", "cpu"
    )


def test_the_dtype_is_kept_and_a_gguf_file_runs_alike(job):
    source, flags = tuned(job), ("--prompt", PAIRS[1][0], "--max-tokens", 20, "--device", "cpu")
    run("export", *source, "--out", job.folder / "a.gguf", "--device", "cpu")
    assert (
        run("generate", job.folder / "a.gguf", *flags)["tokens"]
        == run("generate", *source, *flags)["tokens"]
    )
    chat_model.write(job.base, dtype=torch.bfloat16)
    (job.folder / "half").mkdir()
    job.file("half/.coracle-1-0.incomplete", b"of an export that was interrupted")
    run("export", *source, "--out", job.folder / "half", "--device", "cpu")
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(job.folder / "half").dtype
        == torch.bfloat16
    )


@pytest.mark.full
def test_llama_cpp_gives_the_same_tokens(job):
    require("llama", programs := os.environ.get("CORACLE_LLAMA_CPP"))
    source, file, socket = tuned(job), job.folder / "a.gguf", job.folder / "llama.sock"
    run("export", *source, "--out", file, "--device", "cpu")
    line = [
        pathlib.Path(programs, "llama-server"),
        "-m",
        file,
        "--host",
        socket,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
    ]

    def ask(path, body):
        curl = (
            "curl",
            "-sf",
            "--retry",
            "20",
            "--retry-all-errors",
            "--retry-delay",
            "1",
            "--unix-socket",
            socket,
        )
        return json.loads(
            subprocess.check_output([*curl, "-d", json.dumps(body), f"http://localhost/{path}"])
        )

    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as server:
        try:
            for question, _ in PAIRS[:4]:
                ours = run(
                    "generate", *source, "--prompt", question, "--max-tokens", 20, "--device", "cpu"
                )
                prompt = ask("apply-template", {"messages": turns(question, "")[:1]})["prompt"]
                assert (
                    ask("tokenize", {"content": prompt, "add_special": True})["tokens"]
                    == ours["prompt_tokens"]
                )
                options = {
                    "temperature": 0,
                    "n_predict": 20,
                    "return_tokens": True,
                    "repeat_penalty": 1,
                }
                assert ask("completion", {"prompt": prompt, **options})["tokens"] == ours["tokens"]
        finally:
            server.terminate()
