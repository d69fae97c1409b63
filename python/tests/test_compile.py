"""The back end of `torch.compile`, which PyTorch finds by its name."""

import copy

import coracle
import coracle.torch as ct
import pytest
import torch
from coracle._device import device_of
from test_training import Reverse
from torch import nn
from training_cases import Classifier, adamw, assert_same, eager


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(model, device, **options):
    return torch.compile(model, backend="coracle", options={"device": device}, **options)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.first(x)
        return self.second(y).relu() if x.sum().item() > 0 else y.tanh().reshape(x.shape[0] * 2, -1)


def test_code_that_branches_on_data_with_changing_weights_and_shapes(device):
    model = Branching()
    run, before = compiled(model, device), device_of(device).stats()["dispatches"]
    with torch.no_grad():
        for rows, sign in ((2, 1), (2, -1), (3, 1), (5, -1), (2, 1)):
            x = sign * torch.rand(rows, 4)
            assert_same(run(x), model(x))
            model.first.weight[1, 1] += 1
            model.second.weight = nn.Parameter(model.second.weight * 2)
    assert device_of(device).stats()["dispatches"] >= before + 10


def test_training_with_pytorchs_own_optimizer(device):
    model = Classifier()
    twin = copy.deepcopy(model)
    step, reference = eager(compiled(model, device), adamw(model)), eager(twin, adamw(twin))
    for _ in range(5):
        batch = model.batch()
        assert_same(step(*batch), reference(*batch))
    assert_same(model.state_dict(), twin.state_dict())


def test_the_backward_pass_has_the_mask_of_the_forward_one(device):
    x, unused = torch.ones(2, 1000).unbind()
    run = compiled(lambda x, other: (nn.functional.dropout(x), other * 2), device)
    y, _ = run(x.requires_grad_(), unused.requires_grad_())
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 1000 and unused.grad is None


def test_a_view_of_an_input_stays_one():
    def function(x):
        row = x.add_(1)[1]
        torch._dynamo.graph_break()
        return row.mul_(3) + 1

    x, twin = torch.ones(2, 3), torch.ones(2, 3)
    assert_same((compiled(function, "cpu")(x), x), (function(twin), twin))


def test_what_is_missing_is_an_error():
    with pytest.raises(ct.UnsupportedError, match="aten.i0"):
        compiled(lambda x: x.i0() + 1, "cpu")(torch.ones(2))
    with pytest.raises(coracle.Error, match="autograd"):
        compiled(lambda x: Reverse.apply(x * 2).sum(), "cpu")(
            torch.ones(2, requires_grad=True)
        ).backward()


@pytest.mark.parametrize("is_fused", [True, False])
def test_updates_that_leave_the_version_as_it_was(is_fused, gpu):
    model, rows = nn.Embedding(5000, 8), torch.tensor([17, 333])
    run, wrapped = compiled(model, gpu), ct.inference_model(model, gpu)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    for _ in range(3):
        assert_same(found := run(rows), model(rows))
        found.square().sum().backward()
        if is_fused:
            optimizer.step()
            assert_same(wrapped(rows), model(rows))
        else:
            model.weight.data -= model.weight.grad / 10


def test_changing_numbers_checkpoints_and_data():
    layer = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))

    def function(x, scale):
        y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return (y * x.data * scale).sum()

    run = compiled(function, "cpu", dynamic=True)
    for rows, scale in ((2, 0.5), (3, 1.5), (3, 2.5)):
        x = torch.randn(rows, 4, requires_grad=True)
        assert_same(*(torch.autograd.grad(it(x, scale), x) for it in (run, function)))
