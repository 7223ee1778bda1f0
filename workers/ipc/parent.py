"""Starts a compute process and communicates with it from the event loop.

A separate process keeps the event loop free to renew leases, can be killed to cancel its work,
and isolates crashes and out-of-memory kills.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from models.errors import EchosweepError
from workers.ipc.child import SIZE_FIELD, ChildError, encode_frame
from workers.logs import log_event

SIGKILL_CAUSE = "killed by SIGKILL, most likely out of memory"

# The child uses the parent's `sys.path`, so it never imports from the working directory.
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[3:]; from workers.ipc.child import run_child; "
    "run_child(sys.argv[1], int(sys.argv[2]))"
)
_SECRET_VARIABLES = ("ECHOSWEEP_API_KEYS", "ECHOSWEEP_REDIS_URL", "ECHOSWEEP_WEBHOOK_SECRET")
_SOCKET_BUFFER_BYTES = 4 * 2**20  # holds a typical scan, if the kernel permits this size


class ChildCrashError(Exception):
    """The compute process ended unexpectedly. The message gives the cause."""


@dataclass
class ChildProcess:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send_message(self, message: object, blobs: Sequence[bytes] = ()) -> None:
        if not self.writer.is_closing():  # otherwise `receive_message` reports the crash
            self.writer.writelines(encode_frame(message, blobs))

    async def receive_message(self) -> tuple[Any, list[bytes]]:
        """Return the next message and its blobs, or raise the error that ended the child."""
        read_bytes = self.reader.readexactly
        try:
            (part_count,) = SIZE_FIELD.unpack(await read_bytes(SIZE_FIELD.size))
            sizes = SIZE_FIELD.iter_unpack(await read_bytes(part_count * SIZE_FIELD.size))
            pickled_message, *blobs = [await read_bytes(size) for (size,) in sizes]
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ChildCrashError(_describe_exit_status(await self.kill_process())) from None
        message = pickle.loads(pickled_message)
        if isinstance(message, EchosweepError):
            raise message
        if isinstance(message, ChildError):
            log_event("compute process failed", logging.ERROR, traceback=message.traceback)
            raise ChildCrashError(message.summary)
        return message, blobs

    async def kill_process(self) -> int:
        """Kill the process if it is still running, and return its exit status."""
        self.process.kill()
        return await asyncio.to_thread(self.process.wait)


@asynccontextmanager
async def spawn_child(target: str) -> AsyncIterator[ChildProcess]:
    """Run `target`, given as `module:function`, in a new interpreter, and kill it on exit."""
    parent_socket, child_socket = socket.socketpair()
    for endpoint in (parent_socket, child_socket):
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    reader, writer = await asyncio.open_unix_connection(
        sock=parent_socket, limit=_SOCKET_BUFFER_BYTES
    )
    environment = {
        name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES
    }
    try:
        with child_socket:
            descriptor = child_socket.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, target, str(descriptor), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                env=environment,
            )
        with process:
            child = ChildProcess(process, reader, writer)
            try:
                yield child
            finally:
                await child.kill_process()
    finally:
        writer.transport.abort()


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGKILL:
        return SIGKILL_CAUSE
    if status < 0:
        return f"terminated by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"
