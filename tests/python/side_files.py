"""Records what the files beside tokenizer.json do: python side_files.py > side_files.jsonl.

The first line has some tokenizer.json files, and texts. Each other names one of those files, and
has the files beside it and what transformers then gives. tests/suite/text.rs reads it.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers as tk
from transformers import AutoTokenizer

TEXTS = ["ab Ab é e\u0301 船12 , a .", "<s>ab <x> ab<y>[MASK]ab </s> <new> <|endoftext|>", " ab\n"]
SHOW = "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ own_token }} {{ messages[0].content }}"


def finish(tokenizer: tk.Tokenizer, start: str) -> Any:
    tokenizer.add_special_tokens(["<s>", "</s>", "<x>"])
    tokenizer.add_tokens(["<y>"])
    known = [(start, tokenizer.token_to_id(start))]
    tokenizer.post_processor = tk.processors.TemplateProcessing(f"{start} $A", None, known)
    return json.loads(tokenizer.to_str())


def numbered(words: list[str]) -> dict[str, int]:
    return {word: at for at, word in enumerate(words)}


def stored() -> dict[str, Any]:
    """Each differs from what its class would build."""
    byte_level = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    used = {c for text in TEXTS for word, _ in byte_level.pre_tokenize_str(text) for c in word}
    words = numbered([*sorted(used), "ab", "Ġab", "12"])
    by_bytes = tk.Tokenizer(tk.models.BPE(words, [("a", "b"), ("Ġ", "ab"), ("1", "2")]))
    by_bytes.pre_tokenizer, by_bytes.decoder = byte_level, tk.decoders.ByteLevel()

    words = numbered(["<unk>", "<s>", "</s>", *"▁abA,.", "ab", "▁ab", "<0x0A>", "<0xC3>", "<0xA9>"])
    merges = [("a", "b"), ("▁", "ab")]
    pieces = tk.Tokenizer(tk.models.BPE(words, merges, unk_token="<unk>", byte_fallback=True))
    steps = [tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")]
    pieces.normalizer = tk.normalizers.Sequence(steps)
    pieces.decoder = tk.decoders.Replace("▁", " ")

    words = numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"aAeé船,.", "##b", "##12"])
    bert = tk.Tokenizer(tk.models.WordPiece(words, unk_token="[UNK]"))
    bert.normalizer = tk.normalizers.BertNormalizer(lowercase=False)
    bert.pre_tokenizer = tk.pre_tokenizers.BertPreTokenizer()
    bert.decoder = tk.decoders.WordPiece(cleanup=False)
    return {
        "bytes": finish(by_bytes, "<s>"),
        "pieces": finish(pieces, "<s>"),
        "bert": finish(bert, "[CLS]"),
    }


STORED = stored()
Case = tuple[str, str, dict[str, Any], dict[str, Any]]


def listed(name: str, **changes: dict[str, bool]) -> dict[str, Any]:
    """An added_tokens_decoder with the file's tokens, and one more."""
    tokens = {it["id"]: dict(it) for it in STORED[name]["added_tokens"]}
    tokens[max(tokens) + 1] = {"content": "<new>"}
    for token in tokens.values():
        token.pop("id", None)
        token.update(changes.get(token["content"].strip("<>"), {}))
    return {"added_tokens_decoder": tokens}


def cases() -> list[Case]:
    llama, gpt2 = {"tokenizer_class": "LlamaTokenizerFast"}, {"tokenizer_class": "GPT2Tokenizer"}
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    clean = {"clean_up_tokenization_spaces": True}
    force = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    stripped = {"content": "<new>", "lstrip": True, "rstrip": True}
    older = {"special_tokens_map.json": {"bos_token": "<x>", "pad_token": stripped}}
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    configs: list[tuple[str, str, dict[str, Any]]] = [
        ("bytes", "llama", {}),
        ("bytes", "llama", {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}),
        ("bytes", "llama", plain | {"add_prefix_space": True, "do_lower_case": True}),
        ("bytes", "llama", {"split_special_tokens": True}),
        ("bytes", "llama", clean),
        ("bytes", "llama", clean | force),
        ("bytes", "llama", {"eos_token": "<y>", "pad_token": "ab", "own_token": "<new>"}),
        ("bytes", "llama", {"additional_special_tokens": ["<new>", "<y>"]}),
        ("bytes", "llama", {"extra_special_tokens": {"own_token": "<new>"}}),
        ("bytes", "llama", {"pad_token": stripped | {"__type": "AddedToken"}}),
        ("bytes", "llama", listed("bytes", x={"rstrip": True}, y={"special": True})),
        ("bytes", "llama", gpt2 | {"add_prefix_space": True}),
        ("bytes", "llama", {"chat_template": named}),
        ("bytes", "gpt2", {"add_bos_token": False}),
        ("bytes", "gpt2", {"bos_token": None, "eos_token": "<y>"} | listed("bytes")),
        ("bytes", "gpt2", plain),
        ("bytes", "qwen2", plain),
        ("bytes", "qwen2", {"eos_token": "<x>"} | listed("bytes", x={"lstrip": True})),
        ("bytes", "qwen3", plain),
        ("bytes", "qwen3", {"add_prefix_space": True}),
        ("pieces", "llama", {}),
        ("pieces", "llama", llama),
        ("pieces", "llama", llama | {"legacy": True} | listed("pieces")),
        ("pieces", "llama", llama | {"add_prefix_space": False, "add_eos_token": True}),
        ("pieces", "mistral", llama | {"legacy": False}),
        ("pieces", "mixtral", llama | {"legacy": False}),
        ("pieces", "phi3", llama | {"legacy": False}),
        ("bytes", "phi3", gpt2),
        ("bytes", "granite", gpt2),
        ("bytes", "granitemoe", gpt2),
        ("bytes", "qwen3_moe", {}),
        ("bert", "bert", {}),
        ("bert", "bert", {"do_lower_case": False, "strip_accents": True}),
        ("bert", "bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", "bert", {"tokenizer_class": "DistilBertTokenizer", "sep_token": "</s>"}),
        ("bert", "bert", plain | clean | {"do_lower_case": True}),
    ]
    files: list[tuple[dict[str, Any], dict[str, Any]]] = [
        ({"bos_token": "<s>"}, older),
        ({"bos_token": "<s>"} | listed("bytes"), older),
        ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}}),
        ({}, {"added_tokens.json": {"<new>": 900, "b,": 901}}),
        ({"eos_token": "<new>"}, {"added_tokens.json": {"<new>": 900}}),
        (listed("bytes"), {"added_tokens.json": {"Ab": 900}}),
        ({}, {"chat_template.jinja": "ab", "chat_template.json": {"chat_template": "b"}}),
        ({}, {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "ab"}),
    ]
    return [(*it, {}) for it in configs] + [("bytes", "llama", *it) for it in files]


def record(name: str, model: str, config: dict[str, Any], others: dict[str, Any]) -> Any:
    own = {"config.json": {"model_type": model}, "tokenizer_config.json": config}
    own["tokenizer_config.json"] = {"chat_template": SHOW} | config
    files = {
        file: it if isinstance(it, str) else json.dumps(it) for file, it in (own | others).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        for file, text in (files | {"tokenizer.json": json.dumps(STORED[name])}).items():
            Path(folder, file).parent.mkdir(exist_ok=True)
            Path(folder, file).write_text(text)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer(text).input_ids for text in TEXTS]
    tools: list[Any] = [None, []]
    chat = [{"role": "user", "content": "ab"}]
    return {
        "stored": name,
        "files": files,
        "tokens": tokens,
        "decoded": [tokenizer.decode(it, skip_special_tokens=True) for it in tokens],
        "chats": [tokenizer.apply_chat_template(chat, it, tokenize=False) for it in tools],
    }


if __name__ == "__main__":
    print(json.dumps({"stored": STORED, "texts": TEXTS}))
    for case in cases():
        print(json.dumps(record(*case)))
