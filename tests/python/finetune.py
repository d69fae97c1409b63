"""The other side of native/tests/cli/finetune.rs: python finetune.py BASE START CHATS LENGTH STEPS.

It trains START, which is a model or an adapter for BASE, on all the chats as one batch, and prints
the losses.
"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def example(tokenizer, messages, length):
    def tokens(count, asks):
        text = tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=asks
        )
        return tokenizer.encode(text, add_special_tokens=False)

    ids = tokens(len(messages), False)
    labels = [-100] * len(ids)
    for at in range(1, len(messages), 2):
        said = slice(len(tokens(at, True)), len(tokens(at + 1, False)))
        labels[said] = ids[said]
    return torch.tensor([ids[: length + 1]]), torch.tensor(labels[1 : length + 1])


def main(base, start, chats, length, steps):
    is_adapter = (Path(start) / "adapter_config.json").exists()
    model, report = AutoModelForCausalLM.from_pretrained(
        base if is_adapter else start, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    if is_adapter:
        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(start)
    lines = Path(chats).read_text().splitlines()
    batch = [example(tokenizer, json.loads(line)["messages"], int(length)) for line in lines]
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=5e-5)
    losses = []
    for _ in range(int(steps)):
        logits = torch.cat([model(ids).logits[0, :-1] for ids, _ in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([it for _, it in batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
