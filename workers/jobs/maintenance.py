"""Periodic requeueing and expiry of jobs. Several API processes may run these concurrently."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from models.errors import EchosweepError
from workers.broker.queue import Queue
from workers.jobs.repository import JobKey, JobRepository
from workers.logs import log_event, log_exception, log_warning


async def run_periodically(
    interval_s: float, maintenance_task: Callable[[], Awaitable[None]]
) -> None:
    """Run `maintenance_task` until cancelled. A failure is logged and does not end the loop."""
    while True:
        try:
            await maintenance_task()
        except EchosweepError as error:
            log_warning("maintenance task deferred", error=error)
        except Exception:
            log_exception("maintenance task failed")
        await asyncio.sleep(interval_s)


async def enqueue_job(queue: Queue, job_key: JobKey) -> None:
    await queue.put_message(job_key.id, {"tenant": job_key.tenant, "id": job_key.id})


async def requeue_unfinished_jobs(repository: JobRepository, queue: Queue) -> None:
    """Enqueue each unfinished job that is missing from `queue`, as after a Redis restart."""
    for job_key in await repository.list_unfinished_jobs():
        await enqueue_job(queue, job_key)


async def delete_expired_jobs(
    repository: JobRepository, job_ttl_s: float, upload_ttl_s: float
) -> None:
    """Delete finished jobs after `job_ttl_s`, and uploads without a job after `upload_ttl_s`."""
    store, now = repository.store, time.time()
    data_mtimes = await store.list_objects("data")
    spec_keys = await store.list_objects("jobs")
    job_mtimes: dict[JobKey, float] = {}
    for object_key, mtime in data_mtimes.items():
        if job_key := JobKey.from_object_key(object_key):
            job_mtimes[job_key] = max(mtime, job_mtimes.get(job_key, 0))
    for job_key, mtime in job_mtimes.items():
        if job_key.spec_key in spec_keys:
            is_expired = now - data_mtimes.get(job_key.outcome_key, now) > job_ttl_s
            was_deleted = is_expired and await repository.delete_job(job_key)
        else:
            is_expired = now - mtime > upload_ttl_s
            was_deleted = is_expired and await repository.delete_orphaned_objects(job_key)
        if was_deleted:
            log_event("expired", job=job_key.id)
    if store.directory:
        await asyncio.to_thread(_delete_partial_files, store.directory, now - upload_ttl_s)


def _delete_partial_files(store_directory: Path, cutoff_time: float) -> None:
    """Delete the `NAME#N` temporary files of killed writers, which obstore does not list."""
    # Unlike `glob`, `os.walk` tolerates directories that are deleted during the traversal.
    for parent, _, filenames in os.walk(store_directory / "data"):
        for path in (Path(parent, name) for name in filenames if "#" in name):
            with suppress(OSError):
                job_key = JobKey.from_object_key(path.relative_to(store_directory).as_posix())
                if job_key and path.stat().st_mtime < cutoff_time:
                    path.unlink()
                    path.parent.rmdir()  # fails unless the directory is now empty
