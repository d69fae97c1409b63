"""Each row of the table of ATen ops gives PyTorch's values and gradients."""

import coracle
import coracle.torch as ct
import pytest
import torch
import torch.nn.functional as F
from aten_cases import CASES
from coracle.torch import _aten, _lowering

# Each has its mean and its spread.
DRAWS = {
    "torch.rand(4000)": (0.5, 0.289),
    "torch.rand_like(x)": (0.5, 0.289),
    "torch.randn(4000)": (0, 1),
    "torch.randn_like(x)": (0, 1),
    "torch.randint(4, (4000,))": (1.5, 1.118),
    "torch.randint(1, 3, (4000,))": (1.5, 0.5),
    "torch.randperm(4) / 3": (0.5, 0.43),
    "x.clone().uniform_(1, 3)": (2, 0.577),
    "x.clone().normal_(1, 0.5)": (1, 0.5),
    "(x * 0.2).bernoulli()": (0.2, 0.4),
    "x.clone().bernoulli_(0.2)": (0.2, 0.4),
    "F.dropout(x, 0.2)": (1, 0.5),
}


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


class Expressions(torch.nn.Module):
    def __init__(self, texts):
        super().__init__()
        self.texts = texts

    def forward(self, x, p=None, m=None, i=None):
        names = {"torch": torch, "F": F, "put": put, "sdpa": F.scaled_dot_product_attention}
        results = [eval(it, names | {"x": x, "p": p, "m": m, "i": i}) for it in self.texts]
        return [list(it) if isinstance(it, tuple | list) else [it] for it in results]


def inputs():
    torch.manual_seed(0)
    floats = torch.randn(2, 4, 6, 6), torch.rand(2, 4, 6, 6) * 0.8 + 0.1, torch.randn(4, 4)
    return *floats, torch.tensor([1, 3, 0, 2, 2, 1])


def differences(texts, got, wanted):
    for text, own, theirs in zip(texts, got, wanted, strict=True):
        try:
            torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            yield f"{text}: {error}"


@pytest.mark.parametrize("group", CASES)
def test_values(group, device):
    model = Expressions(CASES[group])
    got = ct.inference_model(model, device)(*inputs())
    assert not list(differences(CASES[group], got, model(*inputs())))


class Weighted(torch.nn.Module):
    """Each expression has inputs of its own, so one step gives all their gradients."""

    def __init__(self, texts):
        super().__init__()
        self.parts = torch.nn.ModuleList(Expressions([it]) for it in texts)
        self.inputs = torch.nn.ModuleList(torch.nn.ParameterList(inputs()[:3]) for _ in texts)

    def forward(self, i):
        results = [
            it for part, own in zip(self.parts, self.inputs, strict=True) for it in part(*own, i)[0]
        ]
        reals = [it.abs() if it.is_complex() else it for it in results if it.requires_grad]
        return sum((it.flatten() * torch.arange(it.numel()).cos()).sum() for it in reals)


@pytest.mark.parametrize("group", CASES)
def test_gradients(group):
    texts = [it for it in CASES[group] if it not in ("x // p", "x.half().float()")]
    ours, theirs = Weighted(texts), Weighted(texts)
    step = ct.training_model(ours, torch.optim.SGD(ours.parameters(), 1), "cpu")
    step(inputs()[3])
    step.copy_weights_to_host()
    theirs(inputs()[3]).backward()
    torch.optim.SGD(theirs.parameters(), 1).step()
    assert not list(differences(texts, map(list, ours.inputs), map(list, theirs.inputs)))


def test_draws(device):
    run = ct.inference_model(Expressions(list(DRAWS)), device)
    torch.manual_seed(1)
    first, second = run(torch.ones(4000)), run(torch.ones(4000))
    for (text, wanted), [draws] in zip(DRAWS.items(), first, strict=True):
        assert (draws.float().mean(), draws.float().std()) == pytest.approx(wanted, abs=0.06), text
    assert not torch.equal(first[0][0], second[0][0])
    torch.manual_seed(1)
    torch.testing.assert_close(run(torch.ones(4000)), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "ends", [[3, 3, 4, 11], [0, 0, 0, 11], [1, 2, 3, 4], [11, 11, 11, 11], [4, 8, 9, 10]]
)
def test_runs_of_rows_of_any_length(ends, device):
    x, weights = torch.randn(11, 3), torch.randn(4, 3, 5)
    wanted = torch.zeros(11, 5)
    for start, end, weight in zip([0, *ends], ends, weights, strict=False):
        wanted[start:end] = x[start:end] @ weight
    given = [coracle.tensor(it, device=device) for it in (x, weights, torch.tensor(ends).int())]
    torch.testing.assert_close(torch.from_dlpack(_aten.ATEN["_grouped_mm"](*given)), wanted)


def test_every_row_names_an_op():
    for key in _aten.ATEN.keys() - {"transformers.grouped_mm_fallback"}:
        name, _, overload = key.partition(".")
        assert _lowering._key(getattr(getattr(torch.ops.aten, name), overload or "default")) == key
