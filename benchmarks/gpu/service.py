"""`POST /segment` on one embedded worker. This part needs the server's dependencies."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from tests.support.servers import Sandbox

CONCURRENCY_LEVELS = (1, 16)


def benchmark_service(scans: list[NDArray[np.float32]], round_count: int) -> None:
    bodies = [scan.tobytes() for scan in scans]
    with TemporaryDirectory() as directory, Sandbox(Path(directory)) as sandbox:
        address = sandbox.start_server().wait_until_ready().url.removeprefix("http://")
        _send_requests(address, bodies)
        print("\nPOST /segment?output=label with the starter")
        for concurrency in CONCURRENCY_LEVELS:
            client_bodies = (bodies * 5 * round_count)[: 5 * round_count]
            start = time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                results = list(
                    pool.map(_send_requests, [address] * concurrency, [client_bodies] * concurrency)
                )
            rate = concurrency * len(client_bodies) / (time.perf_counter() - start)
            medians = ", ".join(
                f"{stage} {median(ms for result in results for ms in result[stage]):.2f}"
                for stage in results[0]
            )
            print(f"concurrency {concurrency:2}: {rate:4.0f} scans/s; median ms: {medians}")


def _send_requests(address: str, bodies: list[bytes]) -> dict[str, list[float]]:
    """Send `bodies` in turn on one connection, and return the milliseconds of each stage."""
    connection, stage_ms = HTTPConnection(address), defaultdict(list)
    for body in bodies:
        start = time.perf_counter()
        connection.request("POST", "/segment?output=label", body)
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(f"/segment returned status {response.status}: {content!r}")
        stage_ms["latency"].append(1e3 * (time.perf_counter() - start))
        for timing in response.headers["Server-Timing"].split(", "):
            stage, duration = timing.split(";dur=")
            stage_ms[stage].append(float(duration))
    return stage_ms
