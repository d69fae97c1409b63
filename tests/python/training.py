"""Records PyTorch's losses over twenty steps of the models in tests/suite/networks.rs.

python tests/python/training.py > tests/python/training.jsonl
"""

import json
import math

import torch
from noise import noise
from torch import nn

STEPS, WARMUP, SETTLING = 20, 4, 30


def cnn():
    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        normed, hidden = self.norm(x), torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        x = x + self.attention(normed, normed, normed, attn_mask=hidden)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 32)
        self.positions = nn.Parameter(torch.zeros(12, 32))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(32, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x).mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.up = nn.ConvTranspose1d(12, 10, 3, stride=2, groups=2)
        self.norm = nn.GroupNorm(2, 10)

    def forward(self, tokens):
        x = self.lstm(self.embedding(tokens))[0].transpose(1, 2)
        return self.norm(self.up(x)).mean(2)


def batch(name, step):
    def classes(label, shape):
        return ((noise(f"{label}{step % 4}", shape) + 1) * 5).long()

    if name == "cnn":
        return noise(f"images{step % 4}", [16, 1, 28, 28]), classes("labels", [16])
    return classes("tokens", [16, 12]), classes("labels", [16])


def warm_cosine(step):
    if step < WARMUP:
        return (step + 1) / WARMUP
    return 0.1 + 0.9 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def record(name, model, recipe):
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            scale = 2 if is_gain else 64 if parameter.shape[-1] > 1000 else 4
            parameter.copy_(noise(key, parameter.shape) / scale + is_gain)
    matrices = [it for it in model.parameters() if it.ndim > 1]
    others = [it for it in model.parameters() if it.ndim == 1]
    optimizer = {
        "adamw": lambda: torch.optim.AdamW(model.parameters(), 1e-3),
        "adam": lambda: torch.optim.Adam(model.parameters(), 1e-2, (0.8, 0.9), weight_decay=0.1),
        "sgd": lambda: torch.optim.SGD(
            [
                {"params": matrices, "weight_decay": 0.05, "nesterov": True},
                {"params": others, "lr": 0.3, "dampening": 0.2},
            ],
            lr=0.1,
            momentum=0.9,
        ),
    }[recipe]()
    factor = warm_cosine if recipe == "sgd" else lambda _: 1
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    losses = []
    for step in range(STEPS):
        inputs, labels = batch(name, step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        if recipe == "sgd":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        losses.append(round(loss.item(), 6))
    for step in range(SETTLING):
        model(batch(name, step)[0])
    inputs, labels = batch(name, 0)
    return {
        "model": name,
        "recipe": recipe,
        "shapes": {key: list(tensor.shape) for key, tensor in model.state_dict().items()},
        "losses": losses,
        "evaluation": round(nn.functional.cross_entropy(model.eval()(inputs), labels).item(), 6),
    }


if __name__ == "__main__":
    for entry in [
        ("cnn", cnn(), "adamw"),
        ("transformer", Transformer(), "adamw"),
        ("transformer", Transformer(), "sgd"),
        ("recurrent", Recurrent(), "adam"),
    ]:
        print(json.dumps(record(*entry), separators=(",", ":")))
