"""Job persistence. The object store is authoritative, because Redis may lose its data.

    jobs/TENANT/ID.json               the `JobSpec`
    keys/TENANT/HASH.json             a copy of the `JobSpec`, indexed by its Idempotency-Key
    open/TENANT/ID                    an empty marker that exists until the job finishes
    webhooks/TENANT/ID                an empty marker that exists until the webhook is delivered
    data/TENANT/ID/capture
    data/TENANT/ID/runs/N.json        a `JobAttempt`; the creator of the highest N owns the job
    data/TENANT/ID/checkpoints/NAME
    data/TENANT/ID/results/N/NAME
    data/TENANT/ID/end.json           the `JobOutcome`

A local store has create-only writes but no compare-and-swap, so each record has a single writer.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import NamedTuple, Self

from workers.errors import StorageFullError
from workers.jobs.records import CorruptRecordError, JobAttempt, JobOutcome, JobSpec
from workers.logs import log_warning
from workers.storage.object_store import ObjectStore

JOB_ID_PATTERN = "[0-9a-f]{32}"
# The pattern is strict, because matching objects may be deleted and a store may hold other data.
_OBJECT_KEY_PATTERN = re.compile(
    rf"(?:jobs|open|webhooks|data)/([0-9a-f]{{16}})/({JOB_ID_PATTERN})(?:$|/|\.json$)"
)


class JobKey(NamedTuple):
    """Identifies a job, and derives the keys of its objects."""

    tenant: str
    id: str

    @classmethod
    def generate_for_tenant(cls, tenant: str) -> Self:
        """Return a new key. Ids sort by creation time."""
        return cls(tenant, f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}")

    @classmethod
    def from_object_key(cls, object_key: str) -> Self | None:
        """Return the key of the job that owns `object_key`, or None if no job does."""
        match = _OBJECT_KEY_PATTERN.match(object_key)
        return cls(*match.groups()) if match else None

    @property
    def spec_key(self) -> str:
        return f"jobs/{self.tenant}/{self.id}.json"

    @property
    def marker_key(self) -> str:
        return f"open/{self.tenant}/{self.id}"

    @property
    def webhook_marker_key(self) -> str:
        return f"webhooks/{self.tenant}/{self.id}"

    @property
    def marker_keys(self) -> tuple[str, ...]:
        return self.marker_key, self.webhook_marker_key

    @property
    def data_prefix(self) -> str:
        return f"data/{self.tenant}/{self.id}"

    @property
    def capture_key(self) -> str:
        return f"{self.data_prefix}/capture"

    @property
    def checkpoints_prefix(self) -> str:
        return f"{self.data_prefix}/checkpoints"

    @property
    def attempts_prefix(self) -> str:
        return f"{self.data_prefix}/runs"

    @property
    def outcome_key(self) -> str:
        return f"{self.data_prefix}/end.json"

    def get_attempt_key(self, attempt_number: int) -> str:
        return f"{self.attempts_prefix}/{attempt_number:06}.json"

    def get_results_prefix(self, attempt_number: int) -> str:
        return f"{self.data_prefix}/results/{attempt_number:06}"


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    attempt: JobAttempt  # the latest attempt, or number 0 before the first
    outcome: JobOutcome | None = None

    @property
    def key(self) -> JobKey:
        return JobKey(self.spec.tenant, self.spec.id)


class JobRepository:
    def __init__(self, store: ObjectStore) -> None:
        self.store = store

    async def create_job(self, spec: JobSpec) -> Job:
        """Record a job whose capture is already stored.

        If a concurrent request has used the same idempotency key, return that request's job.
        """
        while spec.key and not await self.store.create_object(
            _get_index_key(spec.tenant, spec.key), spec.to_bytes()
        ):
            if existing_job := await self.find_by_idempotency_key(spec.tenant, spec.key):
                await self.store.delete_objects([JobKey(spec.tenant, spec.id).capture_key])
                return existing_job
        return await self._write_spec(spec)

    async def find_by_idempotency_key(self, tenant: str, key_hash: str) -> Job | None:
        index_key = _get_index_key(tenant, key_hash)
        if (data := await self.store.read_object(index_key)) is None:
            return None
        spec = JobSpec.from_bytes(data)
        job_key = JobKey(tenant, spec.id)
        if job := await self.get_job(job_key):
            return job
        if job_key.capture_key in await self.store.list_objects(job_key.data_prefix):
            return await self._write_spec(spec)  # completes an interrupted `create_job`
        await self.store.delete_objects([index_key])
        return None

    async def get_job(self, job_key: JobKey) -> Job | None:
        spec_data, outcome_data = await asyncio.gather(
            self.store.read_object(job_key.spec_key), self.store.read_object(job_key.outcome_key)
        )
        if spec_data is None:
            return None
        if outcome_data is not None:
            outcome = JobOutcome.from_bytes(outcome_data)
            return Job(JobSpec.from_bytes(spec_data), outcome.run, outcome)
        attempt_keys = await self.store.list_objects(job_key.attempts_prefix)
        attempt_data = await self.store.read_object(max(attempt_keys)) if attempt_keys else None
        return Job(
            JobSpec.from_bytes(spec_data),
            JobAttempt() if attempt_data is None else JobAttempt.from_bytes(attempt_data),
        )

    async def list_jobs(
        self, tenant: str, limit: int, cursor: str | None
    ) -> tuple[list[Job], str | None]:
        """Return up to `limit` jobs older than `cursor`, newest first, and the next cursor."""
        all_keys = await self._list_job_keys(f"jobs/{tenant}")
        older_keys = [key for key in reversed(all_keys) if not cursor or key.id < cursor]
        page_keys = older_keys[:limit]

        async def get_job_unless_corrupt(job_key: JobKey) -> Job | None:
            try:
                return await self.get_job(job_key)
            except CorruptRecordError:
                log_warning("corrupt job skipped", job=job_key.id)
                return None

        jobs = await asyncio.gather(*map(get_job_unless_corrupt, page_keys))
        return [job for job in jobs if job], page_keys[-1].id if len(older_keys) > limit else None

    async def list_unfinished_jobs(self) -> list[JobKey]:
        """List the unfinished jobs of all tenants, oldest first."""
        return await self._list_job_keys("open")

    async def list_pending_webhooks(self) -> list[JobKey]:
        return await self._list_job_keys("webhooks")

    async def is_current_attempt(self, job_key: JobKey, attempt: JobAttempt) -> bool:
        """Return False if the job has finished, was deleted, or has a later attempt."""
        keys = await self.store.list_objects(job_key.data_prefix)
        latest_key = max(
            (key for key in keys if key.startswith(job_key.attempts_prefix)), default=""
        )
        # A heartbeat can recreate the attempt of a deleted job, but never its capture.
        return (
            job_key.capture_key in keys
            and job_key.outcome_key not in keys
            and latest_key == job_key.get_attempt_key(attempt.number)
        )

    async def create_attempt(self, job_key: JobKey, attempt: JobAttempt) -> bool:
        """Claim the job. Return False if another worker created this attempt number first."""
        attempt_key = job_key.get_attempt_key(attempt.number)
        return await _finish_despite_cancellation(
            self.store.create_object(attempt_key, attempt.to_bytes())
        )

    async def update_attempt(self, job_key: JobKey, attempt: JobAttempt) -> None:
        attempt_key = job_key.get_attempt_key(attempt.number)
        await _finish_despite_cancellation(self.store.write_object(attempt_key, attempt.to_bytes()))

    async def finish_job(self, job_key: JobKey, outcome: JobOutcome) -> bool:
        """Record `outcome`. Return False if the job already had one."""
        try:
            was_created = await self.store.create_object(job_key.outcome_key, outcome.to_bytes())
        except StorageFullError:
            # Deleting the inputs frees space for the outcome record.
            checkpoint_keys = await self.store.list_objects(job_key.checkpoints_prefix)
            await self.store.delete_objects([job_key.capture_key, *checkpoint_keys])
            was_created = await self.store.create_object(job_key.outcome_key, outcome.to_bytes())
        await self.clean_up_job(job_key)
        return was_created

    async def clean_up_job(self, job_key: JobKey) -> None:
        """Delete the intermediate objects of a finished job, or all objects of a deleted one."""
        job = await self.get_job(job_key)
        if job is None:
            await self.delete_orphaned_objects(job_key)
        elif job.outcome:
            results_prefix = job_key.get_results_prefix(job.attempt.number)
            result_keys = (f"{results_prefix}/{name}" for name in job.outcome.files)
            retained_keys = {job_key.outcome_key, *result_keys}
            obsolete_keys = [
                key
                for key in await self.store.list_objects(job_key.data_prefix)
                if key not in retained_keys and not key.startswith(job_key.attempts_prefix)
            ]
            await self.store.delete_objects([*obsolete_keys, job_key.marker_key])

    async def delete_job(self, job_key: JobKey) -> bool:
        """Delete a job and all its objects. Return False if the job did not exist."""
        spec_data = await self.store.read_object(job_key.spec_key)
        try:
            key_hash = JobSpec.from_bytes(spec_data).key if spec_data is not None else None
        except CorruptRecordError:
            key_hash = None
        index_keys = [_get_index_key(job_key.tenant, key_hash)] if key_hash else []
        data_keys = await self.store.list_objects(job_key.data_prefix)
        await self.store.delete_objects(
            [*index_keys, job_key.spec_key, *job_key.marker_keys, *data_keys]
        )
        return spec_data is not None

    async def delete_orphaned_objects(self, job_key: JobKey) -> bool:
        """Delete the objects of a job that has no spec, and return whether there were any.

        A store that is starting or stopping may return an incomplete listing, so the absence of
        the spec is confirmed by a direct read.
        """
        keys = await self.store.list_objects(job_key.data_prefix)
        if not keys or await self.store.read_object(job_key.spec_key) is not None:
            return False
        await self.store.delete_objects([*job_key.marker_keys, *keys])
        return True

    async def _write_spec(self, spec: JobSpec) -> Job:
        job = Job(spec, JobAttempt())
        # The marker is written first, because a job without one is never requeued.
        await self.store.write_object(job.key.marker_key, b"")
        if spec.webhook:
            await self.store.write_object(job.key.webhook_marker_key, b"")
        await self.store.create_object(job.key.spec_key, spec.to_bytes())
        return job

    async def _list_job_keys(self, prefix: str) -> list[JobKey]:
        job_keys = filter(None, map(JobKey.from_object_key, await self.store.list_objects(prefix)))
        return sorted(job_keys, key=lambda job_key: job_key.id)


def _get_index_key(tenant: str, key_hash: str) -> str:
    return f"keys/{tenant}/{key_hash}.json"


async def _finish_despite_cancellation[T](write: Awaitable[T]) -> T:
    """Delay a cancellation until `write` ends, so that it cannot land after later operations."""
    task = asyncio.ensure_future(write)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
