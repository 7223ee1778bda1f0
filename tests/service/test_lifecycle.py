"""Startup, readiness and graceful shutdown."""

import os
import signal
from contextlib import nullcontext

import psutil
import pytest

from models.errors import InputError
from service import lifecycle
from service.settings import read_settings
from tests.service.harness import (
    SECRETS,
    assert_problem,
    create_client,
    linux_only,
    read_response,
    send_post_headers,
)
from tests.support.servers import wait_until


@pytest.fixture
def validation_only(monkeypatch):
    """Clear the settings, and prevent any network access if validation wrongly succeeds."""
    for name in [name for name in os.environ if name.startswith("ECHOSWEEP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(lifecycle, "open_listener", lambda host, port: nullcontext())
    monkeypatch.setattr(lifecycle.uvloop, "run", lambda _: pytest.fail("the server started"))


@pytest.mark.usefixtures("validation_only")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"host": "0.0.0.0"}, "ECHOSWEEP_API_KEYS"),
        ({"host": ""}, "ECHOSWEEP_API_KEYS"),
        ({"api_keys": "ann:"}, "empty tenant or secret"),
        ({"api_keys": "ann:hunter2,bob:hunter2"}, "same secret"),
        ({"redis_url": "redis://:[hunter2]@127.0.0.1:1/0"}, "percent-encoded"),
        ({"redis_url": "redis://redis.invalid"}, "requires a password"),
        ({"segment_queue": "hunter2"}, "ECHOSWEEP_SEGMENT_QUEUE"),
    ],
)
def test_invalid_setting_is_reported_without_its_value(flags, cause):
    with pytest.raises(InputError, match=cause) as caught:
        lifecycle.run_api(read_settings(port=0, **flags))
    assert "hunter2" not in str(caught.value)


@pytest.mark.usefixtures("validation_only")
def test_standalone_worker_requires_redis():
    with pytest.raises(InputError, match="ECHOSWEEP_REDIS_URL"):
        lifecycle.run_worker(read_settings(), "segment")


def test_startup_failure_prints_one_line(sandbox):
    server = sandbox.start_server(default_model="absent")
    assert server.popen.wait() == 1
    assert server.log.read_text() == "error: there is no model 'absent': choose from starter\n"


@linux_only
def test_cluster_api_loads_no_compute_library(cluster, cloud, capture):
    cluster.ann.post("/segment", content=cloud).raise_for_status()
    cluster.submit_job(capture)
    libraries = " ".join(mapping.path for mapping in psutil.Process(cluster.api.pid).memory_maps())
    assert "libtorch" not in libraries and "llvmlite" not in libraries


def test_api_needs_redis_or_store_and_job_worker_needs_both(sandbox, redis, cloud):
    redis.kill()
    api = sandbox.start_server(redis_url=redis.url)
    worker = sandbox.start_worker("reconstruct", redis_url=redis.url)

    def wait_for_readiness(api_status, worker_status):
        for server, status in ((worker, worker_status), (api, api_status)):
            server.wait_until(
                lambda s=server, status=status: s.http.get("/readyz").status_code == status,
                f"status {status}",
            )
            assert server.http.get("/healthz").status_code == 200

    wait_for_readiness(200, 503)
    response = api.http.post("/segment", content=cloud)
    assert "queue is unreachable" in assert_problem(response, 503, "unavailable")
    assert api.http.get("/reconstruct").status_code == 200
    redis.start()
    wait_for_readiness(200, 200)
    (sandbox.directory / "store").rename(sandbox.directory / "unmounted")
    wait_for_readiness(200, 503)
    redis.kill()
    wait_for_readiness(503, 503)
    detail = assert_problem(api.http.get("/readyz"), 503, "unavailable")
    assert "queue" in detail and "ECHOSWEEP_STORE" in detail
    assert (api.terminate(), worker.terminate()) == (0, 0)


def test_draining_api_completes_in_flight_requests(cluster, sandbox, cloud):
    api = sandbox.start_server(**cluster.settings, metrics_port=0).wait_until_ready()
    probe_url = api.read_events("probes listening")[0]["url"]
    expected = create_client(api, SECRETS["ann"]).post("/segment", content=cloud).content
    cluster.wait_for_queue_depth(0)
    with send_post_headers(api, "/segment", len(cloud)) as connection:
        with cluster.suspend_compute_process("segment"):
            connection.sendall(cloud)
            cluster.wait_for_queue_depth(1)
            api.popen.send_signal(signal.SIGTERM)
            wait_until(lambda: api.read_events("draining"), "the drain to start")
            response = api.http.get(f"{probe_url}/readyz")
            assert "shutting down" in assert_problem(response, 503, "unavailable")
        assert read_response(connection).content == expected
    assert api.popen.wait() == 0


def test_request_that_exceeds_drain_timeout_is_retryable(sandbox, redis, cloud):
    api = sandbox.start_server(redis_url=redis.url, drain_seconds=1).wait_until_ready()
    with send_post_headers(api, "/segment", len(cloud)) as connection:
        connection.sendall(cloud)
        wait_until(lambda: redis.client.xlen("echosweep-segment:stream"), "a queued request")
        assert api.terminate() == 0
        assert "retry the request" in assert_problem(read_response(connection), 503, "unavailable")
    assert not redis.client.xlen("echosweep-segment:stream")
