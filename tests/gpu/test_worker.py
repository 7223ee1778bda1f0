"""The triton engine in a running server."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

for package in "triton", "docket", "fastapi", "httpx":
    pytest.importorskip(package)

from models.js3c.serialisation.export import export_model  # noqa: E402
from tests.models.js3c.random_checkpoint import make_random_checkpoint  # noqa: E402
from tests.support.servers import Sandbox, wait_until  # noqa: E402


def test_queued_requests_run_as_one_batch(tmp_path):
    # Large voxels shorten the worker's warm-up in Triton's interpreter.
    checkpoint = make_random_checkpoint(widths=(16,), voxels_per_metre=0.5)
    export_model(checkpoint, tmp_path / "models/small", compact=True)
    rng = np.random.default_rng(0)
    scans = [rng.random((100 + i, 4), np.float32) * np.float32([20, 20, 2, 1]) for i in range(5)]
    settings = {"engine": "triton", "default_model": "small", "loaded_models": 1}
    with Sandbox(tmp_path) as sandbox, ThreadPoolExecutor(len(scans)) as executor:
        server = sandbox.start_server(models=tmp_path / "models", **settings).wait_until_ready()

        def post_scan(scan):
            return server.http.post("/segment", content=scan.tobytes()).raise_for_status()

        def post_while_suspended():
            """Return the responses if they came from at most two batches, and otherwise False.

            The first request is dispatched immediately. The others queue behind it.
            """
            for child in server.list_children():
                child.suspend()
            pending_responses = executor.map(post_scan, scans)
            time.sleep(0.5)
            for child in server.list_children():
                child.resume()
            responses = list(pending_responses)
            predict_timings = {
                re.search(r"predict[^,]*", response.headers["Server-Timing"])[0]
                for response in responses
            }
            return len(predict_timings) <= 2 and responses

        responses = wait_until(post_while_suspended, "a batch", 120)
        for scan, batched_response in zip(scans, responses, strict=True):
            assert batched_response.json()["labels"] == post_scan(scan).json()["labels"]
