"""`inference_model`"""

import collections
import dataclasses
import gc
import sys
import weakref

import coracle
import coracle.torch as ct
import pytest
import torch
import transformers
from architectures import build, distance
from torch import nn


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers).eval(), torch.randn(4, 3, 6, 6)


def assert_same(run, *args, **kwargs):
    got = run(*args, **kwargs)
    with torch.no_grad():
        assert distance(got, run.model(*args, **kwargs)) < 1e-4


def test_keywords_and_structures(device):
    @dataclasses.dataclass
    class Result:
        sums: dict
        note: str

    Pair = collections.namedtuple("Pair", "first second")

    def forward(_, pair, *, scale=1, extra=None):
        total = pair.first * scale + (0 if extra is None else extra["list"][0])
        return Result({"total": total, "same": pair.second}, "done"), None, Pair(total > 0, 3)

    run, (a, b) = ct.inference_model(Function(forward), device), torch.randn(2, 3)
    result, nothing, pair = run(Pair(a, b), scale=2, extra={"list": [b]})
    torch.testing.assert_close(result.sums, {"total": a * 2 + b, "same": b})
    assert (type(result), result.note, nothing, pair.second) == (Result, "done", None, 3)
    assert_same(run, Pair(a, b), scale=3)
    assert_same(run, Pair(a, a), scale=3)


def test_a_shape_compiles_once_and_a_warm_call_builds_nothing(device):
    (model, x), own = network(), coracle.Device(device)
    run = ct.inference_model(model, own)
    for rows in (4, 2, 4, 2, 1, 4):
        assert_same(run, x[:rows] + rows)
    assert run.compilations == 3
    before, called = own.stats(), []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename))
    run(x)
    sys.setprofile(None)
    assert not [it for it in called if it.endswith(("_lowering.py", "_ops.py"))]
    assert [own.stats()[it] - before[it] for it in ("ops_built", "programs_built")] == [0, 0]


def test_weights_stay_on_the_gpu_until_they_change(gpu):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(256)
    run = ct.inference_model(model, coracle.Device(gpu))

    def uploaded():
        before = run.device.stats()["uploaded"]
        assert_same(run, x)
        return (run.device.stats()["uploaded"] - before) // (256 * 256 * 4)

    assert [uploaded(), uploaded()] == [2, 0]
    with torch.no_grad():
        model[1].weight[7, 9] += 1
    assert [uploaded(), uploaded(), run.compilations] == [1, 0, 1]


def test_the_cpu_reads_weights_in_place():
    run = ct.inference_model(nn.Linear(1024, 1024), coracle.Device("cpu"))
    assert_same(run, torch.randn(1024))
    assert run.device.stats()["peak"] < 1 << 20


@pytest.mark.parametrize(
    "change",
    [
        "model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()})",
        "model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)",
        "model[0].weight.data = model[0].weight.data * 2",
        "model[0].weight.data.mul_(2)",
        "model.train()(x); model.eval()",
        "model[4] = nn.Linear(128, 3)",
        "model[1].eps = 1.0",
        "model[2].register_forward_hook(lambda module, given, result: -result)",
        "model.to(memory_format=torch.channels_last)[0].weight.data.neg_()",
        "model[4].weight.data[2, 20:40] = 1; run.copy_weights_to_device()",
    ],
)
def test_it_follows_a_change(change, device):
    model, x = network()
    run = ct.inference_model(model, device)
    before = run(x)
    exec(change, {"model": model, "x": x, "run": run, "nn": nn, "torch": torch})
    assert_same(run, x)
    assert not torch.equal(run(x), before)


def test_both_modes_keep_their_programs_and_training_updates_statistics(device):
    (model, x), (twin, _) = network(), network()
    run = ct.inference_model(model, device)
    for is_training in (True, False, True, False):
        model.train(is_training)
        torch.testing.assert_close(run(x), twin.train(is_training)(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert run.compilations == 2


def test_inputs_of_any_layout_and_changes_to_them(device):
    run = ct.inference_model(Function(lambda _, x, y: x.add_(y).sum(0)), device)
    whole, row = torch.randn(6, 8), torch.randn(3)
    wanted = whole.clone()
    got = run(whole.T[1::2, :3], row.expand(4, 3))
    torch.testing.assert_close((got, whole), (wanted.T[1::2, :3].add_(row).sum(0), wanted))


def test_other_precisions_and_modes(device):
    model, x = network()
    run = ct.inference_model(model, device)
    with torch.inference_mode():
        assert_same(run, x * 2)
        assert_same(ct.inference_model(nn.Linear(6, 2), device), x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(run(x), model(x), rtol=0.02, atol=0.02)
    model.bfloat16()
    torch.testing.assert_close(run(x.bfloat16()), model(x.bfloat16()), rtol=0.02, atol=0.02)


def test_a_cache_goes_in_and_out():
    model, _, kwargs = build("LlamaForCausalLM")
    run, ids = ct.inference_model(model, "cpu"), kwargs["input_ids"]
    cache = transformers.DynamicCache(config=model.config)
    run(ids[:, :8], past_key_values=cache)
    got = run(ids[:, 8:], past_key_values=cache).logits
    torch.testing.assert_close(got, model(ids).logits[:, 8:], rtol=1e-4, atol=1e-5)


def test_a_model_beyond_its_budget(gpu):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    run = ct.inference_model(model, gpu, gpu_memory="2MiB")
    assert_same(run, torch.randn(3, 512))
    assert run.device.stats()["peak"] <= 2 << 20


def test_attention_norms_and_convolutions_stay_fused():
    def dispatches(function, x):
        run = ct.inference_model(Function(lambda _, x: function(x)), coracle.Device("cpu"))
        assert_same(run, x)
        return run.device.stats()["dispatches"]

    x = torch.randn(2, 4, 16, 16) / 8
    assert (
        dispatches(lambda x: nn.functional.scaled_dot_product_attention(x, x, x).transpose(1, 2), x)
        == 1
    )
    assert dispatches(lambda x: nn.functional.layer_norm(x, (16,)), x) == 1
    assert dispatches(lambda x: nn.functional.conv2d(x, x, padding=1).relu(), x) == 1


@torch.library.custom_op("tests::own", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("it ran in PyTorch")


own.register_fake(torch.empty_like)


def test_all_that_is_missing_is_named_at_once():
    def forward(_, x):
        return own(x).i0(), torch.linalg.eigvals(x), x.nonzero(), x.to(torch.int8)

    with pytest.raises(ct.UnsupportedError) as raised:
        ct.inference_model(Function(forward), "cpu")(torch.randn(3, 3))
    for name in ("tests.own", "aten.i0", "eig", "aten.nonzero", "torch.int8"):
        assert name in str(raised.value)
    assert len(raised.value.missing) == 5
    with pytest.raises(ct.UnsupportedError, match="torch.compile"):
        ct.inference_model(Function(lambda _, x: x if x.sum() > 0 else -x), "cpu")(torch.ones(1))


def test_a_bad_index_is_an_error_and_the_next_call_works(device):
    run = ct.inference_model(
        Function(lambda it, i: it.rows(i + 1), rows=nn.Embedding(4, 2)), device
    )
    with pytest.raises(IndexError, match="index 4"):
        run(torch.tensor([0, 3]))
    assert_same(run, torch.tensor([0, 2]))


def test_a_dropped_model_is_freed(gpu):
    (model, x), own = network(), coracle.Device(gpu)
    run, weight = ct.inference_model(model, own), weakref.ref(model[0].weight)
    run(x)
    held = own.stats()["in_use"]
    del run, model
    gc.collect()
    assert weight() is None and own.stats()["in_use"] < held


def test_needless_compilations_are_announced():
    run = ct.inference_model(Function(lambda _, x, name: x + 1), "cpu")
    with pytest.warns(UserWarning, match="keeps changing"):
        for name in "abcdefgh":
            run(torch.ones(1), name)
