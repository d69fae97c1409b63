"""The tensor: what Python adds to the table of ops."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from . import _create, _indexing, _native
from ._device import Device, device_of
from ._dtype import DType
from ._ops import Ops
from .errors import InvalidArgumentError

Operand: TypeAlias = "Tensor | builtins.float"
_Binary: TypeAlias = "Callable[[Tensor, Operand], Tensor]"
_ON_HOST = (1, 0)


def _operator(method: Callable[[Any, Any], Tensor]) -> _Binary:
    def apply(self: Tensor, other: Operand) -> Any:
        if isinstance(other, np.ndarray):
            other = _create.tensor(other, device=self.device)
        is_known = isinstance(other, Tensor | int | float | np.number | np.bool_)
        return method(self, other) if is_known else NotImplemented

    return apply


def _reflected(method: Callable[[Any, Any], Tensor]) -> _Binary:
    def swapped(self: Tensor, other: Operand) -> Tensor:
        if not isinstance(other, Tensor):
            # With no dimensions, it takes part in promotion as a number does.
            is_wide = self.dtype == DType.float64
            other = _create.tensor(other, self.dtype if is_wide else None, self.device)
        return method(other, self)

    return _operator(swapped)


def _in_place(method: Callable[[Any, Any], Tensor]) -> _Binary:
    return lambda self, other: self._become(method(self, other))


def _augmented(method: Callable[[Any, Any], Tensor]) -> _Binary:
    # Python stores the result of `x[i] += y` itself.
    return _operator(
        lambda self, y: (self.clone() if self._is_view() else self)._become(method(self, y))
    )


class Tensor(Ops):
    """An array on a device. Ops are checked at the call, and run when a result is read.

    `x += y` and `x[i] = y` give this object a new value. A slice or a reshape is a value of its
    own. A change to it is refused while its source exists, since it would not reach that.
    """

    __slots__ = ("__weakref__", "_handle", "_is_leaf", "_leaf_of_grad", "_sources")
    # NumPy leaves `array + tensor` to the tensor.
    __array_ufunc__ = None

    def __init__(self, handle: _native.Handle) -> None:
        if not isinstance(handle, _native.Handle):
            raise TypeError("make a tensor with coracle.tensor")
        self._handle = handle
        self._is_leaf = False
        # The tensors that a change to this one would reach in PyTorch.
        self._sources: tuple[weakref.ref[Tensor], ...] = ()
        # So that `w.grad.zero_()` reaches `w`.
        self._leaf_of_grad: Tensor | None = None

    @property
    def shape(self) -> tuple[builtins.int, ...]:
        return tuple(self._handle.shape)

    @property
    def ndim(self) -> builtins.int:
        return len(self._handle.shape)

    @property
    def dtype(self) -> DType:
        return DType(self._handle.dtype)

    @property
    def device(self) -> Device:
        return self._handle.device

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def dim(self) -> builtins.int:
        return self.ndim

    def numel(self) -> builtins.int:
        return math.prod(self.shape)

    @overload
    def size(self) -> tuple[builtins.int, ...]: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> builtins.bool:
        return "float" in self.dtype.name

    # Gradients

    @property
    def requires_grad(self) -> builtins.bool:
        return self._handle.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: builtins.bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Tensor:
        """Makes it a leaf that gathers gradients, or one that does not."""
        if requires_grad != self.requires_grad:
            self._handle = (self.with_grad() if requires_grad else self.detach())._handle
            self._is_leaf, self._sources = requires_grad, ()
        return self

    def with_grad(self) -> Tensor:
        """The same data as a new leaf, which gathers gradients."""
        leaf = super().with_grad()
        leaf._is_leaf = True
        return leaf

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that have reached this leaf. Set it to None to clear it."""
        grad = self._grad()
        if grad is not None:
            grad._leaf_of_grad = self
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None or self._is_leaf:
            self._set_grad(grad)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool = False,
        create_graph: builtins.bool = False,
    ) -> None:
        """Adds the gradient of this number to that of every leaf behind it."""
        if gradient is None and self.numel() != 1:
            raise InvalidArgumentError(f"shape {self.shape} is not one number; pass its `gradient`")
        self._backward(gradient=gradient, retain_graph=retain_graph, create_graph=create_graph)

    # Changes in place

    def _is_view(self) -> builtins.bool:
        return any(it() is not None for it in self._sources)

    def _viewing(self, source: Tensor) -> Tensor:
        self._sources = (weakref.ref(source), *(it for it in source._sources if it() is not None))
        return self

    def _become(self, value: Tensor) -> Tensor:
        if self._is_view():
            raise InvalidArgumentError(
                "a change to x[i] or another view would not reach x; write x[i, j] = y, or change "
                "a clone()"
            )
        if value.shape != self.shape:
            raise InvalidArgumentError(f"shape {value.shape} cannot replace shape {self.shape}")
        if _kind(value.dtype) > _kind(self.dtype):
            raise InvalidArgumentError(f"a {value.dtype} result cannot be kept in {self.dtype}")
        value = value.to(self.dtype)
        if self._is_leaf:
            if _native.is_grad_enabled():
                raise InvalidArgumentError("a leaf with gradients changes only within no_grad()")
            # A loop that reads nothing would otherwise build up the graph of all its steps.
            value.eval()
            value = value.with_grad()
            value.grad = self.grad
        self._handle = value._handle
        if self._leaf_of_grad is not None:
            self._leaf_of_grad.grad = self
        return self

    def copy_(self, source: Tensor) -> Tensor:
        """Takes the values of another tensor, which is broadcast to this one's shape."""
        return self._become(source.to(self.device, self.dtype).expand(self.shape))

    def zero_(self) -> Tensor:
        return self._become(self.zeros_like())

    def fill_(self, value: builtins.float) -> Tensor:
        return self._become(self.full_like(value))

    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        return self._become(self.clamp(min, max))

    def __getitem__(self, key: _indexing.Key) -> Tensor:
        part = _indexing.pick(self, key)
        return part._viewing(self) if _indexing.gives_view(key) else part

    def __setitem__(self, key: _indexing.Key, value: Any) -> None:
        if not isinstance(value, Tensor):
            value = _create.tensor(value, self.dtype, self.device)
        self._become(_indexing.put(self, _indexing.positions_of(self)[key], value))

    # Ops whose arguments PyTorch overloads

    def to(
        self,
        *to: DType | Device | str,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> Tensor:
        """On another device, or with another dtype, or both."""
        for target in to:
            dtype, device = (target, device) if isinstance(target, DType) else (dtype, target)
        moved = self if device is None else self._handle.to(device_of(device))
        return moved if dtype is None else moved._to(dtype)

    def cpu(self) -> Tensor:
        return self.to("cpu")

    @overload
    def max(self, dim: Tensor | None = None) -> Tensor: ...
    @overload
    def max(self, dim: builtins.int, keepdim: builtins.bool = False) -> tuple[Tensor, Tensor]: ...
    def max(self, dim: Any = None, keepdim: builtins.bool = False) -> Any:
        """The largest element, or along a dimension the values and their indices."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self._max() if dim is None else self.max_dim(dim, keepdim)

    @overload
    def min(self, dim: Tensor | None = None) -> Tensor: ...
    @overload
    def min(self, dim: builtins.int, keepdim: builtins.bool = False) -> tuple[Tensor, Tensor]: ...
    def min(self, dim: Any = None, keepdim: builtins.bool = False) -> Any:
        """The smallest element, or along a dimension the values and their indices."""
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self._min() if dim is None else self.min_dim(dim, keepdim)

    def split(
        self, size: builtins.int | Sequence[builtins.int], dim: builtins.int = 0
    ) -> list[Tensor]:
        """Parts of one size, or of these sizes."""
        if isinstance(size, Sequence):
            return self.split_with_sizes(size, dim)
        return self._split(size, dim)

    def float(self) -> Tensor:
        return self._to(DType.float32)

    def double(self) -> Tensor:
        return self._to(DType.float64)

    def half(self) -> Tensor:
        return self._to(DType.float16)

    def bfloat16(self) -> Tensor:
        return self._to(DType.bfloat16)

    def int(self) -> Tensor:
        return self._to(DType.int32)

    def long(self) -> Tensor:
        return self._to(DType.int64)

    def bool(self) -> Tensor:
        return self._to(DType.bool)

    # Reading

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[builtins.int, builtins.int] | None = None,
        dl_device: tuple[builtins.int, builtins.int] | None = None,
        copy: builtins.bool | None = None,
    ) -> Any:
        if copy is False or dl_device not in (None, _ON_HOST):
            raise BufferError("a coracle tensor can only be copied, and only to the host")
        return _native.to_capsule(self, max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return _ON_HOST

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of its values. NumPy has no bfloat16, so that becomes float32."""
        array = np.from_dlpack(self.float() if self.dtype == DType.bfloat16 else self)
        return np.require(array, requirements="W")

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a coracle tensor can only be copied")
        return np.asarray(self.numpy(), dtype)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a number of Python's."""
        if self.numel() != 1:
            raise InvalidArgumentError(f"shape {self.shape} does not have exactly one element")
        return self.numpy().item()

    def __bool__(self) -> builtins.bool:
        return bool(self.item())

    def __int__(self) -> builtins.int:
        return int(self.item())

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __index__(self) -> builtins.int:
        return operator.index(self.item())

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self.select(0, at) for at in range(len(self)))

    def __contains__(self, value: Operand) -> builtins.bool:
        return bool(self.eq(value).any())

    def __repr__(self) -> str:
        return self._to_text()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __copy__(self) -> Tensor:
        return self.detach().clone().requires_grad_(self._is_leaf)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _create.tensor, (self.numpy(), self.dtype, None, self._is_leaf)

    # Operators

    __hash__ = object.__hash__
    __eq__, __ne__ = _operator(Ops.eq), _operator(Ops.ne)  # type: ignore[assignment]
    __lt__, __le__ = _operator(Ops.lt), _operator(Ops.le)
    __gt__, __ge__ = _operator(Ops.gt), _operator(Ops.ge)
    __neg__, __abs__, __invert__ = Ops.neg, Ops.abs, Ops.bitwise_not
    __add__ = __radd__ = _operator(Ops.add)
    __mul__ = __rmul__ = _operator(Ops.mul)
    __and__ = __rand__ = _operator(Ops.bitwise_and)
    __or__ = __ror__ = _operator(Ops.bitwise_or)
    __xor__ = __rxor__ = _operator(Ops.bitwise_xor)
    __sub__, __rsub__ = _operator(Ops.sub), _operator(Ops.rsub)
    __truediv__, __rtruediv__ = _operator(Ops.div), _operator(Ops.rdiv)
    __floordiv__, __rfloordiv__ = _operator(Ops.floor_divide), _reflected(Ops.floor_divide)
    __mod__, __rmod__ = _operator(Ops.remainder), _reflected(Ops.remainder)
    __pow__, __rpow__ = _operator(Ops.pow), _reflected(Ops.pow)
    __matmul__, __rmatmul__ = _operator(Ops.matmul), _reflected(Ops.matmul)
    __lshift__, __rshift__ = _operator(Ops.bitwise_left_shift), _operator(Ops.bitwise_right_shift)
    __iadd__, add_ = _augmented(Ops.add), _in_place(Ops.add)
    __isub__, sub_ = _augmented(Ops.sub), _in_place(Ops.sub)
    __imul__, mul_ = _augmented(Ops.mul), _in_place(Ops.mul)
    __itruediv__, div_ = _augmented(Ops.div), _in_place(Ops.div)

    def __pos__(self) -> Tensor:
        return self


def _as_view(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(method)
    def view(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return method(self, *args, **kwargs)._viewing(self)

    return view


_VIEWS = "view reshape flatten permute transpose squeeze unsqueeze narrow select diagonal detach"
for _name in _VIEWS.split():
    setattr(Tensor, _name, _as_view(getattr(Ops, _name)))


def _kind(dtype: DType) -> int:
    """Bools, integers, floats and complex numbers, in rising order."""
    return next(at for at, it in enumerate(("bool", "int", "float", "complex")) if it in dtype.name)
