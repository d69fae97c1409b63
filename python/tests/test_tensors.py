"""The package by itself. NumPy is the reference, so nothing here needs PyTorch."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time

import coracle
import numpy as np
import pytest
from coracle import errors

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7.5


def test_it_imports_neither_torch_nor_mpi():
    code = (
        "import sys, coracle; print(coracle.ones(2, device='cpu').sum().item(), "
        "'torch' in sys.modules, sys.platform == 'linux'"
        " and 'libmpi' in open('/proc/self/maps').read())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2.0 False False\n"


@pytest.mark.parametrize(
    "expression",
    [
        "(x + 1) * x - 2 / x + (3 - x) / 4",
        "-abs(x) ** 1.5 + 2**x + x // 2 + x % 3 + 7 // x + 7 % x",
        "x[0] @ x[1].T + np.ones((3, 2), 'f') @ x[:, 0, :3]",
        "~(x > 0) & (x <= -2) | (x == 4.5) ^ (1 < x)",
        "x[1, ::2, None, -3:]",
        "x[..., [3, 0, -1]]",
        "x[[1, 0], :, [2, -1]]",
        "x[:, [[0], [2]], [1, 3]]",
        "x[x > 3]",
        "x[:, x[0] < -1]",
        "x[..., np.array([True, False, True, True])]",
        "x[[]]",
        "x.reshape(4, -1).sum(0) + x.reshape((6, 4)).mean(1) + np.float32(2)",
    ],
)
def test_operators_and_indexing_are_numpys(expression, device):
    got = eval(expression, {"x": coracle.tensor(A, device=device), "np": np})
    wanted = eval(expression, {"x": A, "np": np})
    np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "statement",
    ["x[0] = 5", "x[:, 1:, ::2] = x[0, 0, :2] * 1", "x[x > 2] = 0", "x[1, [0, 2]] += 3", "x *= x"],
)
def test_assignment_is_numpys(statement, device):
    got, wanted = coracle.tensor(A, device=device), A.copy()
    exec(statement, {"x": got})
    exec(statement, {"x": wanted})
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "dtype", "float32 float16 float64 int32 int64 uint8 uint32 bool complex64".split()
)
def test_arrays_keep_their_values_and_types(dtype, device):
    whole = (A + 7.5).astype(dtype)
    for array in (whole, whole.T, whole[:, ::-1, ::2], whole[:0], whole[0, 0, 1, ...]):
        x = coracle.tensor(array, device=device)
        assert x.dtype is getattr(coracle, dtype)
        for back in (x.numpy(), np.from_dlpack(x), pickle.loads(pickle.dumps(x)).numpy()):
            np.testing.assert_array_equal(back, array, strict=True)
    for array in (whole.transpose(1, 2, 0), whole[:, 1:, ::3], whole[:, None, 1]):
        np.testing.assert_array_equal(coracle.from_dlpack(array, device), array)


def test_a_tensor_is_a_copy():
    array = A.copy()
    x = coracle.tensor(array, device="cpu")
    array[:] = 0
    x.numpy()[:] = 1
    np.testing.assert_array_equal(copy.deepcopy(x), A)


def test_python_numbers_and_printing():
    kinds = [coracle.tensor(it, device="cpu").dtype for it in (1.5, [1, 2], True, 1j)]
    assert kinds == [coracle.float32, coracle.int64, coracle.bool, coracle.complex64]
    x = coracle.tensor([[1.5, 2], [3, 4]], device="cpu")
    assert str(x).startswith("tensor([[1.5000, 2.0000],\n        [3.0000, 4.0000]]")
    assert f"{x.mean():.2f}" == "2.62" and [it.tolist() for it in x] == [[1.5, 2], [3, 4]]
    assert coracle.tensor(2**53 + 1, device="cpu").item() == 2**53 + 1
    assert coracle.tensor(0.1, coracle.float64, "cpu").item() == 0.1


def test_gradient_descent_finds_a_line(device):
    x = coracle.linspace(-1, 1, 32, device=device)
    w = coracle.zeros(2, device=device, requires_grad=True)
    for _ in range(60):
        ((w[0] * x + w[1] - (3 * x - 1)) ** 2).mean().backward()
        with coracle.no_grad():
            w -= 0.5 * w.grad
            w.grad.zero_()
    np.testing.assert_allclose(w, [3, -1], atol=1e-4)
    with coracle.no_grad():
        assert not (w * 2).requires_grad
    assert (w * 2).requires_grad


def test_the_other_tables_are_there(device):
    a = np.array([[4, 1], [1, 3]], np.float32)
    x = coracle.tensor(a, device=device)
    np.testing.assert_allclose(coracle.linalg.inv(x), np.linalg.inv(a), rtol=1e-5)
    np.testing.assert_allclose(coracle.fft.fft(x), np.fft.fft(a), atol=1e-5)
    assert [it.tolist() for it in x.max(1)] == [[4, 3], [0, 1]]
    assert coracle.cat([x, x], dim=1).shape == (2, 4)


def test_a_budget_pages(gpu):
    small = coracle.Device(gpu, gpu_memory="2MiB")
    a = np.random.default_rng(0).standard_normal((2048, 1024), np.float32)
    got = coracle.tensor(a, device=small) @ coracle.tensor(a[0], device=small)
    np.testing.assert_allclose(got, a @ a[0], atol=2e-3)
    assert small.stats()["peak"] <= 2 << 20


@pytest.mark.parametrize(
    ("statement", "kind", "text"),
    [
        ("x @ x", errors.InvalidArgumentError, "matmul"),
        ("x[5]", IndexError, "5"),
        ("x[[0, 2], [0, 1]].numpy()", IndexError, "index 2 is out of range"),
        ("x[0][0] = 1", errors.InvalidArgumentError, "would not reach"),
        ("x[x[0] > 0]", IndexError, "mask"),
        ("x[::-1]", ValueError, "flip"),
        ("x.sum('a')", TypeError, "sum: dim"),
        ("x.gelu(approximate='fast')", ValueError, "none, tanh"),
        ("x + 'a'", TypeError, "unsupported operand"),
        ("x.add(np.ones(4))", TypeError, "coracle.tensor"),
        ("x.item()", ValueError, "one element"),
        ("w = x.with_grad(); w += 1", ValueError, "no_grad"),
        ("i = x.int(); i += 0.5", ValueError, "cannot be kept"),
        ("coracle.tensor(['a'])", TypeError, "numbers"),
        ("coracle.Device('cuda')", ValueError, "gpu:N"),
        ("coracle.Device('gpu:99')", errors.DeviceError, "99"),
        ("coracle.Device('cpu', host_memory='lots')", ValueError, "lots"),
        ("coracle.LanguageModel('./no/such/folder', 'cpu')", errors.ModelError, "no/such/folder"),
    ],
)
def test_errors_are_exceptions(statement, kind, text):
    with pytest.raises(kind, match=text) as raised:
        exec(statement, {"x": coracle.tensor(A, device="cpu"), "coracle": coracle, "np": np})
    assert "bindings" not in str(raised.value)


LONG_WORK = """
import coracle, signal, sys
# A job in the background starts with the signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
x = y = coracle.ones(512, 512, device=sys.argv[1]) / 512
for _ in range(100_000):
    y = y @ x
try:
    print("started", flush=True)
    y.numpy()
except KeyboardInterrupt:
    print("stopped", (x * 512).sum().item())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_stops_long_work_and_leaves_the_device_usable(device):
    with subprocess.Popen(
        [sys.executable, "-c", LONG_WORK, device], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "started\n"
            time.sleep(2)
            child.send_signal(2)
            assert child.communicate(timeout=30)[0] == "stopped 262144.0\n"
        finally:
            child.kill()


def test_other_threads_run_during_a_wait():
    x = y = coracle.ones(512, 512, device="cpu") / 512
    for _ in range(100):
        y = y @ x
    reader, seen = threading.Thread(target=y.eval), set()
    interval = sys.getswitchinterval()
    # Now the reader gives the GIL up only if it means to.
    sys.setswitchinterval(1000)
    try:
        reader.start()
        seen.add(reader.is_alive())
        reader.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == {True} and y[0, 0].item() == pytest.approx(1 / 512)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_gets_an_error():
    assert work() == 2
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(errors.DeviceError, match="spawn"):
            pool.apply_async(work).get(30)


def work():
    return coracle.ones(2, device="cpu").sum().item()


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x.view(-1)[1:], coracle.Tensor.detach])
def test_a_change_that_would_be_lost_is_refused(view):
    x = coracle.arange(4.0).reshape(2, 2)
    with pytest.raises(coracle.Error, match="would not reach"):
        view(x).fill_(1)
    picked = x[x > 1]
    picked[0], x[0, 0] = 7, 9
    assert (picked.tolist(), x.clamp_(max=5).tolist()) == ([7, 3], [[5, 1], [2, 3]])


def test_set_grad_enabled_is_a_statement_too():
    coracle.set_grad_enabled(False)
    with coracle.set_grad_enabled(True):
        assert coracle.is_grad_enabled()
    is_enabled = coracle.is_grad_enabled()
    coracle.set_grad_enabled(True)
    assert not is_enabled
