"""Language models, embedding models and the command, on tiny models that transformers writes."""

import json
import subprocess
import sys

import coracle
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from architectures import build

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{it}" for it in range(95))]
TEMPLATE = "{% for it in messages %}w1 {{ it.content }} {% endfor %}w2"


def saved(model, folder):
    words = tokenizers.models.WordLevel({it: at for at, it in enumerate(WORDS)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = build("LlamaForCausalLM")[0], tmp_path_factory.mktemp("llama")
    tokenizer = saved(model, folder)
    prompt = tokenizer("w1 w7 w8 w2", return_tensors="pt")["input_ids"]
    return folder, model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 4:].tolist()


def test_a_language_model_streams_the_tokens_of_transformers(llama, device):
    folder, wanted = llama
    model = coracle.LanguageModel(folder, device)
    pieces = list(model.stream("w7 w8", max_tokens=8))
    assert [it.token for it in pieces] == wanted
    assert [it.stop for it in pieces] == [None] * 7 + ["length"]
    text = "".join(map(str, pieces))
    assert text.split() == model.decode(wanted).split() == [WORDS[it] for it in wanted]
    assert model.generate([{"role": "user", "content": "w7 w8"}], max_tokens=8) == text
    assert model.generate("w1 w7 w8 w2", raw=True, max_tokens=8) == text
    # Two replies may be written side by side.
    both = zip(model.stream("w7 w8", max_tokens=8), model.stream("w9", max_tokens=8), strict=True)
    assert [it.token for it, _ in both] == wanted
    drawn = [model.generate("w7", max_tokens=8, temperature=5, seed=it) for it in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    with pytest.raises(ValueError, match="role"):
        model.stream([{"content": "w7"}])


def test_an_embedding_model_gives_the_means_of_transformers(tmp_path, device):
    bert = build("BertForMaskedLM")[0].bert
    tokenizer, texts = saved(bert, tmp_path), ["w1 w2 w3", "w9"]
    states = [bert(**tokenizer(it, return_tensors="pt"))[0].detach() for it in texts]
    model = coracle.EmbeddingModel(tmp_path, device)
    np.testing.assert_allclose(
        model.embed(texts), torch.cat([it.mean(1) for it in states]), atol=1e-4
    )
    assert np.linalg.norm(model.embed("w9", normalize=True)) == pytest.approx(1)
    with pytest.warns(UserWarning, match="cut"):
        model.embed("w1 " * 600)


def test_the_command(llama):
    folder, wanted = llama
    command = [
        sys.executable,
        "-m",
        "coracle",
        "generate",
        "--device",
        "cpu",
        "--json",
        "--prompt",
        "w7 w8",
    ]
    printed = subprocess.check_output(
        [*command, "--max-tokens", "8", folder], stdin=subprocess.DEVNULL
    )
    assert json.loads(printed)["tokens"] == wanted
    failed = subprocess.run(
        [*command, folder / "none"], stdin=subprocess.DEVNULL, capture_output=True
    )
    assert failed.returncode == 1 and failed.stderr.splitlines()[-1].startswith(b"error: ")
