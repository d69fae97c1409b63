"""Converts models that family_models.py made to f32 GGUF files, by llama.cpp's own converter.

    python tests/python/family_files.py LLAMA_CPP_SOURCE FOLDER...

Each FOLDER gets a `model.gguf`.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def add_bytes_as_tokens(model: Any) -> None:
    """The converter knows only the vocabularies of published models."""
    tokens = list(json.loads((model.dir_model / "tokenizer.json").read_text())["model"]["vocab"])
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list(tokens)
    model.gguf_writer.add_token_types([1] * len(tokens))
    model.gguf_writer.add_token_merges(["a b"])


def convert(source: Path, folders: list[Path]) -> None:
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    conversion, gguf = map(importlib.import_module, ["conversion", "gguf"])
    # The class for Ministral 3 hands its work to one that descends from this.
    conversion.get_model_class("LlamaForCausalLM").set_vocab = add_bytes_as_tokens
    for folder in folders:
        kind = json.loads((folder / "config.json").read_text())["architectures"][0]
        maker = conversion.get_model_class(kind)
        maker.set_vocab = add_bytes_as_tokens
        maker.no_mtp = True
        maker(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True).write()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), [Path(it) for it in sys.argv[2:]])
