"""The entry point of a compute process, and its end of the channel to `workers.ipc.parent`."""

import multiprocessing
import os
import pickle
import pkgutil
import select
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from models.errors import EchosweepError
from workers.ipc.gc_tuning import tune_gc

# A frame holds the part count, each part's size, a pickled message, and any number of blobs.
# Blobs are input files and result bodies. They bypass pickle, which avoids two copies.
SIZE_FIELD = struct.Struct("<Q")


@dataclass(frozen=True)
class ChildError:
    """Reports an unexpected exception. The child exits after sending it."""

    summary: str
    traceback: str


def encode_frame(message: object, blobs: Sequence[bytes]) -> list[bytes]:
    parts = [pickle.dumps(message), *blobs]
    header = b"".join(SIZE_FIELD.pack(size) for size in (len(parts), *map(len, parts)))
    return [header + parts[0], *blobs]


class ParentChannel:
    """A blocking connection to the parent. The process exits when the parent closes it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send_message(self, message: object, blobs: Sequence[bytes] = ()) -> None:
        for part in encode_frame(message, blobs):
            self._connection.sendall(part)

    def receive_message(self) -> tuple[Any, list[bytes]]:
        (part_count,) = SIZE_FIELD.unpack(self._read_bytes(SIZE_FIELD.size))
        sizes = SIZE_FIELD.iter_unpack(self._read_bytes(part_count * SIZE_FIELD.size))
        pickled_message, *blobs = [self._read_bytes(size) for (size,) in sizes]
        return pickle.loads(pickled_message), blobs

    def has_pending_message(self) -> bool:
        return bool(select.select([self._connection], [], [], 0)[0])

    def _read_bytes(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self._connection.recv(size - len(data), socket.MSG_WAITALL)):
                os._exit(0)
            data += chunk
        return data


def run_child(target: str, socket_descriptor: int) -> None:
    """Call `target`, given as `module:function`, with the `ParentChannel`, and then exit."""
    # Ctrl-C and service managers signal the process group. Only the parent acts on the signal.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tune_gc()
    # Under Python 3.14's default method, Numba creates a semaphore that `os._exit` would leak.
    multiprocessing.set_start_method("spawn")
    parent = ParentChannel(socket.socket(fileno=socket_descriptor))
    try:
        pkgutil.resolve_name(target)(parent)
    except EchosweepError as error:
        parent.send_message(error)
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        parent.send_message(ChildError(summary, traceback.format_exc()))
    finally:
        os._exit(0)


def _exit_with_parent() -> None:
    """Exit at the end of stdin, a pipe that closes when the parent exits or is killed."""
    os.read(0, 1)
    os._exit(1)
