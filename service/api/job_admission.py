"""Admission of the requests that write a capture to the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from service.api.dependencies import Backend
from workers.jobs.quota import StorageReservation
from workers.jobs.repository import JobKey


@asynccontextmanager
async def admit_upload(backend: Backend, job_key: JobKey) -> AsyncIterator[StorageReservation]:
    """Hold a slot during an upload. Uploads and unfinished jobs count against the same limits."""
    admission, tenant = backend.job_admission, job_key.tenant
    async with admission.acquire_slot(tenant) as slot:
        # Listing after acquiring the slot cannot miss an upload that has just become a job.
        unfinished_jobs = await backend.repository.list_unfinished_jobs()
        tenant_job_count = sum(key.tenant == tenant for key in unfinished_jobs)
        if slot.other_tenant_slot_count + tenant_job_count >= admission.limits.max_tenant_slots:
            raise admission.build_rejection(is_tenant_quota=True)
        if slot.other_slot_count + len(unfinished_jobs) >= admission.limits.max_slots:
            raise admission.build_rejection(is_tenant_quota=False)
        max_bytes = backend.settings.tenant_max_bytes
        yield StorageReservation(backend.repository, admission, slot, job_key, max_bytes)
