"""Fault injection into a cluster that is serving requests and jobs."""

import io
import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import safetensors.numpy
from PIL import Image
from plyfile import PlyData

from models.spl.job import RESULT_FILES
from models.spl.simulate.screen import SimulationConfig, write_simulation
from tests.support.leaks import assert_no_leaked_keys
from tests.support.servers import S3, TIMEOUT_S, EchosweepProcess, Sandbox, wait_until
from tests.support.traffic import NO_CONNECTION, create_samples, post_and_verify

_MAX_ATTEMPTS = 300

Fault = Callable[["ChaosCluster"], None]


class ChaosCluster:
    """Two API processes and `workers` workers per queue. Each stopped process is replaced."""

    def __init__(self, sandbox: Sandbox, s3: S3, workers: int, steps: int) -> None:
        self.sandbox, self.redis, self.steps = sandbox, sandbox.start_redis(), steps
        self.settings: dict[str, object] = {
            "redis_url": self.redis.url,
            "store": f"{s3.bucket}/chaos",
            "lease_seconds": 5,
            "threads": 1,
            **s3.settings,
        }
        self.processes: list[EchosweepProcess] = []
        self.pools = {
            role: [self._start_process(role) for _ in range(count)]
            for role, count in (("api", 2), ("segment", workers), ("reconstruct", workers))
        }
        self.statuses: Counter[int] = Counter()
        self.jobs: list[str] = []
        self._capture = write_simulation(
            sandbox.directory, SimulationConfig.from_preset("tiny")
        ).capture
        self._killed_urls: set[str] = set()
        self._request_counter = itertools.count()
        for server in self.processes:
            server.wait_until_ready()
        self._clouds = create_samples(self._select_api().url, beams=16, columns=256)

    def run(self, faults: Sequence[Fault], requests: int, jobs: int) -> None:
        """Inject `faults` in order, with the requests and jobs divided evenly among them."""
        for index, fault in enumerate(faults):
            while len(self.jobs) * len(faults) < jobs * (index + 1):
                self.jobs.append(self._submit_job(self._capture))
            if fault in (kill_job_worker, drain_job_worker, restart_redis_empty):
                wait_until(self._is_fitting_or_idle, "a job to reach the fitting stage")
            request_indices, first_success = range(index, requests, len(faults)), threading.Event()
            with ThreadPoolExecutor(4) as pool:
                futures = [
                    pool.submit(self._segment_with_retries, i, first_success)
                    for i in request_indices
                ]
                first_success.wait(TIMEOUT_S)
                fault(self)
                for future in futures:
                    self.statuses.update(future.result())
        self._check_jobs()
        assert_no_leaked_keys(self.redis)

    def read_events(self, name: str) -> list[dict[str, Any]]:
        return [event for server in self.processes for event in server.read_events(name)]

    def replace_process(self, role: str, stop: Callable[[EchosweepProcess], object]) -> None:
        pool = self.pools[role]
        target = next(
            (server for server in pool if server.find_compute_process("reconstruct")), pool[0]
        )
        if role == "api":
            self._killed_urls.add(target.url)
        stop(target)
        replacement = self._start_process(role).wait_until_ready()
        self.pools[role] = [server for server in pool if server is not target] + [replacement]

    def _start_process(self, role: str) -> EchosweepProcess:
        sandbox, settings = self.sandbox, self.settings
        server = (
            sandbox.start_server(**settings)
            if role == "api"
            else sandbox.start_worker(role, **settings)
        )
        self.processes.append(server)
        return server

    def _select_api(self) -> EchosweepProcess:
        return self.pools["api"][next(self._request_counter) % 2]

    def _segment_with_retries(
        self, request_index: int, first_success: threading.Event
    ) -> list[int]:
        """Retry one request until it succeeds, and return the status of every attempt."""
        statuses: list[int] = []
        while 200 not in statuses:
            assert len(statuses) < _MAX_ATTEMPTS, f"no labels after {statuses}"
            url = self._select_api().url
            reply = post_and_verify(url, self._clouds[request_index % len(self._clouds)])
            assert reply.status != NO_CONNECTION or url in self._killed_urls
            statuses.append(reply.status)
            time.sleep(float(reply.retry_after or 0))
        first_success.set()
        return statuses

    def _submit_job(self, capture: Path) -> str:
        def try_submit() -> str | None:
            with suppress(httpx.TransportError):
                reply = self._select_api().http.post(
                    f"/reconstruct?steps={self.steps}",
                    content=capture.read_bytes(),
                    headers={"Idempotency-Key": str(len(self.jobs))},
                )
                assert reply.status_code in (202, 429, 503), reply.text
                return str(reply.json()["id"]) if reply.is_success else None
            return None

        return wait_until(try_submit, "a job to be accepted")

    def _list_jobs(self) -> list[dict[str, Any]]:
        time.sleep(0.3)
        return list(self._select_api().http.get("/reconstruct").json()["jobs"])

    def _is_fitting_or_idle(self) -> bool:
        jobs = self._list_jobs()
        fitting = any(job["status"] == "running" and job["stage"] == "fitting" for job in jobs)
        return fitting or all(job["finished_at"] for job in jobs)

    def _check_jobs(self) -> None:
        timeout_s = TIMEOUT_S * len(self.jobs)
        wait_until(
            lambda: all(job["finished_at"] for job in self._list_jobs()), "the jobs", timeout_s
        )
        jobs = self._list_jobs()
        assert sorted(job["id"] for job in jobs) == sorted(self.jobs)
        for job in jobs:
            assert job["status"] == "succeeded", job
            assert_complete_result(self._select_api().http, job)
        # A job may have no such event, because its worker can be killed just before logging it.
        end_event_counts = Counter(event["job"] for event in self.read_events("job ended"))
        assert set(end_event_counts.values()) == {1}, end_event_counts


def assert_complete_result(http: httpx.Client, job: dict[str, Any]) -> None:
    assert sorted(job["files"]) == sorted(RESULT_FILES)
    files = {
        name: http.get(f"/reconstruct/{job['id']}/files/{name}").raise_for_status().content
        for name in job["files"]
    }
    depth = dict(np.load(io.BytesIO(files["depth.npz"])))
    assert depth["hidden"].shape == depth["foreground"].shape
    for layer in ("foreground", "hidden"):
        assert np.isfinite(depth[layer]).any()
        assert len(PlyData.read(io.BytesIO(files[f"{layer}.ply"]), mmap=False)["vertex"])
    Image.open(io.BytesIO(files["preview.png"])).load()
    assert safetensors.numpy.load(files["field.safetensors"])
    assert json.loads(files["report.json"])


def kill_segment_worker(cluster: ChaosCluster) -> None:
    cluster.replace_process("segment", EchosweepProcess.kill)


def kill_job_worker(cluster: ChaosCluster) -> None:
    cluster.replace_process("reconstruct", EchosweepProcess.kill)


def kill_api(cluster: ChaosCluster) -> None:
    cluster.replace_process("api", EchosweepProcess.kill)


def restart_redis_empty(cluster: ChaosCluster) -> None:
    cluster.redis.kill()
    time.sleep(1)
    cluster.redis.start()


def kill_compute_process(cluster: ChaosCluster) -> None:
    wait_until(
        lambda: cluster.pools["segment"][0].find_compute_process("segment"), "a compute process"
    ).kill()


def drain_segment_worker(cluster: ChaosCluster) -> None:
    cluster.replace_process("segment", _drain_process)


def drain_job_worker(cluster: ChaosCluster) -> None:
    cluster.replace_process("reconstruct", _drain_process)


def _drain_process(server: EchosweepProcess) -> None:
    assert server.terminate() == 0, server.log.read_text()[-2000:]


CORE_FAULTS = (kill_job_worker, restart_redis_empty, kill_api, kill_segment_worker)
ALL_FAULTS = (
    *CORE_FAULTS,
    drain_job_worker,
    kill_compute_process,
    restart_redis_empty,
    drain_segment_worker,
    kill_job_worker,
    kill_api,
)
