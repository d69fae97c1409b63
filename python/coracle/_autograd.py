"""Whether ops record gradients."""

import contextlib
from collections.abc import Iterator

from . import _native


@contextlib.contextmanager
def set_grad_enabled(is_enabled: bool) -> Iterator[None]:
    """Has the ops of this thread record gradients, or not. It is a decorator too."""
    before = _native.set_grad_enabled(is_enabled)
    try:
        yield
    finally:
        _native.set_grad_enabled(before)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Has the ops of this thread record no gradients. It is a decorator too."""
    with set_grad_enabled(False):
        yield
