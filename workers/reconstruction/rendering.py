"""Renders stored results from new poses, for the API, in a reconstruction worker.

Rendering has its own queue, so that a request does not wait for a running job. The poses, the
reply and the rendered file pass through the store, under the job's prefix, so any that a killed
process leaves behind are deleted with the job.
"""

import asyncio
import json
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.errors import EchosweepError, InputError, LimitError
from models.runtime.options import RuntimeOptions
from workers.broker.queue import Message, Queue, RequeueMessage
from workers.errors import (
    DeadlineError,
    NotFoundError,
    QueueFullError,
    StorageFullError,
    UnavailableError,
)
from workers.ipc.child import ParentChannel
from workers.ipc.parent import ChildCrashError, spawn_child
from workers.jobs.repository import Job
from workers.logs import log_warning
from workers.settings import WorkerSettings
from workers.storage.object_store import ObjectStore
from workers.storage.temporary_directory import create_temporary_directory

MAX_RENDER_RAYS = 2_000_000  # bounds the response, which is held in memory, to about 50 MB
MAX_QUEUED_RENDERS = 8
_TIMEOUT_S = 300
_POLL_INTERVAL_S = 0.2
_POSES_NAME, _REPLY_NAME, _OUTPUT_NAME = "poses.json", "reply.json", "depth.npz"
# The error types of a reply, with subclasses first. Any other error is reported as unavailable.
_ERROR_TYPES: dict[str, type[EchosweepError]] = {
    "limit_exceeded": LimitError,
    "invalid_input": InputError,
    "not_found": NotFoundError,
}

type Poses = list[list[list[float]]]


@dataclass(frozen=True)
class RenderTask:
    store_location: str
    results_prefix: str
    temporary_directory: Path
    poses: Poses
    runtime: RuntimeOptions
    niceness: int


async def request_rendering(
    queue: Queue, store: ObjectStore, job: Job, poses: Poses
) -> tuple[bytes, list[str]]:
    """Return the `.npz` file of the layers of `job` seen from `poses`, and any warnings."""
    if await queue.get_depth() >= MAX_QUEUED_RENDERS:
        raise QueueFullError(f"{MAX_QUEUED_RENDERS} render requests are waiting: retry later", 10)
    render_id = secrets.token_hex(16)
    prefix = f"{job.key.data_prefix}/renders/{render_id}"
    message = {"prefix": prefix, "results_prefix": job.key.get_results_prefix(job.attempt.number)}
    try:
        await store.write_object(f"{prefix}/{_POSES_NAME}", json.dumps(poses).encode())
        await queue.put_message(render_id, message)
        reply = await _wait_for_reply(store, prefix)
        if "error" in reply:
            raise _ERROR_TYPES.get(reply["code"], UnavailableError)(reply["error"])
        if (content := await store.read_object(f"{prefix}/{_OUTPUT_NAME}")) is None:
            raise NotFoundError("the job was deleted during rendering")
        return content, reply["warnings"]
    finally:
        with suppress(UnavailableError):
            names = _POSES_NAME, _REPLY_NAME, _OUTPUT_NAME
            await store.delete_objects(f"{prefix}/{name}" for name in names)


async def _wait_for_reply(store: ObjectStore, prefix: str) -> dict[str, Any]:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            while (reply := await store.read_object(f"{prefix}/{_REPLY_NAME}")) is None:
                if await store.read_object(f"{prefix}/{_POSES_NAME}") is None:
                    raise NotFoundError("the job was deleted during rendering")
                await asyncio.sleep(_POLL_INTERVAL_S)
    except TimeoutError:
        raise DeadlineError(
            f"no rendering arrived within {_TIMEOUT_S} s: send fewer poses, and check that a "
            "reconstruction worker is running"
        ) from None
    return dict(json.loads(reply))


class RenderWorker:
    """Handles one render request at a time, each in a new compute process."""

    def __init__(self, settings: WorkerSettings, queue: Queue, store: ObjectStore) -> None:
        self.settings, self.queue, self.store = settings, queue, store

    async def process_queue(self, stop_event: asyncio.Event) -> None:
        await self.queue.consume_messages(
            self._handle_message,
            concurrency=1,
            lease_s=self.settings.lease_seconds,
            stop_event=stop_event,
        )

    async def _handle_message(self, message: Message) -> None:
        prefix = message["prefix"]
        try:
            poses = await self.store.read_object(f"{prefix}/{_POSES_NAME}")
            if poses is not None:  # otherwise the request has ended
                reply = await self._render_views(message, json.loads(poses))
                await self.store.write_object(f"{prefix}/{_REPLY_NAME}", json.dumps(reply).encode())
        except (UnavailableError, StorageFullError) as error:
            log_warning("rendering deferred", error=error)
            raise RequeueMessage(delay_s=2) from None

    async def _render_views(self, message: Message, poses: Poses) -> dict[str, Any]:
        """Store the rendered file, and return the reply."""
        try:
            with create_temporary_directory() as directory:
                task = RenderTask(
                    self.store.location,
                    message["results_prefix"],
                    directory,
                    poses,
                    self.settings.runtime,
                    niceness=5 if self.settings.embedded else 0,
                )
                async with (
                    asyncio.timeout(_TIMEOUT_S),
                    spawn_child("workers.reconstruction.rendering:run_render_task") as child,
                ):
                    child.send_message(task)
                    (output_path, warnings), _ = await child.receive_message()
                await self.store.write_object(f"{message['prefix']}/{_OUTPUT_NAME}", output_path)
                return {"warnings": warnings}
        except (ChildCrashError, OSError) as error:
            log_warning("rendering failed", error=error)
            return {"code": None, "error": "the rendering process failed: retry with fewer poses"}
        except EchosweepError as error:
            codes = (code for code in _ERROR_TYPES if isinstance(error, _ERROR_TYPES[code]))
            return {"code": next(codes, None), "error": str(error)}


def run_render_task(parent: ParentChannel) -> None:
    """In the child process, run one `RenderTask` and send its result."""
    task: RenderTask = parent.receive_message()[0]
    os.nice(task.niceness)
    store, directory = ObjectStore(task.store_location), task.temporary_directory
    for name in ("depth.npz", "field.safetensors"):
        path = asyncio.run(store.fetch_file(f"{task.results_prefix}/{name}", directory / name))
        if path is None:
            raise NotFoundError(f"{name} is no longer in the store: run the job again")
        if path != directory / name:  # a local store returns its own file
            (directory / name).symlink_to(path.absolute())

    import numpy as np

    from models.spl.view_rendering import render_views

    output_path = directory / "rendered.npz"
    try:
        warnings = render_views(
            directory,
            np.array(task.poses),
            output_path,
            runtime=task.runtime,
            max_rays=MAX_RENDER_RAYS,
        )
    except InputError as error:  # clients read this message, so it must not contain a server path
        raise type(error)(str(error).replace(f"{directory}/", "")) from None
    parent.send_message((output_path, warnings))
