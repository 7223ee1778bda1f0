"""The segmentation queue under overload, client disconnects and compute process failures."""

import time
from contextlib import ExitStack

from models.datasets.synthetic.street import simulate_sweep
from tests.service.harness import (
    LABEL_PATH,
    SECRETS,
    assert_problem,
    read_metric,
    read_response,
    send_post_headers,
)
from tests.support import leaks
from tests.support.servers import wait_until


def send_cloud(service, cloud, tenant="ann"):
    """Return a socket on which a complete request has been sent."""
    connection = send_post_headers(service.api, LABEL_PATH, len(cloud), SECRETS[tenant])
    connection.sendall(cloud)
    return connection


def test_full_queue_rejects_new_requests_and_serves_admitted_ones(service, cloud):
    expected = service.ann.post(LABEL_PATH, content=cloud).content
    with ExitStack() as stack:
        with service.suspend_compute_process("segment"):
            admitted = [stack.enter_context(send_cloud(service, cloud)) for _ in range(6)]
            service.wait_for_queue_depth(6)
            response = service.ann.post(LABEL_PATH, content=cloud)
            assert "quota" in assert_problem(response, 429, "queue_full")
            admitted += [stack.enter_context(send_cloud(service, cloud, "bob")) for _ in range(2)]
            service.wait_for_queue_depth(8)
            with send_post_headers(service.api, LABEL_PATH, len(cloud), SECRETS["bob"]) as rejected:
                assert "queue is full" in assert_problem(read_response(rejected), 429, "queue_full")
        assert [read_response(connection).content for connection in admitted] == [expected] * 8


def test_tenant_byte_quota_leaves_capacity_for_other_tenants(service, cloud):
    expect_header = "Expect: 100-continue\r\n"
    with ExitStack() as stack:
        for _ in range(2):
            connection = stack.enter_context(
                send_post_headers(service.api, LABEL_PATH, 10**7, extra_headers=expect_header)
            )
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        with send_post_headers(service.api, LABEL_PATH, 10**7) as rejected:
            assert "quota" in assert_problem(read_response(rejected), 429, "queue_full")
        assert service.bob.post(LABEL_PATH, content=cloud).status_code == 200


def test_client_disconnect_cancels_request(service, cloud):
    def count_successes():
        return read_metric(service.workers["segment"], "echosweep_tasks_total", outcome="succeeded")

    service.wait_for_queue_depth(0)
    initial_count = count_successes()
    with service.suspend_compute_process("segment") as process, send_cloud(service, cloud) as first:
        service.wait_for_queue_depth(1)
        with send_cloud(service, cloud), send_cloud(service, cloud), send_cloud(service, cloud):
            service.wait_for_queue_depth(4)
        service.wait_for_queue_depth(1)
        process.resume()
        assert read_response(first).status_code == 200
    service.wait_for_queue_depth(0)
    assert count_successes() == initial_count + 1
    if service.redis:
        leaks.assert_no_leaked_keys(service.redis)


def test_deadline_cancels_request(sandbox, redis, cloud):
    api = sandbox.start_server(redis_url=redis.url, deadline_seconds=0.2).wait_until_ready()
    response = api.http.post(LABEL_PATH, content=cloud)
    assert "within 0.2 s" in assert_problem(response, 504, "deadline_exceeded")
    assert not leaks.list_leaked_keys(redis)


def test_payload_is_renewed_until_api_process_dies(sandbox, redis, cloud):
    api = sandbox.start_server(redis_url=redis.url, lease_seconds=3).wait_until_ready()

    def list_payload_keys():
        return redis.client.keys("*:payload:*")

    with send_post_headers(api, LABEL_PATH, len(cloud)) as connection:
        connection.sendall(cloud)
        (key,) = wait_until(list_payload_keys, "the payload")
        initial_expiry = redis.client.pexpiretime(key)
        wait_until(lambda: redis.client.pexpiretime(key) > initial_expiry, "a renewal")
        api.kill()
    wait_until(lambda: not list_payload_keys(), "the payload to expire", timeout_s=30)


def test_crashed_compute_process_is_restarted_and_affects_readiness(service, cloud):
    worker = service.workers["segment"]
    expected = service.ann.post(LABEL_PATH, content=cloud).content
    service.wait_for_queue_depth(0)
    with (
        service.suspend_compute_process("segment") as process,
        send_cloud(service, cloud) as connection,
    ):
        service.wait_for_queue_depth(1)
        time.sleep(0.5)
        process.kill()
        response = read_response(connection)
    if response.status_code != 200:  # 200 means that the request had not reached the process
        assert "retry the request" in assert_problem(response, 503, "unavailable")
        assert "warming up" in assert_problem(worker.http.get("/readyz"), 503, "unavailable")
        assert worker.http.get("/healthz").status_code == 200
    assert service.ann.post(LABEL_PATH, content=cloud).content == expected
    assert worker.http.get("/readyz").status_code == 200
    assert read_metric(worker, "echosweep_compute_crashes_total", queue="segment") >= 1


def test_hung_compute_process_is_restarted(cluster, cloud):
    with cluster.suspend_compute_process("segment") as process:
        with send_cloud(cluster, cloud):
            cluster.wait_for_queue_depth(1)
            time.sleep(2)  # lets the worker forward the request to the process
        wait_until(lambda: not process.is_running(), "the process to be killed")
    assert cluster.ann.post(LABEL_PATH, content=cloud).status_code == 200


def test_other_tenant_waits_for_at_most_one_request(service, cloud):
    def send_request(tenant, request_id):
        header = f"X-Request-Id: fair-{request_id}\r\n"
        connection = send_post_headers(service.api, LABEL_PATH, len(cloud), SECRETS[tenant], header)
        connection.sendall(cloud)
        return stack.enter_context(connection)

    def list_served_ids():
        events = service.workers["segment"].read_events("segmented")
        return [e["request_id"][5:] for e in events if e["request_id"].startswith("fair-")]

    service.wait_for_queue_depth(0)
    with ExitStack() as stack:
        with service.suspend_compute_process("segment"):
            connections = {}
            for request_id in ("a0", "a1", "a2", "a3", "a4", "b0", "b1"):
                tenant = "ann" if request_id[0] == "a" else "bob"
                connections[request_id] = send_request(tenant, request_id)
                service.wait_for_queue_depth(len(connections))
            connections.pop("a2").close()
            service.wait_for_queue_depth(6)
        assert {read_response(item).status_code for item in connections.values()} == {200}
    wait_until(lambda: len(list_served_ids()) == 6, "the log events")
    assert list_served_ids() == ["a0", "b0", "a1", "b1", "a3", "a4"]
    if service.redis:
        leaks.assert_no_leaked_keys(service.redis)


def test_disconnect_cancels_inference_without_restart(service, cloud):
    process = service.wait_for_compute_process("segment")
    points = simulate_sweep(0).points.tobytes()
    service.wait_for_queue_depth(0)

    def measure_cpu_time(action):
        start_time = sum(process.cpu_times()[:2])
        action()
        return sum(process.cpu_times()[:2]) - start_time

    def disconnect_during_inference():
        start_time = sum(process.cpu_times()[:2])
        with send_post_headers(service.api, f"{LABEL_PATH}&votes=32", len(points)) as connection:
            connection.sendall(points)
            wait_until(lambda: sum(process.cpu_times()[:2]) > start_time + 0.03, "inference")
        service.ann.post(LABEL_PATH, content=cloud).raise_for_status()

    four_votes_s = measure_cpu_time(
        lambda: service.ann.post(f"{LABEL_PATH}&votes=4", content=points).raise_for_status()
    )
    assert measure_cpu_time(disconnect_during_inference) < 4 * four_votes_s  # half of the work
    assert process.is_running()
