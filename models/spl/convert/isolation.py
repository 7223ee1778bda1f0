"""Runs a parser in a child process, so that a crash in native code becomes an error message.

SciPy's MATLAB v7 reader can end the process with a segmentation fault on a corrupt file. The child
is started on first use and reused, and it exits when its standard input closes.
"""

import atexit
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.serve_calls()"
_lock = threading.Lock()
_child: subprocess.Popen[bytes] | None = None


def call_isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, or raise `RuntimeError` if it raises or crashes."""
    global _child
    with _lock:
        _child = _child or subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert _child.stdin and _child.stdout
        try:
            pickle.dump((function, arguments), _child.stdin)
            _child.stdin.flush()
            result: T
            result, error_message = pickle.load(_child.stdout)
        except BaseException as error:
            _stop_child()
            if isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise RuntimeError("the parser crashed") from None
            raise
        if error_message is not None:
            _stop_child()  # A parser that failed may have corrupted its process's memory.
            raise RuntimeError(error_message)
        return result


@atexit.register
def _stop_child() -> None:
    global _child
    child, _child = _child, None
    if child:
        with suppress(BrokenPipeError), child:
            child.kill()


def serve_calls() -> None:
    """Answer each pickled (function, arguments) on standard input with (result, error message)."""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply: tuple[Any, str | None] = function(*arguments), None
        except Exception as error:
            reply = None, str(error) or type(error).__name__
        pickle.dump(reply, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()
        del reply
