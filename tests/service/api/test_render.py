"""The render route, and kernel compilation at startup."""

import io

import numpy as np

from tests.service.harness import assert_problem
from tests.support.servers import wait_until


def test_finished_job_renders_its_query_pose(service, capture, capture_arrays):
    http, poses = service.ann, capture_arrays["query_poses"]
    url = http.post("/reconstruct?steps=40", content=capture).headers["Location"]
    body = {"poses": poses.tolist()}
    assert_problem(http.post(f"{url}/render", json=body), 404, "not_found")
    wait_until(lambda: http.get(url).json()["status"] == "succeeded", "the job to succeed")

    response = http.post(f"{url}/render", json=body)
    assert response.status_code == 200, response.text
    actual = np.load(io.BytesIO(response.content))
    expected = np.load(io.BytesIO(http.get(f"{url}/files/depth.npz").content))
    np.testing.assert_allclose(actual["hidden"], expected["hidden"][-1:], atol=1e-3)
    assert np.isfinite(actual["hidden_intensity"]).mean() > 0.5

    assert_problem(service.bob.post(f"{url}/render", json=body), 404, "not_found")
    for invalid_body in ({"poses": []}, {"poses": [[1, 2]]}, {"poses": (2 * poses).tolist()}):
        response = http.post(f"{url}/render", json=invalid_body)
        assert "poses" in assert_problem(response, 422, "invalid_input")
    assert_problem(http.post(f"{url}/render", content=bytes(2**21 + 1)), 413, "limit_exceeded")
    assert not [key for key in service.list_stored_keys() if "/renders/" in key]
    http.delete(url)


def test_server_compiles_the_kernels_at_startup(sandbox):
    server = sandbox.start_server(precompile=True)
    wait_until(lambda: server.read_events("kernels compiled"), "the kernels to compile")
    assert not server.read_events("kernel precompilation failed")
