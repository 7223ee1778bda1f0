"""Selects the next job round-robin between tenants, and the oldest job within a tenant."""

import time
from collections.abc import Collection
from typing import NamedTuple

from workers.broker.queue import Queue
from workers.jobs.records import CorruptRecordError, NewerRecordError
from workers.jobs.repository import Job, JobKey, JobRepository

_STATE_TTL_S = 86_400


class _TenantState(NamedTuple):
    running_count: int
    next_job: Job | None  # the oldest waiting job that this worker can run


class JobScheduler:
    """The scheduling policy of one worker. If Redis loses its state, only the order changes."""

    def __init__(
        self,
        repository: JobRepository,
        queue: Queue,
        lease_s: float,
        supported_options: Collection[str],
    ) -> None:
        self._repository, self._queue, self._lease_s = repository, queue, lease_s
        self._supported_options = supported_options
        self._times_key = queue.make_key("last-scheduled")
        self._deferring_since: float | None = None

    async def should_defer(self, job_key: JobKey) -> bool:
        """Return whether another waiting job should run before `job_key`."""
        states = await self._read_tenant_states()
        async with self._queue.borrow_client() as redis:
            last_scheduled = await redis.hgetall(self._times_key)
        priorities = {
            job.key: (running_count, float(last_scheduled.get(tenant.encode(), 0)), job.key.id)
            for tenant, (running_count, job) in states.items()
            if job
        }
        if min(priorities, key=priorities.__getitem__, default=job_key) == job_key:
            return False
        # The other job's message may be held by an unresponsive worker, so the wait is bounded.
        self._deferring_since = self._deferring_since or time.monotonic()
        return time.monotonic() - self._deferring_since < self._lease_s

    async def should_yield(self, tenant: str, is_time_slice_over: bool) -> bool:
        """Return whether a running job of `tenant` should pause for a tenant with fewer workers.

        Only a job that has never started preempts within the time slice. Otherwise two long jobs
        would alternate at every checkpoint, and spend most of their time restarting.
        """
        if {key.tenant for key in await self._repository.list_unfinished_jobs()} <= {tenant}:
            return False
        states = await self._read_tenant_states()
        tenant_running_count = states[tenant].running_count if tenant in states else 0
        return any(
            running_count < tenant_running_count and (is_time_slice_over or not job.attempt.number)
            for running_count, job in states.values()
            if job
        )

    async def record_scheduling(self, tenant: str) -> None:
        """Move `tenant` to the end of the round-robin order."""
        self._deferring_since = None
        async with self._queue.borrow_client() as redis:
            await redis.hset(self._times_key, tenant, str(time.time()))
            await redis.expire(self._times_key, _STATE_TTL_S)

    async def _read_tenant_states(self) -> dict[str, _TenantState]:
        """Read each tenant's jobs up to its first waiting one. Running jobs are the oldest."""
        states: dict[str, _TenantState] = {}
        for job_key in await self._repository.list_unfinished_jobs():
            running_count, next_job = states.get(job_key.tenant, (0, None))
            if next_job:
                continue
            try:
                job = await self._repository.get_job(job_key)
            except (CorruptRecordError, NewerRecordError):
                continue
            if job is None or job.outcome:
                continue
            if job.attempt.is_active(self._lease_s):
                states[job_key.tenant] = _TenantState(running_count + 1, None)
            elif all(name in self._supported_options for name in job.spec.options):
                states[job_key.tenant] = _TenantState(running_count, job)
        return states
