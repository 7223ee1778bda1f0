"""Detection of the memory, file descriptors and Redis keys that requests leak."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from tests.support.servers import EchosweepProcess, Redis, wait_until
from tests.support.traffic import NO_CONNECTION, Sample, post_and_verify, post_cloud

# The keys of the queues and of pydocket's worker registry, which outlive every request.
_PERMANENT_KEY_PATTERN = re.compile(
    r"echosweep-\w+:(stream|workers|worker-tasks:.*|task-workers:run|leases:[a-z-]+|last-scheduled)"
)


@dataclass(frozen=True)
class ResourceUsage:
    rss_megabytes: float
    open_file_count: int


def measure_resource_usage(servers: Mapping[str, EchosweepProcess]) -> dict[str, ResourceUsage]:
    processes = {name: psutil.Process(server.pid) for name, server in servers.items()}
    for server in servers.values():
        if child := server.find_compute_process("segment"):
            processes["compute"] = child
    return {
        name: ResourceUsage(process.memory_info().rss / 1e6, process.num_fds())
        for name, process in processes.items()
    }


def send_mixed_requests(url: str, clouds: Sequence[Sample], count: int) -> None:
    """Send `count` requests: 10% with a truncated body, and 10% with a 1 to 40 ms timeout."""

    def send_request(index: int) -> None:
        sample = clouds[index % len(clouds)]
        if index % 10 == 3:
            assert post_cloud(url, sample.cloud[:-3]).status == 422
        elif index % 10 == 7:
            timeout_s = 0.001 * (1 + index // 10 % 40)
            assert post_cloud(url, sample.cloud, timeout_s).status in (200, NO_CONNECTION)
        else:
            assert post_and_verify(url, sample).status == 200

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_request, range(count)))


def list_leaked_keys(redis: Redis) -> list[str]:
    """Return the keys and non-empty streams that belong to a request or a job."""
    keys = sorted(key for key in redis.list_keys() if not _PERMANENT_KEY_PATTERN.fullmatch(key))
    streams = (f"echosweep-{queue}:stream" for queue in ("segment", "reconstruct", "render"))
    return keys + [f"messages in {stream}" for stream in streams if redis.client.xlen(stream)]


def assert_no_leaked_keys(redis: Redis) -> None:
    """Wait until Redis holds no such key. A reply to a killed API process expires after 30 s."""
    try:
        wait_until(lambda: not list_leaked_keys(redis), "Redis to be empty", 45)
    except TimeoutError:
        raise AssertionError(f"Redis still holds {list_leaked_keys(redis)}") from None
