"""Job scheduling between tenants, and the reservation of disk space."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import pytest

from workers.broker.admission import AdmissionController, AdmissionLimits
from workers.broker.queue import Queue
from workers.errors import StorageFullError
from workers.jobs.maintenance import enqueue_job
from workers.jobs.quota import StorageReservation
from workers.jobs.records import JobAttempt, JobOutcome, JobSpec
from workers.jobs.repository import JobKey, JobRepository
from workers.jobs.scheduling import JobScheduler
from workers.reconstruction.worker import ReconstructionWorker
from workers.settings import WorkerSettings
from workers.storage.object_store import ObjectStore

TENANT_A, TENANT_B = "a" * 16, "b" * 16


@pytest.fixture
def repository(tmp_path):
    return JobRepository(ObjectStore(str(tmp_path)))


def create_queue():
    return Queue(f"memory://{secrets.token_hex(4)}", "reconstruct")


async def create_job(repository, tenant, **fields):
    job_key = JobKey.generate_for_tenant(tenant)
    fields = {"options": {}} | fields
    await repository.create_job(JobSpec(id=job_key.id, tenant=tenant, sha256="", **fields))
    return job_key


def test_tenants_alternate_and_unsupported_job_blocks_nothing(repository):
    async def run_scenario():
        await create_job(repository, TENANT_B, options={"new_option": 1})
        jobs = [await create_job(repository, tenant) for tenant in [TENANT_A] * 3 + [TENANT_B] * 2]
        async with create_queue() as queue:
            scheduler, waiting = JobScheduler(repository, queue, 600, ()), list(jobs)
            for expected_index in (0, 3, 1, 4, 2):
                (job_key,) = [key for key in waiting if not await scheduler.should_defer(key)]
                assert job_key == jobs[expected_index]
                await scheduler.record_scheduling(job_key.tenant)
                await repository.finish_job(job_key, JobOutcome(status="failed", run=JobAttempt()))
                waiting.remove(job_key)

    asyncio.run(run_scenario())


def test_paused_job_preempts_only_after_time_slice(repository):
    async def run_scenario():
        running_job, _ = [await create_job(repository, TENANT_A) for _ in range(2)]
        await repository.create_attempt(running_job, JobAttempt(number=1, state="running"))
        scheduler = JobScheduler(repository, create_queue(), 600, ())

        async def list_decisions():
            return [await scheduler.should_yield(TENANT_A, is_over) for is_over in (False, True)]

        assert await list_decisions() == [False, False]
        other_job = await create_job(repository, TENANT_B)
        assert await list_decisions() == [True, True]
        await repository.create_attempt(other_job, JobAttempt(number=1, state="released"))
        assert await list_decisions() == [False, True]
        await repository.create_attempt(other_job, JobAttempt(number=2, state="running"))
        await create_job(repository, TENANT_B)
        assert await list_decisions() == [False, False]

    asyncio.run(run_scenario())


def test_upload_cannot_take_space_reserved_by_job_or_other_upload(repository, monkeypatch):
    monkeypatch.setattr(repository.store, "get_free_bytes", lambda: 1000)

    @asynccontextmanager
    async def open_reservation(admission):
        async with admission.acquire_slot(TENANT_A) as slot:
            job_key = JobKey.generate_for_tenant(TENANT_A)
            yield StorageReservation(repository, admission, slot, job_key, None)

    async def run_scenario():
        job_key = await create_job(repository, TENANT_B, reserved_bytes=700)
        await repository.store.write_object(f"{job_key.checkpoints_prefix}/fit", bytes(100))
        async with create_queue() as queue:
            admission = AdmissionController(queue, AdmissionLimits(4, 4), 600)
            async with open_reservation(admission) as first, open_reservation(admission) as second:
                await first.reserve_bytes(300)
                await second.reserve_bytes(100)
                with pytest.raises(StorageFullError):
                    await second.reserve_bytes(101)

    asyncio.run(run_scenario())


def test_job_deleted_while_being_claimed_leaves_no_objects(repository, monkeypatch):
    store, original_create_object = repository.store, repository.store.create_object

    async def run_scenario():
        job_key, stop_event = await create_job(repository, TENANT_A), asyncio.Event()
        async with create_queue() as queue:

            async def delete_job_then_create(key, data):
                await repository.delete_job(job_key)
                await queue.cancel_message(job_key.id)
                was_created = await original_create_object(key, data)
                await asyncio.sleep(0.2)  # the cancellation arrives before the write returns
                stop_event.set()
                return was_created

            monkeypatch.setattr(store, "create_object", delete_job_then_create)
            await enqueue_job(queue, job_key)
            worker = ReconstructionWorker(WorkerSettings(), queue, repository)
            await worker.process_queue(stop_event)
        assert not await store.list_objects("")

    asyncio.run(run_scenario())
