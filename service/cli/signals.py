"""Graceful interruption of commands that write checkpoints."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. Repeating the signal terminates the process."""
    stop_event = threading.Event()

    def request_stop(signal_number: int, _frame: object) -> None:
        stop_event.set()
        signal.signal(signal_number, signal.SIG_DFL)

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
