"""A tiny chat model with random weights, and the command that runs it."""

import contextlib
import json
import os
import subprocess
import sys

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content or '' }}"
    "{% for call in it.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = "system user assistant A coracle is a small round boat that floats on the river. What is it?"
ENVIRONMENT = {**os.environ, "CORACLE_AUTOTUNE": "0"}


def write(folder, width=64, dtype=torch.float32):
    bytes_ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = tokenizers.Tokenizer(tokenizers.models.BPE())
    words.pre_tokenizer, words.decoder = bytes_, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|im_end|>", "<|im_start|>"],
        initial_alphabet=bytes_.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator([TEXT], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=1.5 / width**0.5,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config).eval().to(dtype)
    model.save_pretrained(folder)
    return model, tokenizer


def command(*words):
    return [sys.executable, "-m", "coracle", *map(str, words)]


def run(*words, piped=b""):
    """What the command prints with --json."""
    line = command(*words, "--json")
    done = subprocess.run(line, input=piped, capture_output=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def refusal(*words):
    done = subprocess.run(command(*words), input="", capture_output=True, text=True)
    assert done.returncode in (1, 2) and "panicked" not in done.stderr, done.stderr
    return done.stderr


@contextlib.contextmanager
def serving(*words, log=subprocess.DEVNULL):
    """The server's process, with its `url`."""
    line = command("serve", *words, "--port", 0, "--precision", "highest", "--json")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, env=ENVIRONMENT) as server:
        try:
            server.url = json.loads(server.stdout.readline())["url"]
            yield server
        finally:
            server.terminate()
