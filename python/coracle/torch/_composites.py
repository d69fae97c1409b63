"""The rows of the table of ATen ops that take more than a line."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from .. import _ops as ops
from .._dtype import DType
from .._indexing import gather, positions_of, put
from .._tensor import Tensor
from ..errors import UnsupportedError

REDUCTIONS: tuple[Literal["none", "mean", "sum"], ...] = ("none", "mean", "sum")


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"coracle lacks {what}", (what,))


def widened(x: Tensor, is_widened: bool) -> DType:
    return DType.float32 if is_widened else x.dtype


def uniform(draws: Tensor, dtype: DType) -> Tensor:
    """Rounding to 16 bits must not reach 1."""
    bits = {DType.float16: 11, DType.bfloat16: 8}.get(dtype)
    return draws if bits is None else draws.clamp(None, 1 - 2.0**-bits)


def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    if step == 1:
        first = slice(start, end).indices(x.shape[dim])[0]
        return x.slice_scatter(source.to(x.dtype), dim, first)
    return put(x, positions_of(x).slice(dim, start or 0, end, step), source)


def as_strided(
    stored: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Tensor:
    """It gets its tensor as PyTorch would store it."""
    places = ops.full((), offset or 0, dtype=DType.int32, device=stored.device)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + ops.arange(size, device=stored.device) * stride
    return stored[places]


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    masks = [(at, it) for at, it in enumerate(indices) if it is not None and it.dtype == DType.bool]
    if not masks:
        return put(x, gather(positions_of(x), indices), values, accumulate)
    # How many places a mask picks depends on data, so all of them must get the same.
    at, mask = masks[0]
    rest = x.shape[at + mask.ndim :]
    if (
        sum(it is not None for it in indices) > 1
        or math.prod(values.shape[: -len(rest) or None]) > 1
    ):
        raise _refuse(
            "aten.index_put with a mask beside other indices, or with a value for each place"
        )
    values = values.reshape(values.shape[-len(rest) :] if rest else ()).to(x.dtype)
    mask = mask.reshape(mask.shape + (1,) * len(rest))
    return ops.where(mask, x + values if accumulate else values, x)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, scales_by_frequency: bool, is_sparse: bool
) -> Tensor:
    rows = indices.embedding(weight)
    if not rows.requires_grad:
        return rows
    if scales_by_frequency:
        raise _refuse("the gradient of aten.embedding with scale_grad_by_freq")
    if padding_idx < 0:
        return rows
    return ops.where((indices == padding_idx).unsqueeze(-1), rows.detach(), rows)


def searchsorted(
    x: Tensor,
    values: Tensor,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    ordered = x if sorter is None else x.gather(-1, sorter)
    return ordered.searchsorted(values, right=right or side == "right")


def grouped_mm(
    x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, dtype: Any = None
) -> Tensor:
    """Multiplies each run of rows by a matrix of its own, as a mixture of experts does.

    The runs' lengths depend on data. Padded to whole blocks, they fit in a fixed number of those.
    """
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise _refuse("aten._grouped_mm of anything but rows by a stack of matrices")
    rows, runs = len(x), len(weights)
    height = max(-(-rows // runs), 1)
    blocks = min(rows, rows // height + runs)
    starts = ends.roll(1, 0).slice_scatter(ends[:1] * 0, 0, 0)
    heights = (ends - starts + height - 1) // height
    block_ends, places = heights.cumsum(0), ops.arange(rows, device=x.device)

    def run_of(limits: Tensor, count: int) -> Tensor:
        at = ops.arange(count, device=x.device).to(limits.dtype)
        return limits.searchsorted(at, right=True).clamp(None, runs - 1)

    # Rows behind the last run give zeros.
    is_used = places < ends[-1]
    slots = (places + ((block_ends - heights) * height - starts)[run_of(ends, rows)]) * is_used
    padded = ops.zeros(blocks * height, x.shape[1], dtype=x.dtype, device=x.device)
    padded = padded.index_add(0, slots, ops.where(is_used[:, None], x, 0))
    products = padded.unflatten(0, (blocks, height)) @ weights[run_of(block_ends, blocks)]
    return ops.where(is_used[:, None], products.flatten(0, 1)[slots], 0)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    convolve = getattr(ops, f"conv{'_transpose' if is_transposed else ''}{weight.ndim - 2}d")
    extra = {"output_padding": output_padding} if is_transposed else {}
    result: Tensor = convolve(
        x, weight, bias, stride, padding, dilation=dilation, groups=groups, **extra
    )
    return result


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return ops.scaled_dot_product_attention(
        query, key, value, mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale
    )


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor | None, ...]:
    """The last two results are the next running statistics."""
    if not is_training:
        return x.batch_norm(mean, var, weight, bias, eps=eps), None, None, mean, var
    result, batch_mean, batch_var = x.batch_norm_train(weight, bias, eps=eps)
    kept = 1 - momentum
    return (
        result,
        None,
        None,
        mean * kept + batch_mean * momentum,
        var * kept + batch_var * momentum,
    )


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes: Any = ("bilinear", "nearest", "bicubic")
    paddings: Any = ("zeros", "border", "reflection")
    return x.grid_sample(
        grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=align_corners
    )


def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    return x.cross_entropy(
        target,
        weight,
        ignore_index=ignored,
        label_smoothing=smoothing,
        reduction=REDUCTIONS[reduction],
    )
