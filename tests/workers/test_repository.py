"""Job records and their expiry, in a local store and on S3."""

import asyncio
import secrets
import time

import pytest

from tests.service.samples import ANN_TENANT_ID, VERSION_1_OBJECTS, write_objects
from workers.jobs.maintenance import delete_expired_jobs
from workers.jobs.records import JobAttempt, JobOutcome, JobSpec
from workers.jobs.repository import JobKey, JobRepository
from workers.storage.object_store import ObjectStore


@pytest.fixture(params=["directory", "s3"])
def repository(request, tmp_path):
    if request.param == "directory":
        return JobRepository(ObjectStore(str(tmp_path)))
    bucket = request.getfixturevalue("s3").bucket
    return JobRepository(ObjectStore(f"{bucket}/{secrets.token_hex(4)}"))


async def create_job(repository, key_hash=None):
    job_key = JobKey.generate_for_tenant(ANN_TENANT_ID)
    await repository.store.write_object(job_key.capture_key, b"capture")
    spec = JobSpec(id=job_key.id, tenant=ANN_TENANT_ID, options={}, sha256="", key=key_hash)
    return (await repository.create_job(spec)).key


def test_exactly_one_concurrent_writer_succeeds(repository):
    async def run_scenario():
        (job_key,) = set(await asyncio.gather(*(create_job(repository, "key") for _ in range(3))))
        assert await repository.list_unfinished_jobs() == [job_key]
        assert list(await repository.store.list_objects("data")) == [job_key.capture_key]
        outcomes = [JobOutcome(status="failed", error=str(i), run=JobAttempt()) for i in range(3)]
        successes = await asyncio.gather(
            *(repository.finish_job(job_key, outcome) for outcome in outcomes)
        )
        assert successes.count(True) == 1
        assert (await repository.get_job(job_key)).outcome == outcomes[successes.index(True)]
        assert not await repository.list_unfinished_jobs()

    asyncio.run(run_scenario())


def test_attempt_is_superseded_by_later_attempt_or_deletion(repository):
    async def run_scenario():
        job_key = await create_job(repository)
        first, second = JobAttempt(number=1), JobAttempt(number=2)
        await repository.create_attempt(job_key, first)
        assert await repository.is_current_attempt(job_key, first)
        await repository.create_attempt(job_key, second)
        assert not await repository.is_current_attempt(job_key, first)
        assert await repository.is_current_attempt(job_key, second)
        await repository.delete_job(job_key)
        await repository.update_attempt(job_key, second)  # a heartbeat that was in flight
        assert not await repository.is_current_attempt(job_key, second)

    asyncio.run(run_scenario())


def test_only_finished_jobs_and_orphaned_uploads_expire(repository):
    store = repository.store

    async def list_keys():
        return set(await store.list_objects(""))

    async def run_scenario():
        await create_job(repository)
        await store.write_object("data/unrelated/photos/1.jpg", b"not a job")
        permanent_keys = await list_keys()
        finished_job = await create_job(repository, "key")
        await repository.finish_job(finished_job, JobOutcome(status="cancelled", run=JobAttempt()))
        orphaned_key = JobKey.generate_for_tenant(ANN_TENANT_ID).capture_key
        await store.write_object(orphaned_key, b"its API process was killed")
        all_keys = await list_keys()
        if store.directory:
            partial_key = JobKey.generate_for_tenant(ANN_TENANT_ID).capture_key
            (partial_path := store.directory / f"{partial_key}#1").parent.mkdir()
            partial_path.write_bytes(b"partial")
        time.sleep(0.05)
        await delete_expired_jobs(repository, job_ttl_s=3600, upload_ttl_s=3600)
        assert await list_keys() == all_keys
        await delete_expired_jobs(repository, job_ttl_s=3600, upload_ttl_s=0)
        assert await list_keys() == all_keys - {orphaned_key}
        assert not (store.directory and partial_path.exists())
        await delete_expired_jobs(repository, job_ttl_s=0, upload_ttl_s=3600)
        assert await list_keys() == permanent_keys

    asyncio.run(run_scenario())


def test_incomplete_listing_deletes_no_job(tmp_path):
    class IncompleteListingStore(ObjectStore):
        async def list_objects(self, prefix):
            return {} if prefix == "jobs" else await super().list_objects(prefix)

    store = IncompleteListingStore(str(tmp_path))
    write_objects(store, VERSION_1_OBJECTS)
    asyncio.run(delete_expired_jobs(JobRepository(store), job_ttl_s=3600, upload_ttl_s=-1))
    assert set(asyncio.run(store.list_objects(""))) == set(VERSION_1_OBJECTS)
