"""Records what transformers computes for a tiny OLMo 2, the family that examples/olmo adds.

    python tests/python/tiny_olmo.py > tests/python/tiny_olmo.json

The record has the form of those in tiny_models.jsonl.
"""

import json

import torch
from tiny_models import LLAMA, record

if __name__ == "__main__":
    print(json.dumps(record("olmo2", "olmo2", torch.bfloat16, LLAMA), separators=(",", ":")))
