"""Models to train, and PyTorch's own steps. Run as a script, it is one rank of a job."""

import copy
import sys

import coracle
import coracle.torch as ct
import torch
from torch import nn

STEPS = 10


class Classifier(nn.Module):
    """It has batch norm, and a layer that is frozen."""

    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten()
        )
        self.head = nn.Sequential(
            nn.Linear(72, 16).requires_grad_(False), nn.Tanh(), nn.Linear(16, 5)
        )

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.head(self.body(x)), y)

    def batch(self):
        return torch.randn(8, 3, 8, 8), torch.randint(5, (8,))


class Writer(nn.Module):
    """It has attention, and its head is tied to its embedding."""

    def __init__(self, width=16, depth=1):
        super().__init__()
        self.rows = nn.Embedding(50, width)
        nn.init.normal_(self.rows.weight, std=width**-0.5)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, "gelu", batch_first=True, bias=False)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 50)
        self.head.weight = self.rows.weight

    def forward(self, x, y):
        x = self.rows(x)
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), y.flatten())

    def batch(self):
        return torch.randint(50, (4, 6)), torch.randint(50, (4, 6))


def groups(model):
    return [
        {"params": [it for it in model.parameters() if it.ndim > 1]},
        {
            "params": [it for it in model.parameters() if it.ndim == 1],
            "weight_decay": 0,
            "lr": 2e-3,
        },
    ]


def adamw(model):
    return torch.optim.AdamW(groups(model), 1e-3, eps=1e-6, weight_decay=0.1)


def eager(model, optimizer, accumulation_steps=1, max_grad_norm=None, max_grad_value=None):
    """A function that does in PyTorch what a training model does."""
    calls = 0

    def step(*args, **kwargs):
        nonlocal calls
        result = model(*args, **kwargs)
        loss = getattr(result, "loss", result)
        (loss / accumulation_steps).backward()
        calls += 1
        if calls % accumulation_steps == 0:
            if max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            if max_grad_value:
                nn.utils.clip_grad_value_(model.parameters(), max_grad_value)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5)


def one_rank(device, case):
    rank, size = coracle.distributed.rank(), coracle.distributed.size()
    torch.manual_seed(0)
    twin = Writer()
    batches = [twin.batch() for _ in range(2 * STEPS)]
    # Only the weights of rank 0 count.
    model = copy.deepcopy(twin) if rank == 0 else Writer()
    options = {"accumulation_steps": 2, "max_grad_norm": 0.5}
    step = ct.training_model(model, adamw(model), device, **options)
    reference = eager(twin, adamw(twin), **options)
    for number, batch in enumerate(batches):
        if (rank, number) == (1, 5) and case != "whole":
            raise {"raises": ValueError("a bad batch"), "ends": SystemExit(0)}[case]
        loss = step(*(it.chunk(size)[rank] for it in batch))
        mean = coracle.distributed.all_reduce(coracle.tensor(loss, device="cpu"), "mean")
        assert_same(torch.from_dlpack(mean), reference(*batch))
    step.copy_weights_to_host()
    assert_same(model.state_dict(), twin.state_dict())
    print(f"rank {rank} of {size} agrees", flush=True)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
