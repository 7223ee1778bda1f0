"""The `/reconstruct` routes, with real reconstructions of a tiny capture."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np

from tests.service.harness import LONG_JOB_STEPS, assert_problem, read_response, send_post_headers
from tests.service.samples import encode_npz
from tests.support.chaos import assert_complete_result
from tests.support.leaks import assert_no_leaked_keys
from tests.support.servers import wait_until
from workers.jobs.quota import estimate_job_bytes


def encode_hdf5_without_zero_bin(arrays):
    """Crop the histograms so that the default `zero_bin` of 0 is correct."""
    arrays = dict(arrays)
    arrays["histograms"] = arrays["histograms"][..., int(arrays.pop("zero_bin")) :]
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.update(arrays)
    return buffer.getvalue()


def test_job_lifecycle_from_upload_to_deletion(service, capture_arrays):
    http = service.ann
    response = http.post(
        "/reconstruct?steps=40",
        files={"file": ("../../capture.h5", encode_hdf5_without_zero_bin(capture_arrays))},
        headers={"X-Request-Id": "job-1"},
    )
    assert response.status_code == 202
    url, new_job = response.headers["Location"], response.json()
    assert (url, new_job["status"]) == (f"/reconstruct/{new_job['id']}", "queued")
    assert "`zero_bin`" in str(new_job["warnings"])

    with http.stream("GET", f"{url}/events") as stream:
        assert stream.headers["Content-Type"].startswith("text/event-stream")
        events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    job, progress = events[-1], [event["progress"] for event in events]
    assert job == http.get(url).json()
    assert (job["status"], job["step"], job["resumed_from_step"]) == ("succeeded", 40, None), job
    assert progress == sorted(progress) and progress[-1] == 1
    assert "running" in [event["status"] for event in events]
    assert set(new_job["warnings"]) <= set(job["warnings"])
    assert_complete_result(http, job)
    ray_count = np.load(io.BytesIO(http.get(f"{url}/files/depth.npz").content))["hidden"].size
    sizes = {name: len(http.get(f"{url}/files/{name}").content) for name in job["files"]}
    checkpoint_bytes = 3 * sizes["field.safetensors"]
    assert sum(sizes.values()) + 2 * checkpoint_bytes < estimate_job_bytes(ray_count)
    assert "depth.npz" in assert_problem(http.get(f"{url}/files/end.json"), 404, "not_found")
    assert_problem(http.get(f"{url}/files/..%2F..%2Fend.json"), 404, "not_found")
    assert http.post(f"{url}/cancel").json() == job

    worker = service.workers["reconstruct"]
    wait_until(
        lambda: "job-1" in [event["request_id"] for event in worker.read_events("job ended")],
        "the job's final log event",
    )
    assert not [k for k in service.list_stored_keys() if "capture" in k or "checkpoints" in k]
    assert http.delete(url).status_code == 204
    assert_problem(http.get(url), 404, "not_found")
    assert not service.list_stored_keys()


def test_running_job_allows_segmentation_and_can_be_cancelled(service, capture, cloud):
    http = service.ann
    url, queued_url = service.submit_job(capture), service.submit_job(capture)
    job = service.wait_for_job(url, lambda job: job["step"] and job["seconds_left"])
    assert (job["status"], job["stage"]) == ("running", "fitting")
    assert http.post("/segment", content=cloud).status_code == 200
    assert "running" in assert_problem(http.get(f"{url}/files/depth.npz"), 404, "not_found")
    process = service.wait_for_compute_process("reconstruct")
    assert http.post(f"{queued_url}/cancel").json()["started_at"] is None
    job = http.post(f"{url}/cancel").json()
    assert (job["status"], job["files"], job["seconds_left"]) == ("cancelled", [], None)
    wait_until(lambda: not process.is_running(), "the compute process to exit")
    wait_until(
        lambda: all(key.endswith(".json") for key in service.list_stored_keys()),
        "only records to remain",
    )
    assert http.get(url).json() == job
    if service.redis:
        assert_no_leaked_keys(service.redis)


def test_deleting_running_job_stops_it(service, capture):
    url = service.submit_job(capture)
    process = service.wait_for_compute_process("reconstruct")
    assert service.ann.delete(url).status_code == 204
    wait_until(
        lambda: not process.is_running() and not service.list_stored_keys(), "the job's removal"
    )


def test_idempotency_key_creates_one_job_per_tenant(service, capture):
    headers = {"Idempotency-Key": "../../one"}
    with ThreadPoolExecutor(2) as pool:
        (url,) = set(pool.map(lambda _: service.submit_job(capture, **headers), range(2)))
    service.ann.post(f"{url}/cancel")
    assert service.submit_job(capture, **headers) == url
    assert len(service.ann.get("/reconstruct").json()["jobs"]) == 1
    for steps, body in ((5, capture), (LONG_JOB_STEPS, capture + b"-")):
        response = service.ann.post(f"/reconstruct?steps={steps}", content=body, headers=headers)
        assert "Idempotency-Key" in assert_problem(response, 422, "invalid_option")
    assert service.submit_job(capture, http=service.bob, **headers) != url


def test_tenants_are_isolated_and_limited_by_quota(service, capture):
    ann, bob, ann_urls = service.ann, service.bob, [service.submit_job(capture)]
    with service.suspend_compute_process("reconstruct"):
        ann_urls += [service.submit_job(capture), service.submit_job(capture)]
        with send_post_headers(service.api, "/reconstruct", len(capture)) as connection:
            assert "quota" in assert_problem(read_response(connection), 429, "queue_full")
        bob_url = service.submit_job(capture, http=bob)
        response = bob.post("/reconstruct", content=capture)
        assert "queue is full" in assert_problem(response, 429, "queue_full")

        for response in (
            bob.get(ann_urls[0]),
            bob.get(f"{ann_urls[0]}/events"),
            bob.get(f"{ann_urls[0]}/files/depth.npz"),
            bob.post(f"{ann_urls[0]}/cancel"),
            bob.delete(ann_urls[0]),
        ):
            assert "no job" in assert_problem(response, 404, "not_found")
        assert [job["id"] for job in bob.get("/reconstruct").json()["jobs"]] == [bob_url[-32:]]
        first_page = ann.get("/reconstruct?limit=2").json()
        last_page = ann.get(f"/reconstruct?limit=2&cursor={first_page['next']}").json()
        urls = [f"/reconstruct/{job['id']}" for job in first_page["jobs"] + last_page["jobs"]]
        assert (urls, last_page["next"]) == (ann_urls[::-1], None)
        ann.post(f"{ann_urls[2]}/cancel")
        service.submit_job(capture, http=bob)


def test_invalid_header_or_option_is_rejected_before_queueing(service, capture_arrays):
    body = encode_npz(capture_arrays | {"poses": capture_arrays["poses"] * [2, 2, 2, 1]})
    response = service.ann.post("/reconstruct", content=body)
    assert "`poses`" in assert_problem(response, 422, "invalid_input")
    response = service.ann.post("/reconstruct?steps=0", content=body)
    assert "steps" in assert_problem(response, 422, "invalid_option")
    assert not service.list_stored_keys()


def test_invalid_histogram_counts_fail_job(cluster, capture_arrays):
    histograms = capture_arrays["histograms"].astype(np.float32)
    histograms[-1, 2, 3, 4] = np.nan
    url = cluster.submit_job(encode_npz(capture_arrays | {"histograms": histograms}))
    job = cluster.wait_for_job(url, lambda job: job["finished_at"])
    assert job["status"] == "failed"
    assert "`histograms`" in job["error"] and str(cluster.sandbox.directory) not in job["error"]
