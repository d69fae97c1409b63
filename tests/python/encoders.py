"""What sentence-transformers gives for random models that it saves now, or for published ones.

    python tests/python/encoders.py FOLDER [MODEL]

It prints a line of JSON for each model.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from family_models import randomise, text_config
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

TEXTS = [
    "A coracle is a small, round boat.",
    "Ein Boot aus Weiden, 小舟, très léger!",
    " ".join(f"Fisher {at} paddles {at * at} miles." for at in range(90)),
    "x",
]
PAIRS = [["What is a coracle?", it] for it in TEXTS] + [[TEXTS[2], TEXTS[2][:900]]]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "layer_norm_eps": 1e-3,
}
# The settings of each type, and a published model whose tokenizer it takes.
ENCODERS: dict[str, tuple[dict[str, Any], str]] = {
    "bert": (SIZES, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": (
        {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 200},
        "distilbert/distilbert-base-uncased",
    ),
    "mpnet": (SIZES, "sentence-transformers/all-mpnet-base-v2"),
    "roberta": (SIZES | {"type_vocab_size": 1}, "FacebookAI/roberta-base"),
    "xlm-roberta": (SIZES | {"type_vocab_size": 1}, "FacebookAI/xlm-roberta-base"),
}


def report(model: str) -> None:
    if "cross" in model:
        scores = CrossEncoder(model, device="cpu").predict(PAIRS).reshape(len(PAIRS), -1)
        print(json.dumps({"model": model, "pairs": PAIRS, "rows": scores.tolist()}))
    else:
        vectors = SentenceTransformer(model, device="cpu").encode(TEXTS)
        print(json.dumps({"model": model, "texts": TEXTS, "rows": vectors.tolist()}))


def make(folder: Path, maker: Any, config: Any, tokenizer: Any) -> None:
    torch.manual_seed(2)
    config.vocab_size = len(tokenizer)
    model = maker.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    tokenizer.model_max_length = 190
    tokenizer.save_pretrained(folder)
    report(str(folder))


def make_all(root: Path) -> None:
    for at, (kind, (settings, source)) in enumerate(ENCODERS.items()):
        tokenizer = AutoTokenizer.from_pretrained(source)
        config = AutoConfig.for_model(kind, **settings, num_labels=1 + at % 3)
        make(root / kind, AutoModel, config, tokenizer)
        make(root / f"cross-{kind}", AutoModelForSequenceClassification, config, tokenizer)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    for family in ["qwen3_moe", "lfm2"]:
        make(root / family, AutoModelForCausalLM, text_config(family), tokenizer)
    # As embedding models are published: without a head, and with modules.
    saved = SentenceTransformer(str(root / "qwen3_moe"), device="cpu")
    saved.save(str(root / "modules"), create_model_card=False)
    report(str(root / "modules"))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        report(sys.argv[2])
    else:
        make_all(Path(sys.argv[1]))
