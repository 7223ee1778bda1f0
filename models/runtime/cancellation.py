"""Cooperative cancellation of a computation. This module imports no numerical library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_cancellation_predicate: ContextVar[Callable[[], bool] | None] = ContextVar(
    "cancellation_predicate", default=None
)


class ComputationCancelledError(Exception):
    """The predicate of the enclosing `cancel_when` block returned True."""


@contextmanager
def cancel_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Abort the block with `ComputationCancelledError` once `is_cancelled()` returns True.

    Segmentation polls the predicate on the calling thread, before each pass of the network and, on
    the cpu engine, before each convolution. The segmenter remains usable afterwards.
    """
    token = _cancellation_predicate.set(is_cancelled)
    try:
        yield
    finally:
        _cancellation_predicate.reset(token)


def raise_if_cancelled() -> None:
    """Poll the predicate of the innermost `cancel_when` block, if there is one."""
    is_cancelled = _cancellation_predicate.get()
    if is_cancelled is not None and is_cancelled():
        raise ComputationCancelledError
