"""Prints a published model's greedy reply in transformers, with the logits before it, as JSON.

python tests/python/published_model.py MODEL
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is a coracle?"},
]

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
with torch.no_grad():
    logits = model(torch.tensor([prompt])).logits[0, -1].tolist()
    whole = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
reply = whole[0, len(prompt) :].tolist()
print(json.dumps({"chat": CHAT, "prompt": prompt, "logits": logits, "reply": reply}))
