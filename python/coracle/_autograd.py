"""Whether ops record gradients."""

import contextlib
from collections.abc import Iterator

from . import _native


def set_grad_enabled(is_enabled: bool) -> contextlib.ExitStack:
    """Has the ops of this thread record gradients, or not. `with` undoes it at its end."""
    undo = contextlib.ExitStack()
    undo.callback(_native.set_grad_enabled, _native.set_grad_enabled(is_enabled))
    return undo


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Has the ops of this thread record no gradients. It is a decorator too."""
    with set_grad_enabled(False):
        yield
