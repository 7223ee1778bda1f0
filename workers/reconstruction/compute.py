"""The reconstruction compute process, which runs one attempt of a job.

The parent imports this module for its message types, so numerical imports are local.
"""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.errors import InputError
from models.runtime.options import RuntimeOptions
from models.spl.job import JobPaused, Progress
from models.spl.settings import CaptureLimits, ReconstructionSettings
from workers.errors import NotFoundError, StorageFullError
from workers.ipc.child import ParentChannel
from workers.storage.object_store import STORAGE_FULL_MESSAGE, ObjectStore, is_storage_full

PAUSE_REQUESTED = "pause_requested"  # sent by the parent
CHECKPOINT_SAVED, PAUSED = "checkpoint_saved", "paused"  # sent by the child
_MIN_PROGRESS_INTERVAL_S = 0.2


@dataclass(frozen=True)
class ReconstructionTask:
    store_location: str
    capture_key: str
    checkpoints_prefix: str
    results_prefix: str
    temporary_directory: Path
    options: dict[str, Any]
    runtime: RuntimeOptions
    limits: CaptureLimits
    niceness: int


@dataclass(frozen=True)
class ObjectCheckpointStore:
    """A `CheckpointStore` in the object store, which notifies the parent of each save."""

    store: ObjectStore
    prefix: str
    parent: ParentChannel

    def load(self, name: str) -> bytes | None:
        return asyncio.run(self.store.read_object(f"{self.prefix}/{name}"))

    def save(self, name: str, data: bytes) -> None:
        asyncio.run(self.store.write_object(f"{self.prefix}/{name}", data))
        self.parent.send_message(CHECKPOINT_SAVED)


def run_job(parent: ParentChannel) -> None:
    """Run a `ReconstructionTask` and store its results. Any later message requests a pause."""
    task: ReconstructionTask = parent.receive_message()[0]
    os.nice(task.niceness)  # niceness is per thread, so this must precede the thread pools

    from models.spl.pipeline import reconstruct_capture

    last_report_time, last_stage = 0.0, ""

    def report_progress(progress: Progress) -> None:
        nonlocal last_report_time, last_stage
        now = time.monotonic()
        if progress.stage != last_stage or now - last_report_time > _MIN_PROGRESS_INTERVAL_S:
            last_report_time, last_stage = now, progress.stage
            parent.send_message(progress)

    store = ObjectStore(task.store_location)
    output_directory = task.temporary_directory / "results"
    try:
        download_path = task.temporary_directory / "capture"
        capture_path = asyncio.run(store.fetch_file(task.capture_key, download_path))
        if capture_path is None:
            raise NotFoundError("the capture is no longer in the store: upload it again")
        result = reconstruct_capture(
            capture_path,
            output_directory,
            ReconstructionSettings(**task.options),
            progress=report_progress,
            checkpoints=ObjectCheckpointStore(store, task.checkpoints_prefix, parent),
            pause=parent.has_pending_message,
            runtime=task.runtime,
            limits=task.limits,
        )
    except JobPaused:
        return parent.send_message(PAUSED)
    except InputError as error:  # clients read this message, so it must not contain a server path
        raise type(error)(str(error).replace(str(capture_path), "the capture")) from None
    except OSError as error:
        if is_storage_full(error):
            raise StorageFullError(STORAGE_FULL_MESSAGE) from None
        raise
    for name in result.files:
        asyncio.run(store.write_object(f"{task.results_prefix}/{name}", output_directory / name))
    return parent.send_message(result)
