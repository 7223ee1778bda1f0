"""Tests that run the pods' commands and variables as sandboxed processes."""

import io
import json
import os
import signal
import subprocess

import numpy as np
import pytest

from models.datasets.synthetic.street import simulate_sweep
from models.datasets.synthetic.writer import write_sweep
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.spl.simulate.screen import SimulationConfig, write_simulation
from tests.deploy.chart import APPS, PASSWORD
from tests.deploy.node import INSTALL, PROGRAMS, UNSHARE, Node


@pytest.fixture(scope="module")
def objects(helm):
    # No CPU limit applies here, and spin-waiting threads are slow on a loaded machine.
    # One pool is enough to show that kernels compile with a read-only installation.
    torch_pool = {"env": [{"name": "ECHOSWEEP_ENGINE", "value": "torch"}]}
    return helm.render({"settings": {"threads": 1}, "workers": {"reconstruct": torch_pool}})


@pytest.fixture(scope="module")
def node(objects, find_program, tmp_path_factory):
    for name in PROGRAMS:
        find_program(name)
    if subprocess.run([*UNSHARE, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("namespaces are not allowed here")
    with Node(tmp_path_factory.mktemp("node")) as node:
        node.start_pods(objects)
        for pod in reversed(node.pods.values()):
            pod.wait_until_ready()
        yield node


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("scan") / "scan.bin"
    write_sweep(simulate_sweep(0, 32, 512), path, path.with_suffix(".label"))
    return path


@pytest.fixture
def api(node, objects):
    secret = objects.resolve_env("api")["ECHOSWEEP_API_KEYS"].removeprefix("default:")
    key = ["--header", f"Authorization: Bearer {secret}"]
    return lambda path, *arguments: node.run_curl(
        node.pods["api"].get_url("http", path), *key, *arguments
    )


def request_s3(node, objects, key, *arguments):
    env = objects.resolve_env("store")
    signature_flags = [
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ]
    signature_flags += ["--user", "{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}".format(**env)]
    return node.run_curl(
        node.pods["store"].get_url("s3", f"/echosweep/{key}"), *signature_flags, *arguments
    )


def test_a_scan_is_segmented(node, api, scan):
    status, body = api("/segment", "--data-binary", f"@{scan}")
    assert status == 200, body
    reply = json.loads(body)
    assert len(reply["labels"]) == scan.stat().st_size // 16
    assert set(reply["labels"]) <= set(range(19)) and len(set(reply["labels"])) > 1
    worker = node.pods["segment"].process
    worker.wait_until(lambda: '"segmented"' in worker.log.read_text(), "the segmented event")


def test_a_capture_is_reconstructed(api, tmp_path):
    capture = write_simulation(tmp_path, SimulationConfig.from_preset("tiny")).capture
    status, body = api("/reconstruct?steps=2", "--data-binary", f"@{capture}")
    assert status == 202, body
    path = f"/reconstruct/{json.loads(body)['id']}"
    job = json.loads(api(f"{path}/events")[1].rpartition(b"data:")[2])
    assert job["status"] == "succeeded", job
    with (
        np.load(io.BytesIO(api(f"{path}/files/depth.npz")[1])) as depth,
        np.load(capture) as arrays,
    ):
        assert depth["echo_state"].shape == arrays["histograms"].shape[:3]
        assert np.isfinite(depth["foreground"]).any()


def test_pods_are_non_root_with_read_only_filesystem(node):
    for pod in node.pods.values():
        assert pod.run_command("id", "-u").stdout == "10001\n"
        assert pod.main_process.uids().effective != 0
        for path in (f"{INSTALL}/file", "/file"):
            assert "Read-only file system" in pod.run_command("touch", path).stderr
    result = node.pods["segment"].run_command(
        "python", "-c", "import models; print(models.__file__)"
    )
    assert result.stdout.startswith(INSTALL)


def test_api_pod_cannot_import_torch(node):
    assert (
        "ModuleNotFoundError" in node.pods["api"].run_command("python", "-c", "import torch").stderr
    )


def test_web_viewer_is_installed(api):
    assert api("/")[0] == api("/docs")[0] == 200


def test_only_probes_and_metrics_need_no_secret(node):
    api, store = node.pods["api"], node.pods["store"]
    assert node.run_curl(api.get_url("http", "/models"))[0] == 401
    assert node.run_curl(store.get_url("s3", "/echosweep/.keep"))[0] == 403
    assert "NOAUTH" in api.run_command("redis-cli", "-h", "echosweep-redis", "ping").stdout
    for app in APPS:
        assert b"queue_depth" in node.run_curl(node.pods[app].get_url("metrics", "/metrics"))[1]
    # Not every cluster enforces NetworkPolicy. An open gRPC port would answer 415.
    for port in (8080, 8181, 8888, 9333, 18080, 18333, 18888, 19333):
        assert node.run_curl(store.get_url(port))[0] == 0
        assert node.run_curl(store.get_url(port), "--http2-prior-knowledge")[0] == 0


def test_model_in_bundled_store_is_served(node, objects, api, scan):
    for file in STARTER_DIRECTORY.iterdir():
        assert (
            request_s3(node, objects, f"models/mine/{file.name}", "--upload-file", file)[0] == 200
        )
    uploaded, starter = (
        api(f"/segment?model={name}&output=label", "--data-binary", f"@{scan}")
        for name in ("mine", "starter")
    )
    assert uploaded == starter and uploaded[0] == 200


def test_pods_drain_and_store_persists_across_reinstall(helm, node, objects):
    content = "kept" * 10_000
    assert request_s3(node, objects, "note", "-X", "PUT", "--data-binary", content)[0] == 200
    assert [node.pods[app].stop() for app in APPS] == [0, 0, 0]
    for name in ("redis", "store"):
        node.pods[name].stop(signal.SIGKILL)
    new_objects = helm.render({"redis": {"password": PASSWORD}})
    pods = [node.pods[name] for name in ("store", "redis", "api")]
    for pod in pods:
        pod.start(new_objects)
    for pod in pods:
        pod.wait_until_ready()
    assert request_s3(node, new_objects, "note") == (200, content.encode())
    assert request_s3(node, objects, "note")[0] == 403
