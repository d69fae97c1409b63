"""tinygrad's worker for `peers.py`, with each piece of work under its JIT.

`DEV=WEBGPU` and `WEBGPU_PATH` must be set.
"""

from collections.abc import Callable

from protocol import Floats, Work, serve
from tinygrad import Tensor, TinyJit


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    return x.conv2d(weight, padding=1, groups=x.shape[1] // weight.shape[1])


def training_step(images: Tensor, classes: Tensor, *weights: Tensor) -> Tensor:
    for weight in weights[:2]:
        images = convolve(images, weight).relu().max_pool2d(2)
    loss = -((images.flatten(1) @ weights[2]).log_softmax(1) * classes).sum()
    pairs = zip(weights, loss.gradient(*weights), strict=True)
    return Tensor.cat(*((weight - 0.01 * grad).flatten() for weight, grad in pairs))


OPS: dict[str, Callable[..., Tensor]] = {
    "matmul": Tensor.matmul,
    "convolution": convolve,
    "attention": Tensor.scaled_dot_product_attention,
    "softmax": Tensor.softmax,
    "layer_norm": lambda x, weight, bias: x.layernorm() * weight + bias,
    "training_step": training_step,
}


def prepare(op: str, inputs: list[Floats]) -> Work:
    tensors = [Tensor(it).realize() for it in inputs]
    compiled = TinyJit(lambda *given: OPS[op](*given).realize())
    return lambda: compiled(*tensors).numpy()


if __name__ == "__main__":
    serve(prepare)
