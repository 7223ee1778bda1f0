"""Storage accounting: tenant quotas, and the space that unfinished jobs will still write."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import suppress

from workers.broker.admission import AdmissionController, Slot
from workers.errors import QuotaExceededError, StorageFullError
from workers.jobs.records import CorruptRecordError, JobSpec, NewerRecordError
from workers.jobs.repository import JobKey, JobRepository
from workers.storage.object_store import STORAGE_FULL_MESSAGE

_BYTES_PER_RAY = 256  # depth layers, point clouds and two copies of the echo checkpoint
# A hash table row has 128 bytes. It is stored in the result, and with two optimiser moments in a
# checkpoint, of which two copies exist during a save. The remainder covers the occupancy grid.
_BYTES_PER_TABLE_ROW = 8 * 128
_TABLE_ROWS_PER_RAY, _MAX_TABLE_ROWS = 64, 2**20
_MIN_GROWTH_BYTES = 16 * 2**20


def estimate_job_bytes(ray_count: int) -> int:
    """Return a generous estimate of the peak size of a job's checkpoints and results."""
    table_rows = min(_TABLE_ROWS_PER_RAY * ray_count, _MAX_TABLE_ROWS)
    return _BYTES_PER_RAY * ray_count + _BYTES_PER_TABLE_ROW * table_rows


class StorageReservation:
    """The space that one upload holds until it becomes a job.

    The size is published in the upload's admission slot before the store is read, so concurrent
    uploads in any API process cannot be granted the same space.
    """

    def __init__(
        self,
        repository: JobRepository,
        admission: AdmissionController,
        slot: Slot,
        job_key: JobKey,
        tenant_max_bytes: int | None,
    ) -> None:
        self._repository, self._admission, self._slot = repository, admission, slot
        self._job_key, self._tenant_max_bytes = job_key, tenant_max_bytes
        self._granted_bytes = self._written_bytes = 0

    async def meter_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yield `chunks`, and extend the reservation whenever they exceed it."""
        async for chunk in chunks:
            if self._written_bytes + len(chunk) > self._granted_bytes:
                headroom_bytes = max(self._written_bytes // 4, _MIN_GROWTH_BYTES)
                await self.reserve_bytes(len(chunk), headroom_bytes)
            self._written_bytes += len(chunk)
            yield chunk

    async def reserve_bytes(self, required_bytes: int, headroom_bytes: int = 0) -> None:
        """Reserve `required_bytes` beyond those written, and `headroom_bytes` if available."""
        slot, written_bytes = self._slot, self._written_bytes
        requested_bytes = written_bytes + required_bytes + headroom_bytes
        await self._admission.resize_slot(slot, requested_bytes, force=True)
        available_bytes = math.inf
        if self._tenant_max_bytes is not None:
            used_bytes = slot.other_tenant_bytes + await self._measure_tenant_bytes()
            available_bytes = self._tenant_max_bytes - used_bytes - written_bytes
            if required_bytes > available_bytes:
                raise QuotaExceededError(
                    f"the job needs {written_bytes + required_bytes:,} bytes, and the tenant uses "
                    f"{used_bytes:,} of its {self._tenant_max_bytes:,}: delete finished jobs, or "
                    "increase ECHOSWEEP_TENANT_MAX_BYTES"
                )
        if self._repository.store.directory:
            reserved_bytes = slot.other_bytes + await self._measure_outstanding_bytes(tenant=None)
            free_bytes = self._repository.store.get_free_bytes() - reserved_bytes
            if required_bytes > free_bytes:
                raise StorageFullError(STORAGE_FULL_MESSAGE)
            available_bytes = min(available_bytes, free_bytes)
        self._granted_bytes = int(min(requested_bytes, written_bytes + available_bytes))

    async def _measure_tenant_bytes(self) -> int:
        """Return the bytes that the tenant's other jobs have stored or reserved."""
        tenant, job_prefix = self._job_key.tenant, self._job_key.data_prefix
        # In this order, a concurrent write is counted twice instead of being missed.
        outstanding_bytes = await self._measure_outstanding_bytes(tenant)
        sizes = await self._repository.store.list_sizes(f"data/{tenant}")
        return outstanding_bytes + sum(
            size for key, size in sizes.items() if not key.startswith(job_prefix)
        )

    async def _measure_outstanding_bytes(self, tenant: str | None) -> int:
        """Return the reserved bytes that unfinished jobs have not written. None is all tenants."""
        store = self._repository.store

        async def measure_job(job_key: JobKey) -> int:
            with suppress(CorruptRecordError, NewerRecordError):
                if spec_data := await store.read_object(job_key.spec_key):
                    sizes = await store.list_sizes(job_key.data_prefix)
                    sizes.pop(job_key.capture_key, None)
                    reserved_bytes = JobSpec.from_bytes(spec_data).reserved_bytes
                    return max(reserved_bytes - sum(sizes.values()), 0)
            return 0

        job_keys = await self._repository.list_unfinished_jobs()
        selected_keys = (key for key in job_keys if tenant in (None, key.tenant))
        return sum(await asyncio.gather(*map(measure_job, selected_keys)))
