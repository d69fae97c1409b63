"""The table of ATen ops, each with its meaning on coracle's tensors.

A row gets the arguments of the op's schema. Its result is cast to the dtype that PyTorch gives.
An op with no row is replaced by PyTorch's own definition in simpler ops, if there is one.
"""

from collections.abc import Callable
from typing import Any

from .. import _ops as ops
from .. import fft, linalg
from .._create import arange
from .._indexing import gather, positions_of, put
from .._tensor import Tensor
from . import _composites as composite

Row = Callable[..., Any]

# These check at run time what tracing has checked already.
IGNORED = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"}


def _same(names: str, overloads: str = "") -> dict[str, Row]:
    """Ops whose arguments are those of our function of that name."""
    suffixes = [f".{overload}" for overload in overloads.split()] or [""]
    return {name + suffix: getattr(ops, name) for name in names.split() for suffix in suffixes}


def _each(names: str, row: Row) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


def _renamed(**functions: Row) -> dict[str, Row]:
    """Binary ops of PyTorch that take a tensor or a number."""
    return {
        f"{name}.{kind}": row for name, row in functions.items() for kind in ("Tensor", "Scalar")
    }


def _reduction(reduce: Row) -> Row:
    return lambda x, dim=None, keepdim=False, *, dtype=None: reduce(x.to(dtype=dtype), dim, keepdim)


def _spread(spread: Row) -> Row:
    return lambda x, dim, *, correction, keepdim: spread(
        x, dim, correction=1 if correction is None else correction, keepdim=keepdim
    )


def _max_pool(pool: Row) -> Row:
    return lambda x, size, stride, padding, dilation, ceil_mode: pool(
        x, size, stride, padding, dilation=dilation, ceil_mode=ceil_mode
    )


def _average_pool(pool: Row) -> Row:
    return lambda x, size, stride, padding, ceil_mode, with_padding, divisor=None: pool(
        x, size, stride, padding,
        ceil_mode=ceil_mode, count_include_pad=with_padding, divisor_override=divisor,
    )  # fmt: skip


def _resize(mode: str, antialias: bool = False) -> Row:
    def resize(x: Tensor, size: list[int] | None, *rest: Any) -> Tensor:
        *aligned, factors = rest
        options: dict[str, Any] = {
            "mode": mode,
            "align_corners": any(aligned),
            "antialias": antialias,
        }
        return x.interpolate(size=size, scale_factor=factors, **options)

    return resize


def _transform(transform: Row) -> Row:
    return lambda x, n, dim, norm: transform(x, n, dim, norm=norm or "backward")


def _transform_many(transform: Row) -> Row:
    return lambda x, s, dim, norm: transform(x, s=s, dim=dim, norm=norm or "backward")


_ELEMENTWISE: dict[str, Row] = {
    **_same("abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1"),
    **_same("floor log log10 log1p log2 neg reciprocal round rsqrt sign sin sinh sqrt tan tanh"),
    **_same("trunc lgamma digamma isinf isnan isfinite logical_not bitwise_not"),
    **_same("atan2 hypot maximum minimum logical_and logical_or logical_xor floor_divide clamp"),
    **_same("relu sigmoid silu mish hardswish hardsigmoid hardtanh leaky_relu glu prelu"),
    **_same("real imag angle view_as_real view_as_complex complex polar"),
    **_same("eq ne lt le gt ge mul div fmod remainder copysign", "Tensor Scalar"),
    **_same("bitwise_and bitwise_or bitwise_xor masked_fill lerp", "Tensor Scalar"),
    **_same("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar"),
    **_same("pow", "Tensor_Scalar Tensor_Tensor"),
    **_same("where", "self ScalarSelf ScalarOther Scalar"),
    **_renamed(
        add=lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
        sub=lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
        rsub=lambda x, y, alpha=1: y - (x if alpha == 1 else x * alpha),
        __lshift__=ops.bitwise_left_shift,
        __rshift__=ops.bitwise_right_shift,
    ),
    **_each(
        "div.Tensor_mode div.Scalar_mode",
        lambda x, y, *, rounding_mode: x.div(y, rounding_mode=rounding_mode or "none"),
    ),
    "clamp.Tensor": ops.clamp,
    "pow.Scalar": lambda base, x: base**x,
    "round.decimals": ops.round,
    "_conj": ops.conj,
    "gelu": ops.gelu,
    "elu": lambda x, alpha, scale, input_scale: (
        ops.where(x > 0, x, (x * input_scale).elu(alpha)) * scale
    ),
    "softplus": lambda x, beta, threshold: x.softplus(beta=beta, threshold=threshold),
    "log_sigmoid": ops.logsigmoid,
    "nan_to_num": lambda x, nan, high, low: x.nan_to_num(nan=nan or 0, posinf=high, neginf=low),
}

_CREATION: dict[str, Row] = {
    **_each("empty.memory_format zeros", ops.zeros),
    **_each("empty_strided empty_permuted", lambda size, _, **options: ops.zeros(size, **options)),
    "full": ops.full,
    "scalar_tensor": lambda value, **options: ops.full((), value, **options),
    "full_like": lambda x, value, *, dtype: ops.full(x.shape, value, dtype=dtype, device=x.device),
    "fill.Scalar": ops.full_like,
    "fill.Tensor": lambda x, value: value.expand(x.shape),
    "arange.start_step": arange,
    "rand": lambda size, *, dtype, device: composite.uniform(ops.rand(size, device=device), dtype),
    "rand_like": lambda x, *, dtype: composite.uniform(ops.rand(x.shape, device=x.device), dtype),
    "randn": lambda size, *, dtype, device: ops.randn(size, device=device),
    "randn_like": lambda x, *, dtype: ops.randn(x.shape, device=x.device),
    "randint": lambda high, size, *, dtype, device: ops.randint(0, high, size, device=device),
    "randint.low": lambda low, high, size, *, dtype, device: ops.randint(
        low, high, size, device=device
    ),
    "randperm": lambda count, *, dtype, device: ops.randperm(count, device=device),
    "uniform": lambda x, low, high: ops.rand(x.shape, device=x.device) * (high - low) + low,
    "normal_functional": lambda x, mean, std: ops.randn(x.shape, device=x.device) * std + mean,
    "bernoulli": ops.bernoulli,
    "bernoulli.p": lambda x, p: ops.rand(x.shape, device=x.device) < p,
    "native_dropout": lambda x, p, train: (x if train is False else x.dropout(p),),
}

_SHAPES: dict[str, Row] = {
    **_same("detach permute expand unsqueeze flip repeat split_with_sizes diagonal unfold roll"),
    **_same("tril triu stack pixel_shuffle pixel_unshuffle"),
    **_same("transpose select unbind", "int"),
    **_each("alias clone lift_fresh_copy", lambda x: x),
    **_each("view _unsafe_view", ops.reshape),
    "_to_copy": lambda x, *, dtype: x,
    "copy": lambda x, source, _: source.expand(x.shape),
    "squeeze.dims": lambda x, dims: x.squeeze(dims) if dims else x,
    "slice.Tensor": lambda x, dim, start, end, step: x.slice(dim, start or 0, end, step),
    "cat": lambda parts, dim: ops.cat([part for part in parts if part.shape != (0,)] or parts, dim),
    "constant_pad_nd": lambda x, pad, value: x.pad(pad, value=value),
    "pad": lambda x, pad, mode, value: x.pad(pad, mode=mode, value=value or 0),
    "slice_scatter": composite.slice_scatter,
    "select_scatter": lambda x, source, dim, at: x.slice_scatter(
        source.unsqueeze(dim).to(x.dtype), dim, at % x.shape[dim]
    ),
    "diagonal_scatter": lambda x, source, *diagonal: put(
        x, positions_of(x).diagonal(*diagonal), source
    ),
    "as_strided": composite.as_strided,
    "im2col": lambda x, size, dilation, padding, stride: x.im2col(
        size, stride, padding, dilation=dilation
    ),
    "col2im": lambda x, shape, size, dilation, padding, stride: x.fold(
        shape, size, stride, padding, dilation=dilation
    ),
}

_INDICES: dict[str, Row] = {
    **_same("index_select scatter_add masked_scatter one_hot"),
    **_same("scatter", "src value"),
    **_each("index.Tensor _unsafe_index.Tensor", gather),
    **_each("index_put _unsafe_index_put", composite.index_put),
    "gather": lambda x, dim, index, *, sparse_grad: x.gather(dim, index),
    "scatter_reduce.two": ops.scatter_reduce,
    "index_add": lambda x, dim, index, source, *, alpha: x.index_add(dim, index, source * alpha),
    "embedding": composite.embedding,
    "searchsorted.Tensor": composite.searchsorted,
    "bucketize.Tensor": lambda x, bounds, *, out_int32, right: x.bucketize(bounds, right=right),
    "isin.Tensor_Tensor": lambda x, listed, *, assume_unique, invert: x.isin(listed) != invert,
}

_REDUCTIONS: dict[str, Row] = {
    **_same("amax amin argmax argmin any all logsumexp cummax cummin logcumsumexp"),
    **_same("any all", "dim"),
    "any.dims": lambda x, dim, keepdim: x.bool() if dim == [] else x.any(dim, keepdim),
    **_each("sum sum.dim_IntList", _reduction(ops.sum)),
    **_each("mean mean.dim", _reduction(ops.mean)),
    **_each("prod prod.dim_int", _reduction(ops.prod)),
    "max": Tensor.max,
    "min": Tensor.min,
    "max.dim": ops.max_dim,
    "min.dim": ops.min_dim,
    "var.correction": _spread(ops.var),
    "std.correction": _spread(ops.std),
    "var_mean.correction": lambda x, dim, **options: (
        _spread(ops.var)(x, dim, **options),
        x.mean(dim, options["keepdim"]),
    ),
    "linalg_vector_norm": lambda x, order, dim, keepdim, *, dtype: x.to(
        dtype if x.is_floating_point() else x.dtype
    ).vector_norm(order, dim, keepdim),
    "cumsum": lambda x, dim, *, dtype: x.to(dtype).cumsum(dim),
    "cumprod": lambda x, dim, *, dtype: x.to(dtype).cumprod(dim),
    "sort": ops.sort,
    "sort.stable": lambda x, *, stable, dim, descending: x.sort(dim, descending),
    "topk": lambda x, k, dim, largest, _: x.topk(k, dim, largest),
    "kthvalue": ops.kthvalue,
    "median.dim": ops.median,
    "histc": lambda x, bins, low, high: x.histc(bins=bins, min=low, max=high),
}

_LAYERS: dict[str, Row] = {
    **_same("mm bmm matmul linear addmm baddbmm dot mv"),
    "_cdist_forward": lambda x, y, p, _: x.cdist(y, p=p),
    **_each("_grouped_mm transformers.grouped_mm_fallback", composite.grouped_mm),
    "convolution": composite.convolution,
    "scaled_dot_product_attention": composite.attention,
    "_softmax": lambda x, dim, is_widened: x.to(dtype=composite.widened(x, is_widened)).softmax(
        dim
    ),
    "_log_softmax": lambda x, dim, is_widened: x.to(
        dtype=composite.widened(x, is_widened)
    ).log_softmax(dim),
    "layer_norm": lambda x, shape, weight, bias, eps, _: x.layer_norm(shape, weight, bias, eps=eps),
    "rms_norm": lambda x, shape, weight, eps: x.rms_norm(shape, weight, eps=eps),
    "group_norm": lambda x, groups, weight, bias, eps, _: x.group_norm(
        groups, weight, bias, eps=eps
    ),
    "_native_batch_norm_legit_functional": composite.batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, var, momentum, eps: (
        composite.batch_norm(x, weight, bias, mean, var, False, momentum, eps)[:1]
    ),
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, _, __, eps: x.batch_norm_train(
        weight, bias, eps=eps
    )[:1],
    **{f"max_pool{n}d": _max_pool(getattr(ops, f"max_pool{n}d")) for n in (1, 2, 3)},
    **{
        f"max_pool{n}d_with_indices": _max_pool(getattr(ops, f"max_pool{n}d_with_indices"))
        for n in (2, 3)
    },
    **{f"avg_pool{n}d": _average_pool(getattr(ops, f"avg_pool{n}d")) for n in (1, 2, 3)},
    "_adaptive_avg_pool2d": ops.adaptive_avg_pool2d,
    "_adaptive_avg_pool3d": lambda x, size: (
        x.reshape(1, -1, *x.shape[-3:])
        .interpolate(size=size, mode="area")
        .reshape(*x.shape[:-3], *size)
    ),
    "adaptive_max_pool2d": ops.adaptive_max_pool2d_with_indices,
    **{f"upsample_nearest{n}d.vec": _resize("nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d.vec": _resize("nearest-exact") for n in (1, 2, 3)},
    **_each(
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", _resize("linear")
    ),
    "upsample_bicubic2d.vec": _resize("bicubic"),
    "_upsample_bilinear2d_aa.vec": _resize("bilinear", antialias=True),
    "_upsample_bicubic2d_aa.vec": _resize("bicubic", antialias=True),
    **_each("grid_sampler_2d grid_sampler_3d", composite.grid_sample),
    "cross_entropy_loss": composite.cross_entropy,
    "nll_loss_nd": lambda x, target, weight, reduction, ignored: x.nll_loss(
        target, weight, ignore_index=ignored, reduction=composite.REDUCTIONS[reduction]
    ),
    "binary_cross_entropy_with_logits": lambda x, target, weight, positive, reduction: (
        x.binary_cross_entropy_with_logits(
            target, weight, pos_weight=positive, reduction=composite.REDUCTIONS[reduction]
        )
    ),
    "binary_cross_entropy": lambda x, target, weight, reduction: x.binary_cross_entropy(
        target, weight, reduction=composite.REDUCTIONS[reduction]
    ),
}

_SCIENCE: dict[str, Row] = {
    **{f"fft_{name}": _transform(getattr(fft, name)) for name in ("fft", "ifft", "rfft", "irfft")},
    **{
        f"fft_{name}{many}": _transform_many(getattr(fft, name + many))
        for name in ("fft", "ifft", "rfft", "irfft")
        for many in "2n"
    },
    "linalg_inv": linalg.inv,
    "linalg_det": linalg.det,
    "linalg_slogdet": linalg.slogdet,
    "linalg_matrix_exp": linalg.matrix_exp,
    "linalg_cholesky": lambda a, *, upper: (
        linalg.cholesky(a.adjoint()).adjoint() if upper else linalg.cholesky(a)
    ),
    "linalg_solve": lambda a, b, *, left: (
        linalg.solve(a, b) if left else linalg.solve(a.mT, b.mT).mT
    ),
}

ATEN = _ELEMENTWISE | _CREATION | _SHAPES | _INDICES | _REDUCTIONS | _LAYERS | _SCIENCE
