"""Reconstruction, from the capture on disk to all its results on disk.

The model's time is the sum of the stages in the run's report, so each interface has a row.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.features.harness import CLIENT, COMMAND, HTTP, MODEL, Harness, print_row
from benchmarks.timing import measure_seconds
from models.spl.simulate.screen import SimulationConfig, write_simulation

_SEED = 100


def time_reconstruction(size: str, harness: Harness) -> None:
    capture = simulate_capture(harness, size)
    # This compiles the kernels, which only the `cold` suite times.
    harness.run_command(
        "reconstruct",
        simulate_capture(harness, "tiny"),
        "-o",
        harness.clear_directory("scene"),
        "--steps",
        1,
    )
    interfaces: dict[str, Callable[[Path], object]] = {
        COMMAND: lambda output_directory: harness.run_command(
            "reconstruct", capture, "-o", output_directory
        ),
        HTTP: partial(_reconstruct_over_http, harness, capture),
        CLIENT: partial(_reconstruct_with_client, harness, capture),
    }
    for column in (column for column in harness.columns if column in interfaces):
        harness.prepare_column(column)
        runs = []
        for _ in range(1 if size == "full" else harness.rounds):
            wall_seconds = measure_seconds(
                partial(interfaces[column], output_directory := harness.clear_directory("scene"))
            )
            stages = json.loads((output_directory / "report.json").read_text())["run"]["seconds"]
            runs.append((wall_seconds, sum(stages.values())))
        wall_seconds, model_seconds = min(runs)
        print_row(f"{size} capture", {MODEL: model_seconds, column: wall_seconds})


def simulate_capture(harness: Harness, size: str) -> Path:
    if not (harness.capture_directory / size / "truth.npz").exists():  # This file is written last.
        write_simulation(
            harness.capture_directory / size, SimulationConfig.from_preset(size, seed=_SEED)
        )
    return harness.capture_directory / size / "capture.npz"


def _reconstruct_over_http(harness: Harness, capture: Path, output_directory: Path) -> None:
    job = json.loads(harness.send_request("POST", "/reconstruct", capture))
    route = f"/reconstruct/{job['id']}"
    harness.send_request("GET", f"{route}/events")  # The stream closes when the job ends.
    job = json.loads(harness.send_request("GET", route))
    if job["status"] != "succeeded":
        raise RuntimeError(f"the job is {job['status']}: {job['error']}")
    output_directory.mkdir()
    for name in job["files"]:
        (output_directory / name).write_bytes(harness.send_request("GET", f"{route}/files/{name}"))


def _reconstruct_with_client(harness: Harness, capture: Path, output_directory: Path) -> None:
    client = harness.client
    client.download(
        client.wait(client.submit(capture, progress=False), progress=False), output_directory
    )
