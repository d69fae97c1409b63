"""Records PyTorch's answers for tests/suite/linalg.rs, layers.rs and printing.rs.

python tests/python/science.py > tests/python/science.jsonl
"""

import json
import math

import torch
from noise import noise
from torch import linalg, nn, optim

STEPS = 8
SHAPES = [(7, 7), (32, 32), (64, 64), (40, 17), (17, 40), (150, 150), (200, 90), (1024, 1024)]


def matrix(kind, rows, columns):
    """Both dtypes hold these exactly."""
    if kind == "full":
        return noise("a", [rows, columns]).double()
    rank = min(rows, columns) // 4
    product = noise("a", [rows, rank]).double() @ noise("a", [columns, rank]).double().T
    return product + torch.eye(rows, columns) * (kind == "repeated")


def residuals(op, a):
    """How far the product of the factors is from the matrix, and they from being orthogonal."""
    if op == "eigh":
        a = a.tril() + a.tril(-1).T
    factors = [it.double() for it in getattr(linalg, op)(a, *[False] * (op == "svd"))]
    if op == "lu":
        product, orthogonal = factors[0] @ factors[1] @ factors[2], []
    elif op == "qr":
        product, orthogonal = factors[0] @ factors[1], factors[:1]
    elif op == "svd":
        product, orthogonal = factors[0] * factors[1] @ factors[2], [factors[0], factors[2].T]
    else:
        product, orthogonal = factors[1] * factors[0] @ factors[1].T, factors[1:]
    errors = [(it.T @ it - torch.eye(it.shape[1])).norm().item() for it in orthogonal]
    return [float(f"{it:.3}") for it in [(product - a).norm().item(), sum(errors, 0.0)]]


def factorisations():
    for rows, columns in SHAPES:
        for kind in ["full", "repeated", "deficient"]:
            a, ops = matrix(kind, rows, columns), ["lu", "qr", "svd"] + ["eigh"] * (rows == columns)
            both = {op: [residuals(op, a.float()), residuals(op, a)] for op in ops}
            yield {"matrix": kind, "shape": [rows, columns], "residuals": both}


def layer(name):
    """The module, and how it is called."""
    x, memory = noise("x", [3, 5, 8]), noise("memory", [3, 4, 8])
    stacked = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    small = {"dim_feedforward": 16, "dropout": 0.0, "batch_first": True}
    future, indices = torch.ones(5, 5).triu(1).bool(), ((x[0] + 1) * 5).long()
    return {
        "gru": (nn.GRU(8, 6, **stacked), lambda it: it(x, noise("state", [4, 3, 6]))[0]),
        "rnn": (nn.RNN(8, 6, **stacked), lambda it: it(x)[1]),
        "relu_rnn": (nn.RNN(8, 6, nonlinearity="relu"), lambda it: it(x)[0]),
        "encoder": (nn.TransformerEncoderLayer(8, 2, **small), lambda it: it(x)),
        "decoder": (
            nn.TransformerDecoderLayer(8, 2, activation="gelu", norm_first=True, **small),
            lambda it: it(x, memory, future),
        ),
        "instance_norm": (nn.InstanceNorm1d(5, affine=True), lambda it: it(x)),
        "bag": (nn.EmbeddingBag(10, 4, mode="max", padding_idx=3), lambda it: it(indices)),
        "matrix": (nn.Linear(8, 12, bias=False), lambda it: it(x).tanh()),
    }[name]


RECIPES = {
    "rmsprop": lambda it: optim.RMSprop(it, 0.01, eps=1e-4),
    "centered": lambda it: optim.RMSprop(it, 0.01, 0.9, 1e-4, 0.1, 0.5, centered=True),
    "adagrad": lambda it: optim.Adagrad(it, 0.1, 0.1, 0.01, 0.5),
    "muon": lambda it: optim.Muon(it, 0.05),
    "lbfgs": lambda it: optim.LBFGS(it, 0.5, max_iter=2, max_eval=9, history_size=3),
}


def training(name, recipe):
    module, call = layer(name)
    module.load_state_dict({k: noise(k, it.shape) / 2 for k, it in module.state_dict().items()})
    optimizer = RECIPES[recipe](module.parameters())

    def closure():
        optimizer.zero_grad()
        output = call(module)
        loss = nn.functional.mse_loss(output, noise("target", output.shape))
        loss.backward()
        return loss

    losses = [round(optimizer.step(closure).item(), 6) for _ in range(STEPS)]
    return {"layer": name, "recipe": recipe, "names": sorted(module.state_dict()), "losses": losses}


def printed():
    for dtype, shape, scale in [
        ("f32", [], 3),
        ("f32", [0, 2], 1),
        ("f32", [30], 10),
        ("f32", [2, 2, 3], 128),
        ("f32", [2, 3], 1e-6),
        ("f32", [3], 1e10),
        ("f32", [4], math.inf),
        ("f32", [40, 40], 1),
        ("f32", [7, 2, 100], 100),
        ("f64", [2, 3], 1),
        ("bf16", [3], 1),
        ("i64", [2, 25], 12800),
        ("i32", [1200], 128),
        ("bool", [2, 3], 1.5),
        ("c64", [5, 2], 1),
    ]:
        values = noise("x", shape).double() * scale
        names = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16}
        if dtype == "c64":
            values = torch.view_as_complex(values.float())
        elif dtype in names:
            values = values.to(names[dtype])
        else:
            values = {"i64": values.long(), "i32": values.int(), "bool": values.int().bool()}[dtype]
        # Dtypes go by coracle's names.
        text = str(values).replace(str(values.dtype), dtype)
        yield {"dtype": dtype, "sizes": shape, "scale": str(scale), "text": text}


if __name__ == "__main__":
    names = ["gru", "rnn", "relu_rnn", "encoder", "decoder", "instance_norm", "bag"]
    runs = [(it, "adagrad") for it in names] + [("matrix", it) for it in RECIPES]
    for record in [*factorisations(), *(training(*it) for it in runs), *printed()]:
        print(json.dumps(record, separators=(",", ":")))
