"""Short versions of the overload and leak soak tests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from models.clouds.options import OUTPUT_FORMATS
from models.datasets.synthetic.street import simulate_sweep
from tests.service.harness import read_metric
from tests.support import leaks, traffic
from tests.support.servers import wait_until


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def unauthenticated_service(request, shared_sandbox):
    """An API without keys, as the traffic generator needs. It shares the cluster's worker."""
    store = shared_sandbox.directory / "unauthenticated"
    settings = {"segment_queue": 8, "threads": 1, "store": store}
    servers, redis = {}, None
    if request.param == "cluster":
        cluster = request.getfixturevalue("shared_cluster")
        settings["redis_url"], redis = cluster.redis.url, cluster.redis
        servers["worker"] = cluster.workers["segment"]
    debug_variables = {"NUMBA_DEBUG_CACHE": 1, "PYTHONUNBUFFERED": 1}
    api = shared_sandbox.start_server(**settings, **debug_variables).wait_until_ready()
    servers["api"] = api
    yield servers, redis, traffic.create_samples(api.url, beams=8, columns=128)
    api.kill()


def test_overload_is_shed_and_admitted_requests_are_correct(unauthenticated_service):
    servers, _, samples = unauthenticated_service
    api = servers["api"]
    process = servers.get("worker", api).find_compute_process("segment")
    with ThreadPoolExecutor(1) as pool:
        process.suspend()
        future = pool.submit(traffic.send_at_fixed_rate, api.url, samples, 300, count=150)
        wait_until(lambda: read_metric(api, "echosweep_requests_total", status="429"), "a 429")
        process.resume()
    assert {response.status for response in future.result()} == {200, 429}
    assert traffic.post_and_verify(api.url, samples[0]).status == 200


def test_requests_leak_no_resources(unauthenticated_service):
    servers, redis, samples = unauthenticated_service
    leaks.send_mixed_requests(servers["api"].url, samples, 50)
    baseline = leaks.measure_resource_usage(servers)
    leaks.send_mixed_requests(servers["api"].url, samples, 300)
    for name, usage in leaks.measure_resource_usage(servers).items():
        # The payloads total 5 MB.
        assert usage.rss_megabytes < baseline[name].rss_megabytes + 3, name
        assert usage.open_file_count < baseline[name].open_file_count + 10, name
    if redis:
        leaks.assert_no_leaked_keys(redis)


@pytest.mark.parametrize("unauthenticated_service", ["embedded"], indirect=True)
def test_no_kernel_is_compiled_after_readiness(unauthenticated_service):
    api = unauthenticated_service[0]["api"]
    points = simulate_sweep(0, beams=32, columns=512).points
    georeferenced_points = points.astype(np.float64) + np.array([5e5, 4e6, 0, 0])
    for query, cloud in (
        *((f"output={output}", points) for output in OUTPUT_FORMATS),
        ("votes=5&output=npz&logits=true", points),
        ("columns=3&up=y", points[:, :3]),
        ("columns=x:f8,y:f8,z:f8,intensity:f8", georeferenced_points),
        ("columns=4", points[:1]),
    ):
        api.http.post(f"/segment?{query}", content=cloud.tobytes()).raise_for_status()
    startup_log, serving_log = api.log.read_text().split('"event": "ready"')
    assert "[cache]" in startup_log  # Numba prints this when it compiles or loads a kernel
    assert "[cache]" not in serving_log
