"""Cancellation of blocking calls that `AsyncClient` runs in threads."""

import threading
import time
from concurrent.futures import CancelledError
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def raise_if_cancelled() -> None:
    if (event := cancel_event.get()) and event.is_set():
        raise CancelledError


def sleep_unless_cancelled(seconds: float) -> None:
    if event := cancel_event.get():
        event.wait(seconds)
        raise_if_cancelled()
    else:
        time.sleep(seconds)
