"""Storage quotas, stream limits and job preemption between tenants."""

from contextlib import ExitStack

import numpy as np

from tests.service.harness import (
    SECRETS,
    SETTINGS,
    assert_problem,
    create_client,
    read_response,
    send_post_headers,
)
from tests.support.servers import wait_until
from workers.jobs.quota import estimate_job_bytes


def test_storage_quota_and_stream_limit_apply_per_tenant(sandbox, redis, capture, capture_arrays):
    view_count, row_count, column_count, _ = np.shape(capture_arrays["histograms"])
    view_count += len(capture_arrays.get("query_poses", ()))
    job_bytes = len(capture) + estimate_job_bytes(view_count * row_count * column_count)
    limits = {"tenant_max_bytes": job_bytes + len(capture) * 3 // 2, "tenant_streams": 2}
    api = sandbox.start_server(**SETTINGS, **limits, redis_url=redis.url).wait_until_ready()
    ann, bob = create_client(api, SECRETS["ann"]), create_client(api, SECRETS["bob"])
    ann_url = ann.post("/reconstruct", content=capture).raise_for_status().headers["Location"]

    # The declared size, the streamed size and the job's reservation are each checked.
    with send_post_headers(api, "/reconstruct", 2 * len(capture)) as connection:
        assert_problem(read_response(connection), 507, "quota_exceeded")
    for content in (iter([capture, capture]), capture):
        assert_problem(ann.post("/reconstruct", content=content), 507, "quota_exceeded")
    assert len(list((sandbox.directory / "store").rglob("capture*"))) == 1
    bob_url = bob.post("/reconstruct", content=capture).raise_for_status().headers["Location"]

    with ExitStack() as stack:
        for http, url in ((ann, ann_url), (ann, ann_url), (bob, bob_url)):
            stack.enter_context(http.stream("GET", f"{url}/events")).raise_for_status()
        for path in ("events", "files/depth.npz"):
            assert_problem(ann.get(f"{ann_url}/{path}"), 429, "too_many_streams")
    wait_until(lambda: ann.get(f"{ann_url}/files/depth.npz").status_code == 404, "a free stream")

    ann.post(f"{ann_url}/cancel").raise_for_status()  # releases its reservation
    assert ann.post("/reconstruct", content=capture).status_code == 202


def test_new_job_preempts_other_tenant_at_checkpoint(service, capture):
    first_url, second_url = service.submit_job(capture), service.submit_job(capture)
    bob_url = service.submit_job(capture, steps=5, http=service.bob)
    wait_until(lambda: service.bob.get(bob_url).json()["finished_at"], "the short job to finish")
    assert service.bob.get(bob_url).json()["status"] == "succeeded"
    service.wait_for_job(first_url, lambda job: job["status"] == "running")
    assert service.ann.get(second_url).json()["started_at"] is None
    preemptions = service.workers["reconstruct"].read_events("job preempted")
    assert [event["job"] for event in preemptions].count(first_url[-32:]) == 1
