"""The service under faults and under load, with real Redis and S3 servers on loopback.

python -m benchmarks.soak [chaos] [leaks] [load] [jobs]

It needs `redis-server` and SeaweedFS's `weed`, and for the last two suites two idle cores. It exits
with status 1 if a measurement misses its target.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.soak.jobs import run_job_suite
from service.settings import Settings
from tests.support import traffic
from tests.support.chaos import ALL_FAULTS, ChaosCluster
from tests.support.leaks import assert_no_leaked_keys, measure_resource_usage, send_mixed_requests
from tests.support.servers import EchosweepProcess, Sandbox

Measurements = Iterator[tuple[bool, str]]  # Whether a target is met, and the measurement.

_OVERLOAD_SECONDS = 10
_MAX_GROWTH_MEGABYTES = 10
_QUEUE_CAPACITY = Settings.model_fields["segment_queue"].default


def run_chaos_suite(sandbox: Sandbox) -> Measurements:
    cluster = ChaosCluster(sandbox, sandbox.start_s3(), workers=2, steps=500)
    cluster.run(ALL_FAULTS, requests=500, jobs=10)
    errors = dict(cluster.statuses)
    labelled, lost = errors.pop(200), errors.pop(traffic.NO_CONNECTION, 0)
    yield (
        labelled == 500,
        f"{labelled} requests got the correct labels through {len(ALL_FAULTS)} faults, after "
        f"retryable errors {errors} and {lost} attempts on a killed API process",
    )
    end_count, attempt_count = (
        len(cluster.read_events("job ended")),
        len(cluster.read_events("job started")),
    )
    yield (
        end_count == 10,
        f"{end_count} jobs ended once, each with a complete result, in {attempt_count} attempts",
    )


def run_leak_suite(sandbox: Sandbox) -> Measurements:
    redis = sandbox.start_redis()
    api = sandbox.start_server(redis_url=redis.url)
    worker = sandbox.start_worker("segment", redis_url=redis.url, threads=1)
    yield from _measure_memory_growth(
        {"api": api.wait_until_ready(), "worker": worker.wait_until_ready()}
    )
    assert_no_leaked_keys(redis)
    yield True, "Redis holds no key or message of any request"
    yield from _measure_memory_growth(
        {"embedded": sandbox.start_server(threads=1).wait_until_ready()}
    )


def _measure_memory_growth(servers: dict[str, EchosweepProcess]) -> Measurements:
    url = next(iter(servers.values())).url
    clouds = traffic.create_samples(url, beams=8, columns=128)
    send_mixed_requests(url, clouds, 300)
    before = measure_resource_usage(servers)
    send_mixed_requests(url, clouds, 5000)
    for name, after in measure_resource_usage(servers).items():
        initial = before[name]
        yield (
            after.rss_megabytes - initial.rss_megabytes < _MAX_GROWTH_MEGABYTES
            and after.open_file_count < initial.open_file_count + 10,
            f"{name} over 5,000 requests: "
            f"{initial.rss_megabytes:.1f} to {after.rss_megabytes:.1f} MB, "
            f"{initial.open_file_count} to {after.open_file_count} open files",
        )


def run_load_suite(sandbox: Sandbox) -> Measurements:
    redis = sandbox.start_redis()
    api = sandbox.start_server(redis_url=redis.url)
    sandbox.start_worker("segment", redis_url=redis.url, threads=1).wait_until_ready()
    clouds = traffic.create_samples(api.wait_until_ready().url, beams=64, columns=512)
    one_worker_rate = _measure_peak_rate(api.url, clouds)
    yield from _measure_overload(api.url, clouds, one_worker_rate)

    sandbox.start_worker("segment", redis_url=redis.url, threads=1).wait_until_ready()
    two_worker_rate = _measure_peak_rate(api.url, clouds)
    yield (
        two_worker_rate >= 1.5 * one_worker_rate,
        f"two workers label {two_worker_rate:.1f} clouds a second, "
        f"{two_worker_rate / one_worker_rate:.2f}x one",
    )


def _measure_peak_rate(url: str, clouds: list[traffic.Sample]) -> float:
    return max(traffic.measure_peak_throughput(url, clouds, seconds=3) for _ in range(3))


def _measure_overload(url: str, clouds: list[traffic.Sample], peak: float) -> Measurements:
    replies = traffic.send_at_fixed_rate(url, clouds, 5 * peak, round(5 * peak * _OVERLOAD_SECONDS))
    start, end = replies[0].start_time, replies[-1].start_time
    rate, request_rate = traffic.compute_throughput(replies, end), len(replies) / (end - start)
    yield (
        rate >= 0.9 * peak and request_rate >= 4.9 * peak,
        f"one worker labels {peak:.1f} clouds a second at its peak, and {rate:.1f} "
        f"({rate / peak:.0%}) at a request rate of {request_rate:.0f}",
    )
    accepted, rejected = (
        np.array([reply.end_time - reply.start_time for reply in replies if reply.status == status])
        for status in (200, 429)
    )
    yield (
        accepted.max() <= 1.25 * _QUEUE_CAPACITY / rate
        and len(accepted) + len(rejected) == len(replies),
        f"{len(accepted)} accepted in at most {accepted.max():.1f} s (a full queue is "
        f"{_QUEUE_CAPACITY / rate:.1f} s); "
        f"{len(rejected)} got 429 in {1e3 * np.median(rejected):.1f} ms",
    )


def main() -> None:
    suites = {
        "chaos": run_chaos_suite,
        "leaks": run_leak_suite,
        "load": run_load_suite,
        "jobs": run_job_suite,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; default: all")
    names = parser.parse_args().suites or list(suites)
    if unknown := set(names) - set(suites):
        parser.error(f"unknown suite {unknown.pop()!r}: choose from {', '.join(suites)}")
    missed = False
    for name in names:
        with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory)) as sandbox:
            for met, measurement in suites[name](sandbox):
                print(f"{'ok' if met else 'MISSED':6} {name}: {measurement}", flush=True)
                missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
