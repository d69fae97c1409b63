"""`training_model` takes PyTorch's steps."""

import copy
import os
import pickle
import random
import shutil
import subprocess
import sys

import coracle
import coracle.torch as ct
import pytest
import torch
import training_cases
from architectures import build
from conftest import require
from test_inference import Function
from torch import nn, optim
from training_cases import STEPS, Classifier, Writer, adamw, assert_same, eager, groups


class Pair:
    """The same model and optimizer twice, for coracle and for PyTorch."""

    def __init__(self, kind, make_optimizer, device, gpu_memory=None, **options):
        torch.manual_seed(0)
        self.models = [model := kind(), copy.deepcopy(model)]
        self.optimizers = [make_optimizer(it) for it in self.models]
        self.step = ct.training_model(
            model, self.optimizers[0], device, gpu_memory=gpu_memory, **options
        )
        self.reference = eager(self.models[1], self.optimizers[1], **options)

    def train(self, steps=STEPS, schedulers=()):
        for _ in range(steps):
            batch = self.models[0].batch()
            assert_same(self.step(*batch), self.reference(*batch))
            for scheduler in schedulers:
                scheduler.step()
        self.step.copy_weights_to_host()
        assert_same(*(it.state_dict() for it in self.models))
        return self


OPTIMIZERS = {
    "sgd": lambda it: optim.SGD(it.parameters(), 0.05),
    "momentum": lambda it: optim.SGD(groups(it), 0.05, 0.9, 0.1, 0.01),
    "nesterov": lambda it: optim.SGD(it.parameters(), 0.05, 0.9, nesterov=True),
    "adam": lambda it: optim.Adam(it.parameters(), 1e-2, (0.8, 0.9), 1e-6, 0.01),
    "amsgrad": lambda it: optim.Adam(
        it.parameters(), 1e-2, (0.8, 0.5), 1e-6, amsgrad=True, maximize=True
    ),
    "adamw": adamw,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_their_state(name, device):
    pair = Pair(Classifier, OPTIMIZERS[name], device).train()
    pair.step.copy_optimizer_to_host()
    assert_same(*(it.state_dict()["state"] for it in pair.optimizers))
    assert pair.step.compilations == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_a_scheduler_that_also_changes_momentum_compiles_nothing(name, device):
    pair = Pair(Writer, OPTIMIZERS[name], coracle.Device(device))
    schedulers = [optim.lr_scheduler.OneCycleLR(it, 0.01, STEPS + 1) for it in pair.optimizers]
    before = pair.train(2, schedulers).step.device.stats()["ops_built"]
    assert pair.train(STEPS - 2, schedulers).step.device.stats()["ops_built"] == before


@pytest.mark.parametrize("clipping", [{"max_grad_norm": 0.1}, {"max_grad_value": 0.01}])
def test_accumulation_and_clipping(clipping, device):
    Pair(Classifier, OPTIMIZERS["momentum"], device, accumulation_steps=3, **clipping).train(
        STEPS * 3
    )


def test_an_eighth_of_the_memory(gpu):
    def kind():
        return Writer(256, 4)

    unpaged = Pair(kind, adamw, gpu, gpu_memory="1GiB").train()
    # The weights and Adam's averages alone, which is less than all that a step needs.
    budget = unpaged.step.device.stats()["in_use"] // 8
    stats = Pair(kind, adamw, gpu, gpu_memory=budget).train().step.device.stats()
    assert stats["peak"] <= budget < stats["paged_out"]


def test_it_resumes_from_pytorchs_state_and_follows_changes(device):
    pair = Pair(Classifier, adamw, device).train(3)
    saved = copy.deepcopy([pair.models[1].state_dict(), pair.optimizers[1].state_dict()])
    pair.train(2)
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
    pair.train(2)
    for model in pair.models:
        model.head.requires_grad_(True)
        model.body[0].requires_grad_(False)
    pair.train(2)
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        model.head[2] = copy.deepcopy(pair.models[1].head[2])
        optimizer.add_param_group({"params": model.head[2].parameters(), "lr": 0.1})
    pair.train(2)


@pytest.mark.parametrize(
    "name",
    ["LlamaForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration", "MixtralForCausalLM"],
)
def test_a_transformers_model_with_its_own_loss(name):
    model, _, kwargs = build(name)
    twin, labels = copy.deepcopy(model), kwargs.pop("decoder_input_ids", kwargs["input_ids"])
    step, reference = ct.training_model(model, adamw(model), "cpu"), eager(twin, adamw(twin))
    for _ in range(STEPS):
        assert_same(step(**kwargs, labels=labels), reference(**kwargs, labels=labels))
    assert step.compilations == 1
    assert_same(model.state_dict(), twin.state_dict())


def test_dropout_draws_afresh_and_its_gradient_has_the_same_mask(device):
    model = Function(lambda it: nn.functional.dropout(it.w, 0.25, it.training).sum())
    model.w = nn.Parameter(torch.ones(4000))
    step, masks = ct.training_model(model, optim.SGD(model.parameters(), 0.75), device), []
    for _ in range(2):
        nn.init.ones_(model.w)
        loss = step()
        step.copy_weights_to_host()
        masks.append(model.w.detach() < 0.5)
        kept = masks[-1].sum().item()
        assert abs(loss * 0.75 - kept) < 0.5 and abs(kept - 3000) < 120
    assert not torch.equal(*masks)


class Stopped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        y = self.layer(x)
        with torch.no_grad():
            target = self.layer(x.flip(0))
            self.average.mul_(0.5).add_(y.mean(0))
        y = torch.utils.checkpoint.checkpoint(self.layer, y, use_reentrant=False)
        return (y * target + y.detach() * y + y.data * y + self.average * y).mean()

    def batch(self):
        return (torch.randn(3, 4),)


def test_gradients_stop_where_pytorchs_do():
    Pair(Stopped, OPTIMIZERS["sgd"], "cpu").train()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    ("function", "text"),
    [(Reverse.apply, "Reverse"), (hooked, "register_hook"), (lambda x: x.expand(2), "one number")],
)
def test_what_would_give_other_gradients_is_refused(function, text):
    model = Function(lambda it: function(it.w.sum()), w=nn.Parameter(torch.ones(2)))
    with pytest.raises(coracle.Error, match=text):
        ct.training_model(model, optim.SGD(model.parameters(), 1), "cpu")()


def test_another_optimizer_is_refused():
    model = Classifier()
    with pytest.raises(ct.UnsupportedError, match="RMSprop"):
        ct.training_model(model, optim.RMSprop(model.parameters()), "cpu")


def test_a_bad_batch_changes_nothing(device):
    pair = Pair(Classifier, adamw, device).train(2)
    x, y = pair.models[0].batch()
    with pytest.raises(IndexError):
        pair.step(x, y + 5)
    pair.train(2)


def job(device, case):
    mpirun = os.environ.get("CORACLE_MPIRUN") or shutil.which("mpirun")
    require("mpirun", mpirun)
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader"
    line = [
        mpirun,
        *flags.split(),
        "-np",
        "2",
        sys.executable,
        training_cases.__file__,
        device,
        case,
    ]
    return subprocess.run(line, capture_output=True, text=True, timeout=400)


def test_two_ranks_take_the_steps_of_one_process(device):
    done = job(device, "whole")
    assert done.returncode == 0 and done.stdout.count("of 2 agrees") == 2, done.stderr


@pytest.mark.parametrize(
    ("case", "text"), [("raises", "a bad batch"), ("ends", "the end of its script")]
)
def test_a_rank_that_stops_ends_the_job(case, text):
    done = job("cpu", case)
    assert done.returncode != 0 and text in done.stderr


def clamp(model):
    with torch.no_grad():
        model.layer.weight.clamp_(-0.3, 0.3)


@pytest.mark.parametrize("touch", [clamp, nn.Module.share_memory, nn.Module.zero_grad])
def test_the_host_has_the_trained_weights_whenever_it_uses_them(touch, device):
    pair = Pair(Stopped, OPTIMIZERS["sgd"], device)
    (model, twin), (x,) = pair.models, pair.models[0].batch()
    run = ct.inference_model(model.layer, device)
    for look in (run, model.layer, lambda x: copy.deepcopy(model.layer)(x), run):
        assert_same(pair.step(x), pair.reference(x))
        assert_same(look(x), twin.layer(x))
        assert_same(pair.step(x), pair.reference(x))
        touch(model), touch(twin)
    pair.step(x), pair.reference(x)
    pair.step.copy_weights_to_device()
    pair.step = ct.training_model(model, pair.optimizers[0], device)
    pair.step(x), pair.reference(x)
    del pair.step
    assert_same(pickle.loads(pickle.dumps(model)).state_dict(), twin.state_dict())
    assert type(model.layer.weight) is nn.Parameter and type(model.average) is torch.Tensor


def test_a_step_reads_back_nothing_but_its_loss_until_the_state_is_asked_for(gpu):
    pair = Pair(Classifier, adamw, coracle.Device(gpu))
    batch, reads = pair.models[0].batch(), []
    for _ in range(3):
        pair.step(*batch), pair.reference(*batch)
        pair.optimizers[0].zero_grad()
        reads.append(pair.step.device.stats()["downloaded"])
    assert reads[2] - reads[1] < 64
    assert_same(*(it.state_dict()["state"] for it in pair.optimizers))


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = map(nn.Parameter, torch.randn(12, 4).chunk(3))
        self.teacher = nn.Parameter(torch.ones(4, 4), requires_grad=False)
        self.register_buffer("last", torch.zeros(4))
        self.cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(4.0) / 4
        self.teacher.data = self.teacher.data / 2 + self.q.data / 2
        y = x @ (self.q + self.k + self.v - self.teacher) + self.last + self.cache
        self.last = y.mean(0).detach()
        return y.square().mean()

    batch = Stopped.batch


def test_assignments_in_forward_and_parameters_of_one_storage(device):
    Pair(Assigning, OPTIMIZERS["sgd"], device).train(3).train(3)


def counting(it):
    it.calls = getattr(it, "calls", 0) + 1
    return it.w.sum() * it.calls


def recurring(it):
    it.state = getattr(it, "state", 0) + it.w.detach()
    return (it.w * it.state).sum()


def masking(it):
    it.w.data *= torch.arange(2.0)
    return it.w.sum()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (counting, "Function.calls"),
        (recurring, "Function.state"),
        (masking, "a parameter that is trained"),
        (lambda it: it.w.sum() * random.random(), "random in forward"),
        (lambda it: it.w.sum() if it.w[0] > 0 else it.w[0], "test_training.py"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(function, text):
    model = Function(function, w=nn.Parameter(torch.ones(2)))
    with pytest.raises(ct.UnsupportedError, match=text):
        ct.training_model(model, optim.SGD(model.parameters(), 1), "cpu")()


def test_a_step_is_no_evaluation_and_skips_no_hook():
    pair = Pair(Stopped, OPTIMIZERS["sgd"], "cpu")
    with torch.no_grad(), pytest.raises(coracle.Error, match="inference_model"):
        pair.step(torch.ones(3, 4))
    pair.optimizers[0].register_step_post_hook(print)
    with pytest.raises(ct.UnsupportedError, match="hooks"):
        pair.step(torch.ones(3, 4))


def test_layerdrop_of_zero_is_no_branch():
    model, _, kwargs = build("OPTForCausalLM")
    step = ct.training_model(model.train(), adamw(model), "cpu")
    losses = [step(**kwargs, labels=kwargs["input_ids"]) for _ in range(STEPS)]
    assert losses[-1] < losses[0] and step.compilations == 1
