"""Resumable uploads through the tus protocol."""

import asyncio
import hashlib

from tests.service.harness import SECRETS, assert_problem, open_connection
from tests.service.samples import ANN_TENANT_ID
from tests.support.servers import wait_until
from workers.jobs.repository import JobKey, JobRepository

TUS_HEADERS = {"Tus-Resumable": "1.0.0"}
PATCH_HEADERS = TUS_HEADERS | {"Content-Type": "application/offset+octet-stream"}


def create_upload(http, length):
    return http.post("/uploads", headers=TUS_HEADERS | {"Upload-Length": str(length)})


def append_bytes(http, url, offset, content):
    return http.patch(url, content=content, headers=PATCH_HEADERS | {"Upload-Offset": str(offset)})


def get_offset(http, url):
    return int(http.head(url, headers=TUS_HEADERS).raise_for_status().headers["Upload-Offset"])


def test_interrupted_upload_resumes_and_becomes_job(service, capture):
    http, cut_offset = service.ann, len(capture) * 6 // 10
    url = create_upload(http, len(capture)).headers["Location"]
    headers = PATCH_HEADERS | {"Upload-Offset": 0, "Content-Length": len(capture)}
    headers |= {"Host": "localhost", "Authorization": f"Bearer {SECRETS['ann']}"}
    header_text = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with open_connection(service.api) as connection:
        connection.sendall(f"PATCH {url} HTTP/1.1\r\n{header_text}".encode())
        connection.sendall(b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(capture[:cut_offset])
    offset = wait_until(lambda: get_offset(http, url), "the received bytes to be stored")
    assert offset <= cut_offset

    job_path, key_header = f"/reconstruct?upload={url[-32:]}", {"Idempotency-Key": "resumable"}
    assert "incomplete" in assert_problem(http.post(job_path), 422, "invalid_input")
    assert_problem(append_bytes(http, url, 0, capture), 409, "offset_conflict")
    assert_problem(append_bytes(http, url, offset, capture), 413, "limit_exceeded")
    response = append_bytes(http, url, offset, capture[offset:])
    assert (response.status_code, response.headers["Upload-Offset"]) == (204, str(len(capture)))
    assert_problem(service.bob.post(job_path), 404, "not_found")

    job_id = http.post(job_path, headers=key_header).raise_for_status().json()["id"]
    job = asyncio.run(JobRepository(service.store).get_job(JobKey(ANN_TENANT_ID, job_id)))
    assert job.spec.sha256 == hashlib.sha256(capture).hexdigest()
    assert not [key for key in service.list_stored_keys() if url[-32:] in key]
    assert http.post(job_path, headers=key_header).json()["id"] == job_id
    assert_problem(http.post(job_path), 404, "not_found")


def test_protocol_errors_and_open_upload_limit(embedded):
    http = embedded.ann
    assert http.options("/uploads").headers["Tus-Extension"] == "creation,termination"
    assert_problem(response := http.post("/uploads"), 412, "unsupported_version")
    assert response.headers["Tus-Resumable"] == response.headers["Tus-Version"] == "1.0.0"
    assert_problem(create_upload(http, -1), 422, "invalid_option")
    assert_problem(create_upload(http, 10**12), 413, "limit_exceeded")
    urls = [create_upload(http, 10).headers["Location"] for _ in range(3)]
    assert_problem(create_upload(http, 10), 429, "queue_full")
    assert_problem(http.patch(urls[0], headers=TUS_HEADERS), 415, "unsupported_media_type")
    assert_problem(append_bytes(embedded.bob, urls[0], 0, b"x"), 404, "not_found")
    assert_problem(
        http.post(f"/reconstruct?upload={urls[0][-32:]}", content=b"x"), 422, "invalid_option"
    )
    for url in urls:
        assert append_bytes(http, url, 0, b"12345").status_code == 204
        assert http.delete(url, headers=TUS_HEADERS).status_code == 204
    assert not embedded.list_stored_keys()
