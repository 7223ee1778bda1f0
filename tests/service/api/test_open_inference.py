"""The Open Inference Protocol routes."""

import io
import json

import numpy as np
import pytest

from tests.service.harness import assert_problem

INFER_PATH = "/v2/models/starter/infer"
HEADER_LENGTH = "Inference-Header-Content-Length"


def post_binary(http, points, path=INFER_PATH, tensor=None, **fields):
    description = {
        "name": "points",
        "datatype": f"FP{8 * points.itemsize}",
        "shape": points.shape,
        "parameters": {"binary_data_size": points.nbytes},
    }
    header = json.dumps({"inputs": [description | (tensor or {})], **fields}).encode()
    headers = {HEADER_LENGTH: str(len(header))}
    return http.post(path, content=header + points.tobytes(), headers=headers)


def read_outputs(response):
    offset = int(response.raise_for_status().headers.get(HEADER_LENGTH, len(response.content)))
    arrays = {}
    for output in json.loads(response.content[:offset])["outputs"]:
        dtype = {"INT32": "<i4", "FP32": "<f4"}[output["datatype"]]
        if "data" in output:
            array = np.array(output["data"], dtype)
        else:
            size = output["parameters"]["binary_data_size"]
            array, offset = np.frombuffer(response.content[offset:][:size], dtype), offset + size
        arrays[output["name"]] = array.reshape(output["shape"])
    assert offset == len(response.content)
    return arrays


@pytest.fixture
def points(cloud):
    return np.frombuffer(cloud, np.float32).reshape(-1, 4)


def test_outputs_match_segment_route(service, cloud, points):
    http = service.ann
    body = http.post("/segment?output=npz&logits=true&votes=2", content=cloud).content
    expected = np.load(io.BytesIO(body))
    outputs = [{"name": "logits"}, {"name": "labels", "parameters": {"binary_data": False}}]
    binary_parameters = {"votes": 2, "binary_data_output": True}
    tensor = {"name": "points", "datatype": "FP32", "shape": points.shape, "data": points.tolist()}
    for response, names in (
        (post_binary(http, points, parameters=binary_parameters), ["labels", "confidence"]),
        (
            post_binary(http, points.astype(float), parameters=binary_parameters, outputs=outputs),
            ["logits", "labels"],
        ),
        (
            http.post(INFER_PATH, json={"inputs": [tensor], "parameters": {"votes": 2}}),
            ["labels", "confidence"],
        ),
    ):
        actual = read_outputs(response)
        assert list(actual) == names
        for name in names:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
    assert read_outputs(post_binary(http, points[:0]))["labels"].shape == (0,)


def test_metadata_health_and_versions(embedded, points):
    http = embedded.ann
    assert embedded.api.http.get("/v2/health/live").json() == {"live": True}
    assert embedded.api.http.get("/v2/health/ready").json() == {"ready": True}
    assert "API key" in embedded.api.http.get("/v2/models/starter").json()["error"]
    assert http.get("/v2").json()["extensions"] == ["binary_tensor_data"]
    metadata = http.get("/v2/models/custom").json()
    assert [output["shape"] for output in metadata["outputs"]] == [[-1], [-1], [-1, 19]]
    (digest,) = metadata["versions"]
    path = f"/v2/models/custom/versions/{digest}"
    assert http.get(f"{path}/ready").json()["ready"]
    response = post_binary(http, points[:50], f"{path}/infer", id="request-1").json()
    assert (response["id"], response["model_version"]) == ("request-1", digest)
    for path in ("/v2/models/absent/ready", "/v2/models/custom/versions/1"):
        assert_problem(http.get(path), 404, "not_found")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ({"tensor": {"name": "xyz"}}, "invalid_input", "'points'"),
        ({"tensor": {"datatype": "INT8"}}, "invalid_input", "FP32"),
        ({"tensor": {"shape": [10**30, 4]}}, "invalid_input", "shape"),
        ({"tensor": {"shape": [4, 2]}}, "invalid_input", "2 columns"),
        ({"tensor": {"parameters": {"binary_data_size": 1}}}, "invalid_input", "binary_data_size"),
        ({"outputs": [{"name": "scores"}]}, "invalid_input", "'labels'"),
        ({"parameters": {"votes": 0}}, "invalid_option", "votes"),
        ({"parameters": {"output": "las"}}, "invalid_option", "'output'"),
    ],
)
def test_invalid_request_is_reported(embedded, points, arguments, code, cause):
    response = post_binary(embedded.ann, points, **arguments)
    assert cause in assert_problem(response, 422, code) == response.json()["error"]


def test_malformed_body_is_reported(embedded):
    tensor = {"name": "points", "datatype": "FP32", "shape": [1, 3], "data": [[1], [2, 3]]}
    for arguments in (
        {"content": b"{"},
        {"content": b"{}", "headers": {HEADER_LENGTH: "3"}},
        {"content": b"{}", "headers": {HEADER_LENGTH: "-1"}},
        {"json": {"inputs": [tensor]}},
    ):
        assert_problem(embedded.ann.post(INFER_PATH, **arguments), 422, "invalid_input")
