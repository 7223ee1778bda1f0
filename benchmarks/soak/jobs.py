"""Jobs in embedded mode: upload memory, interference, cancellation and recovery."""

import io
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import h5py
import psutil

from models.datasets.synthetic.street import simulate_sweep
from models.spl.settings import MAX_STEPS
from models.spl.simulate.screen import SimulationConfig, simulate_screen
from tests.support import traffic
from tests.support.chaos import assert_complete_result
from tests.support.servers import EchosweepProcess, Sandbox, wait_until

_UPLOAD_MEBIBYTES = 2048


def run_job_suite(sandbox: Sandbox) -> Iterator[tuple[bool, str]]:
    server, sweep = sandbox.start_server().wait_until_ready(), simulate_sweep().points.tobytes()
    with h5py.File(file := io.BytesIO(), "w") as hdf5_file:
        hdf5_file.update(simulate_screen(SimulationConfig.from_preset("tiny")).capture)
    capture = file.getvalue()

    before, peak = _measure_upload_memory(server, capture)
    yield peak < before + 100, f"a 2 GiB upload took the API from {before:.0f} to {peak:.0f} MB"

    idle_ms = _measure_latency_ms(server, sweep)
    url = _submit_job(server, capture, MAX_STEPS)
    _wait_for_job(server, url, lambda job: job["step"])
    loaded_ms = _measure_latency_ms(server, sweep)
    yield True, f"a sweep takes {idle_ms:.0f} ms alone, and {loaded_ms:.0f} ms during a job"

    process, start = server.find_compute_process("reconstruct"), time.monotonic()
    assert process
    server.http.post(f"{url}/cancel").raise_for_status()
    wait_until(lambda: not process.is_running(), "the job's process to end")
    seconds = time.monotonic() - start
    yield seconds < 2, f"cancel ended the compute process in {seconds:.2f} s"

    url = _submit_job(server, capture, steps=10_000)  # The job must outlast its first checkpoint.
    checkpoint = f"store/data/*/{url[-32:]}/checkpoints/fit"
    _wait_for_job(server, url, lambda _: any(sandbox.directory.glob(checkpoint)))
    server.kill()
    server = sandbox.start_server().wait_until_ready()
    job = _wait_for_job(server, url, lambda job: job["finished_at"])
    assert_complete_result(server.http, job)
    step = job["resumed_from_step"]
    yield (
        bool(step),
        f"after kill -9, a restart finished the job from step {step} of {job['steps']}",
    )


def _measure_upload_memory(server: EchosweepProcess, capture: bytes) -> tuple[float, float]:
    api, sizes = psutil.Process(server.pid), []

    def generate_padded_chunks() -> Iterator[bytes]:  # HDF5 ignores trailing bytes.
        for chunk in (capture, *[bytes(2**20)] * _UPLOAD_MEBIBYTES):
            sizes.append(api.memory_info().rss / 1e6)
            yield chunk

    server.http.delete(_submit_job(server, generate_padded_chunks(), steps=1))
    return sizes[0], max(sizes)


def _measure_latency_ms(server: EchosweepProcess, sweep: bytes) -> float:
    replies = [traffic.post_cloud(server.url, sweep) for _ in range(9)]
    assert {reply.status for reply in replies} == {200}
    return 1e3 * median(reply.end_time - reply.start_time for reply in replies)


def _submit_job(server: EchosweepProcess, capture: bytes | Iterator[bytes], steps: int) -> str:
    reply = server.http.post(f"/reconstruct?steps={steps}", content=capture)
    return reply.raise_for_status().headers["Location"]


def _wait_for_job(
    server: EchosweepProcess, url: str, condition: Callable[[dict[str, Any]], object]
) -> dict[str, Any]:
    def poll_job() -> dict[str, Any] | None:
        job: dict[str, Any] = server.http.get(url).json()
        assert condition(job) or not job["finished_at"], job
        return job if condition(job) else None

    return wait_until(poll_job, "the job condition")
