"""Load generators for /segment. They use `http.client`, which has the lowest CPU overhead."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from models.datasets.synthetic.street import simulate_sweep

NO_CONNECTION = 0


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    retry_after: str | None
    start_time: float
    end_time: float


@dataclass(frozen=True)
class Sample:
    cloud: bytes
    labels: bytes  # The response of an idle server.


def post_cloud(url: str, cloud: bytes, timeout_s: float = 300) -> Reply:
    start_time = time.monotonic()
    try:
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=timeout_s)) as connection:
            connection.request("POST", "/segment?output=label&votes=1", cloud)
            reply = connection.getresponse()
            body = reply.read()
    except (ConnectionError, HTTPException, TimeoutError):
        return Reply(NO_CONNECTION, b"", None, start_time, time.monotonic())
    return Reply(reply.status, body, reply.getheader("Retry-After"), start_time, time.monotonic())


def create_samples(url: str, beams: int, columns: int) -> list[Sample]:
    """Return five distinct clouds with their labels, so that a misrouted response is detected."""
    samples = []
    for seed in range(5):
        cloud = simulate_sweep(seed, beams, columns).points.tobytes()
        reply = post_cloud(url, cloud)
        assert reply.status == 200, reply
        samples.append(Sample(cloud, reply.body))
    return samples


def post_and_verify(url: str, sample: Sample) -> Reply:
    """Post `sample` and assert correct labels, a retryable error or a lost connection."""
    reply = post_cloud(url, sample.cloud)
    if reply.status == 200:
        assert reply.body == sample.labels, "the response differs from the sample's labels"
    elif reply.status != NO_CONNECTION:
        assert reply.status in (429, 503) and reply.retry_after and b"detail" in reply.body, reply
    return reply


def measure_peak_throughput(url: str, clouds: Sequence[Sample], seconds: float) -> float:
    """Return the clouds per second that four closed-loop clients achieve in `seconds`."""
    start = time.monotonic()

    def send_until_deadline(_: int) -> list[Reply]:
        replies: list[Reply] = []
        while time.monotonic() < start + seconds:
            replies.append(post_and_verify(url, clouds[len(replies) % len(clouds)]))
        return replies

    with ThreadPoolExecutor(4) as pool:
        return compute_throughput(
            [*itertools.chain(*pool.map(send_until_deadline, range(4)))], start + seconds
        )


def send_at_fixed_rate(
    url: str, clouds: Sequence[Sample], per_second: float, count: int
) -> list[Reply]:
    """Send `count` requests open-loop, at `per_second` requests a second."""
    start, futures = time.monotonic(), []
    with ThreadPoolExecutor(256) as pool:
        for index in range(count):
            time.sleep(max(start + index / per_second - time.monotonic(), 0))
            futures.append(pool.submit(post_and_verify, url, clouds[index % len(clouds)]))
    return [future.result() for future in futures]


def compute_throughput(replies: Sequence[Reply], deadline: float) -> float:
    """Return the successful responses per second up to the monotonic time `deadline`."""
    times = sorted(r.end_time for r in replies if r.status == 200 and r.end_time <= deadline)
    return (len(times) - 1) / (times[-1] - times[0])
