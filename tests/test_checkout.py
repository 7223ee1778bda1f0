"""Tests that the source runs without being installed, as it does on a GPU host.

`make test-gpu-host` runs them on Python 3.12, in an environment that has only the dependencies.
"""

import os
import subprocess
import sys

import pytest

from models.datasets.synthetic.street import simulate_sweep
from tests.deploy.image import copy_sources
from tests.support.servers import Sandbox


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the source, without the package metadata that an editable install creates."""
    directory = tmp_path_factory.mktemp("checkout") / "source"
    copy_sources(directory)
    return directory


def test_every_module_imports_without_warnings(checkout):
    pytest.importorskip("triton")
    paths = [path.relative_to(checkout).with_suffix("") for path in checkout.rglob("*.py")]
    paths = [path for path in paths if "bags" not in path.parts]  # These need an optional extra.
    modules = [".".join(path.parts) for path in paths if path.name != "__init__"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-c", f"import {', '.join(modules)}"]
    result = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_server_segments_a_scan_and_logs_only_json(checkout, tmp_path):
    points = simulate_sweep(0).points[::8]
    with Sandbox(tmp_path) as sandbox:
        server = sandbox.start_server(engine="torch", PYTHONPATH=checkout).wait_until_ready()
        response = server.http.post("/segment", content=points.tobytes()).raise_for_status()
        # A child would be multiprocessing's resource tracker, which prints a warning at exit.
        assert server.find_compute_process("segment").children() == []
        assert server.terminate() == 0
    assert all(line.startswith("{") for line in server.log.read_text().splitlines())
    labels = response.json()["labels"]
    assert len(labels) == len(points)
    assert len(set(labels)) > 1
