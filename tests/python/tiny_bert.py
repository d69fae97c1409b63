"""Records the embeddings that transformers computes with a tiny BERT.

    python tests/python/tiny_bert.py > tests/python/tiny_bert.json

The record has the form of those in tiny_models.jsonl. Its "logits" are the mean and then the first
state, scaled to length 1, for each prefix of the tokens that LENGTHS names.
"""

import json

import torch
from tiny_models import weight
from transformers import BertConfig, BertModel

TOKENS = list(b"Pack_my_box_with_five_dozen_liquor_jugs!")
LENGTHS = [1, 17, 40]

config = BertConfig(
    vocab_size=260,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=40,
)
model = BertModel(config, add_pooling_layer=False).eval()
shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
model.load_state_dict({name: weight(name, shape) for name, shape in shapes.items()})
states = [model(torch.tensor([TOKENS[:length]])).last_hidden_state[0] for length in LENGTHS]
pooled = torch.stack([it.mean(0) for it in states] + [it[0] for it in states])
vectors = torch.nn.functional.normalize(pooled).tolist()
record = {
    "name": "bert",
    "config": json.loads(config.to_json_string()),
    "files": 1,
    "shapes": {name: list(shape) for name, shape in shapes.items()},
    "tokens": TOKENS,
    "logits": [[round(value, 6) for value in vector] for vector in vectors],
}
print(json.dumps(record, separators=(",", ":")))
