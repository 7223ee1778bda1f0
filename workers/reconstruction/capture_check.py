"""Validates an uploaded capture's headers in a child process with resource limits.

A corrupt file can crash or hang the HDF5 library, so the API process never parses one.
"""

import asyncio
import resource
import time
from contextlib import suppress
from typing import NamedTuple

from models.errors import InputError, LimitError
from models.spl.settings import CaptureLimits
from workers.errors import UnavailableError
from workers.ipc.child import ParentChannel
from workers.ipc.parent import SIGKILL_CAUSE, ChildCrashError, spawn_child
from workers.logs import log_warning
from workers.storage.object_store import ObjectStore

_TIMEOUT_S = 120
_MAX_MEMORY_BYTES = 2**30  # in addition to the memory that the imports use
_MAX_CPU_TIME_S = 10


class CaptureSummary(NamedTuple):
    warnings: list[str]
    ray_count: int  # including the query views


async def check_stored_capture(
    store: ObjectStore, key: str, limits: CaptureLimits
) -> CaptureSummary:
    """Summarise the capture at `key`, or raise `InputError` if it is invalid."""
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            spawn_child("workers.reconstruction.capture_check:run_header_check") as child,
        ):
            child.send_message((store.location, key, limits))
            summary: CaptureSummary = (await child.receive_message())[0]
            return summary
    except (ChildCrashError, TimeoutError) as error:
        log_warning("capture check failed", error=error)
        # A slow store or an out-of-memory kill does not imply that the file is invalid.
        if isinstance(error, TimeoutError) or str(error) == SIGKILL_CAUSE:
            raise UnavailableError("the capture could not be checked: retry the request") from None
        raise InputError("the capture is corrupt and cannot be read: save it again") from None


def run_header_check(parent: ParentChannel) -> None:
    """In the child process, read a capture's headers and send a `CaptureSummary`."""
    import psutil

    from models.spl.capture.header import check_capture

    (store_location, key, limits), _ = parent.receive_message()
    with ObjectStore(store_location).open_object(key) as file:
        with suppress(ValueError):  # raised if a stricter limit already applies
            max_bytes = psutil.Process().memory_info().vms + _MAX_MEMORY_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
            max_cpu_time_s = int(time.process_time()) + _MAX_CPU_TIME_S
            resource.setrlimit(resource.RLIMIT_CPU, (max_cpu_time_s, 2 * max_cpu_time_s))
        try:
            header = check_capture(file, limits)
        except MemoryError:
            raise LimitError(
                f"the capture's headers need more than {_MAX_MEMORY_BYTES:,} bytes of memory: "
                "save it again"
            ) from None
    view_count = header.view_count + len(header.query_poses)
    ray_count = view_count * header.row_count * header.column_count
    parent.send_message(CaptureSummary(list(header.warnings), ray_count))
