"""Time from process start to the first result. A cold start has an empty kernel cache."""

import subprocess
import sys
from collections.abc import Callable

from benchmarks.features.captures import simulate_capture
from benchmarks.features.clouds import write_cloud
from benchmarks.features.harness import CLIENT, COMMAND, HTTP, Harness, print_row
from benchmarks.timing import measure_seconds
from tests.support.servers import ROOT

_FLAGS = ("--votes", 1, "--overwrite")
_SCRIPT = "import sys, echosweep_client as e; e.Client(sys.argv[1]).segment(sys.argv[2], votes=1)"


def time_warm_start(harness: Harness) -> None:
    harness.time_case("--help", {COMMAND: lambda: harness.run_command("--help")})
    scan = write_cloud(harness.directory / "scan.bin")
    env = harness.sandbox.env | {"PYTHONPATH": str(ROOT / "client")}

    def run_client_script() -> None:
        command = [sys.executable, "-W", "ignore", "-c", _SCRIPT, harness.server.url, str(scan)]
        subprocess.run(command, env=env, check=True)

    calls = {
        COMMAND: lambda: harness.run_command("segment", scan, "-o", "first.label", *_FLAGS),
        HTTP: lambda: _serve_one_request(harness, scan.read_bytes()),
        CLIENT: run_client_script,
    }
    harness.time_case("warm start to the first labels", calls)


def time_cold_start(harness: Harness) -> None:
    scan = write_cloud(harness.directory / "scan.bin")
    cache = {"NUMBA_CACHE_DIR": str(harness.directory / "kernels")}
    reconstruct_arguments = ("reconstruct", simulate_capture(harness, "small"), "-o", "first-scene")
    rows: dict[str, dict[str, Callable[[], None]]] = {
        "cold start to the first labels": {
            COMMAND: lambda: harness.run_command(
                "segment", scan, "-o", "cold.label", *_FLAGS, **cache
            ),
            HTTP: lambda: _serve_one_request(harness, scan.read_bytes(), **cache),
        },
        "cold start to the first small scene": {
            COMMAND: lambda: harness.run_command(*reconstruct_arguments, **cache)
        },
    }
    for case, calls in rows.items():
        seconds = {}
        for column in calls.keys() & harness.columns:
            harness.clear_directory("kernels")
            seconds[column] = measure_seconds(calls[column])
        print_row(case, seconds)


def _serve_one_request(harness: Harness, scan: bytes, **env: str) -> None:
    server = harness.sandbox.start_server(
        store=harness.clear_directory("startup-store"), **env
    ).wait_until_ready()
    server.http.post("/segment?output=label&votes=1", content=scan).raise_for_status()
    server.kill()
