"""A running service, and helpers that send requests to it."""

import asyncio
import socket
import time
from contextlib import contextmanager, suppress
from http.client import HTTPResponse

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import TIMEOUT_S, make_auth_headers, wait_until
from workers.storage.object_store import ObjectStore

SECRETS = {"ann": "secret-of-ann", "bob": "secret-of-bob", "unnamed": "a-secret-with-no-name"}
SETTINGS = {
    "api_keys": f"ann:{SECRETS['ann']}, bob:{SECRETS['bob']},{SECRETS['unnamed']}",
    "segment_queue": 8,
    "tenant_requests": 6,
    "segment_queue_bytes": 32_000_000,
    "reconstruct_queue": 4,
    "tenant_jobs": 3,
    "max_cloud_bytes": 10_000_000,
    "max_cloud_points": 200_000,
    "max_capture_bytes": 300_000_000,
    "job_ttl_seconds": 10**10,
    "lease_seconds": 5,
    "threads": 1,
}
LONG_JOB_STEPS = 200_000  # a job of this length outlasts any test
LABEL_PATH = "/segment?output=label"

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="requires Linux process controls")


class Service:
    """An embedded server or, with `redis`, an API process and one worker per queue.

    `ann`, `bob` and `unnamed` are HTTP clients of three tenants.
    """

    def __init__(self, sandbox, settings, redis=None):
        self.sandbox, self.settings, self.redis = sandbox, settings, redis
        self.store = ObjectStore(str(settings["store"]))
        self.api = sandbox.start_server(**settings)
        self.workers = {
            queue: sandbox.start_worker(queue, **settings) if redis else self.api
            for queue in ("segment", "reconstruct")
        }
        self._create_clients(wait_until_ready=True)

    def _create_clients(self, wait_until_ready):
        if wait_until_ready:
            for server in (self.api, *self.workers.values()):
                server.wait_until_ready()
        self.ann, self.bob, self.unnamed = (
            create_client(self.api, secret) for secret in SECRETS.values()
        )

    def restart_worker(self, queue, wait_until_ready=True):
        """Replace the worker of `queue`, which has exited."""
        if self.redis:
            self.workers[queue] = self.sandbox.start_worker(queue, **self.settings)
        else:
            self.api = self.sandbox.start_server(**self.settings)
            self.workers = dict.fromkeys(self.workers, self.api)
        self._create_clients(wait_until_ready)

    def wait_for_compute_process(self, queue):
        worker = self.workers[queue]
        return wait_until(lambda: worker.find_compute_process(queue), "a compute process")

    @contextmanager
    def suspend_compute_process(self, queue):
        process = self.wait_for_compute_process(queue)
        process.suspend()
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def wait_for_queue_depth(self, depth):
        wait_until(
            lambda: read_metric(self.api, "echosweep_queue_depth", queue="segment") == depth,
            f"a queue depth of {depth}",
        )

    def list_stored_keys(self, prefix=""):
        return sorted(asyncio.run(self.store.list_objects(prefix)))

    def submit_job(self, capture, steps=LONG_JOB_STEPS, http=None, **headers):
        """Create a job and return its path."""
        response = (http or self.ann).post(
            f"/reconstruct?steps={steps}", content=capture, headers=headers
        )
        assert response.status_code == 202, response.text
        return response.headers["Location"]

    def wait_for_job(self, url, predicate):
        """Return the job once it satisfies `predicate`. Fail if it finishes first."""

        def poll_job():
            job = self.ann.get(url).raise_for_status().json()
            if predicate(job):
                return job
            assert not job["finished_at"], job
            return time.sleep(0.1)

        return wait_until(poll_job, "the expected job state")

    def delete_all_jobs(self):
        for http in (self.ann, self.bob, self.unnamed):
            for job in http.get("/reconstruct").json()["jobs"]:
                http.delete(f"/reconstruct/{job['id']}")
        worker = self.workers["reconstruct"]
        wait_until(lambda: not worker.find_compute_process("reconstruct"), "all jobs to stop")


def create_client(server, secret):
    return httpx.Client(
        base_url=server.url,
        headers=make_auth_headers(secret),
        timeout=TIMEOUT_S,
        trust_env=False,
        verify=False,
    )


def read_metric(server, name, **labels):
    """Return the sum of the samples of metric `name` that match `labels`."""
    text = server.http.get("/metrics", headers=make_auth_headers(SECRETS["ann"])).text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def assert_problem(response, status, code):
    """Assert that `response` is a problem document with `status` and `code`; return its detail."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["Content-Type"] == "application/problem+json"
    assert ("Retry-After" in response.headers) == (status in (429, 503))
    document = response.json()
    assert (document["status"], document["code"]) == (status, code), document
    assert document["request_id"] == response.headers.get("X-Request-Id")
    return document["detail"]


def open_connection(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), TIMEOUT_S)


def send_post_headers(server, path, content_length, secret=SECRETS["ann"], extra_headers=""):
    """Return a socket on which a request's headers, but not its body, have been sent."""
    connection = open_connection(server)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}\r\n"
        f"Content-Length: {content_length}\r\n{extra_headers}\r\n".encode()
    )
    return connection


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())
