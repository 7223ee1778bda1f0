"""Job recovery after kills, graceful shutdowns, upgrades and a full disk."""

import asyncio

import psutil

from tests.service.harness import linux_only
from tests.service.samples import ANN_TENANT_ID
from tests.support import chaos
from tests.support.servers import wait_until
from workers.broker.queue import Queue
from workers.jobs.records import JobSpec
from workers.jobs.repository import JobKey, JobRepository

STEP_COUNT = 3000  # takes several seconds, which is enough for two interruptions


def read_latest_attempt(service, url):
    job_key = JobKey(ANN_TENANT_ID, url[-32:])
    return asyncio.run(JobRepository(service.store).get_job(job_key)).attempt


def test_job_resumes_from_checkpoint_after_sigterm_and_sigkill(service, capture):
    url = service.submit_job(capture, STEP_COUNT)
    observed_step = service.wait_for_job(url, lambda job: job["step"])["step"]
    assert service.workers["reconstruct"].terminate() == 0
    attempt = read_latest_attempt(service, url)
    assert (attempt.state, attempt.crashes) == ("released", 0)

    # The job resumes before the segmentation models have loaded.
    service.restart_worker("reconstruct", wait_until_ready=False)
    job = service.wait_for_job(url, lambda job: job["resumed_from_step"])
    resumed_step = job["resumed_from_step"]
    assert observed_step <= resumed_step < STEP_COUNT
    assert read_latest_attempt(service, url).crashes == 0
    orphan = service.wait_for_compute_process("reconstruct")
    service.workers["reconstruct"].kill()
    wait_until(lambda: not orphan.is_running() or orphan.status() == "zombie", "the orphan to exit")

    service.restart_worker("reconstruct")
    job = service.wait_for_job(url, lambda job: job["finished_at"])
    assert (job["status"], job["step"]) == ("succeeded", STEP_COUNT), job
    assert job["resumed_from_step"] >= resumed_step
    assert read_latest_attempt(service, url).number == 3
    chaos.assert_complete_result(service.ann, job)


def test_suspended_worker_is_superseded(cluster, sandbox, capture):
    url = cluster.submit_job(capture)
    first_worker = psutil.Process(cluster.workers["reconstruct"].pid)
    with cluster.suspend_compute_process("reconstruct") as process:
        first_worker.suspend()
        try:
            second_worker = sandbox.start_worker("reconstruct", **cluster.settings)
            second_worker.wait_until(lambda: second_worker.read_events("job started"), "the job")
        finally:
            first_worker.resume()
        wait_until(lambda: not process.is_running(), "the first attempt to stop")
    assert not cluster.ann.get(url).json()["finished_at"]
    assert read_latest_attempt(cluster, url).number == 2
    cluster.ann.delete(url)
    assert second_worker.terminate() == 0


def test_job_fails_after_three_crashes_without_progress(service, capture):
    url = service.submit_job(capture)
    for _ in range(3):
        process = service.wait_for_compute_process("reconstruct")
        process.kill()
        wait_until(lambda process=process: not process.is_running(), "the process to be reaped")
    job = service.wait_for_job(url, lambda job: job["finished_at"])
    assert job["status"] == "failed"
    assert "crashed 3 times" in job["error"] and "memory" in job["error"]


def test_stalled_job_counts_as_crashed(sandbox, redis, capture):
    api = sandbox.start_server(redis_url=redis.url)
    sandbox.start_worker("reconstruct", redis_url=redis.url, job_stall_seconds=0.01)
    url = api.wait_until_ready().http.post("/reconstruct", content=capture).headers["Location"]
    error = wait_until(lambda: api.http.get(url).json()["error"], "the job to fail")
    assert "ECHOSWEEP_JOB_STALL_SECONDS" in error


def test_worker_with_faulty_device_requeues_job_and_exits(sandbox, redis, capture):
    api = sandbox.start_server(redis_url=redis.url)
    worker = sandbox.start_worker("reconstruct", redis_url=redis.url, device="cuda:99")
    url = api.wait_until_ready().http.post("/reconstruct", content=capture).headers["Location"]
    assert worker.popen.wait() == 1
    assert "cuda" in worker.log.read_text().splitlines()[-1]
    assert api.http.get(url).json()["status"] == "queued"


@linux_only
def test_job_reports_full_disk(embedded, capture):
    url = embedded.submit_job(capture, steps=5)
    with embedded.suspend_compute_process("reconstruct") as process:
        process.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    assert "disk is full" in embedded.wait_for_job(url, lambda job: job["finished_at"])["error"]


def test_work_from_newer_release_is_deferred(cluster, cloud, capture):
    repository, job_key = JobRepository(cluster.store), JobKey.generate_for_tenant(ANN_TENANT_ID)
    segment_worker, job_worker = cluster.workers["segment"], cluster.workers["reconstruct"]

    async def submit_newer_work():
        await repository.store.write_object(job_key.capture_key, capture)
        spec = JobSpec(id=job_key.id, tenant=ANN_TENANT_ID, options={"new_option": 1}, sha256="")
        await repository.create_job(spec)
        async with Queue(cluster.redis.url, "segment") as queue:
            await queue.put_message("newer", {"version": 2})
            wait_until(
                lambda: segment_worker.read_events("message deferred to a newer worker")[1:],
                "two deliveries",
            )
            await queue.cancel_message("newer")

    asyncio.run(submit_newer_work())
    assert cluster.ann.post("/segment", content=cloud).status_code == 200
    wait_until(lambda: job_worker.read_events("job deferred to a newer worker"), "a delivery")
    job = cluster.ann.get(f"/reconstruct/{job_key.id}").json()
    assert (job["status"], job["started_at"]) == ("queued", None)


def test_cluster_survives_injected_faults(sandbox, s3, find_program):
    find_program("redis-server")
    cluster = chaos.ChaosCluster(sandbox, s3, workers=1, steps=500)
    cluster.run(chaos.CORE_FAULTS, requests=80, jobs=2)
    assert cluster.statuses[200] == 80
    assert cluster.statuses[503]
