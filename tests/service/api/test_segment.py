"""`POST /segment` and `GET /models`."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

from models.clouds.options import OUTPUT_FORMATS
from models.js3c.serialisation.manifest import MANIFEST_FILENAME, STARTER_DIRECTORY, read_manifest
from models.segmentation.options import SegmentOptions
from tests.service.harness import (
    LABEL_PATH,
    SECRETS,
    assert_problem,
    create_client,
    read_metric,
    read_response,
    send_post_headers,
)
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def segment_in_process(cloud):
    from models.segmentation.pipeline import segment_file
    from models.segmentation.segmenter import Segmenter

    segmenter = Segmenter(STARTER_DIRECTORY)
    return lambda query: segment_file(cloud, SegmentOptions.from_query(query), segmenter).body


def test_response_matches_in_process_result(service, cloud, segment_in_process):
    for query in ({}, {"output": "npz", "votes": 2, "logits": "true", "up": "-z"}):
        response = service.ann.post("/segment", params=query, content=cloud)
        assert response.content == segment_in_process(query)
        assert response.headers["X-Model-Digest"] == read_manifest(STARTER_DIRECTORY).digest
        frame = json.loads(response.headers["X-Input-Frame"])
        assert frame == {"up": query.get("up", "z"), "units": "m"}


def test_responses_are_deterministic(embedded, cluster, cloud):
    def request_all_formats(service):
        return [
            service.ann.post(f"/segment?output={output}", content=cloud).raise_for_status().content
            for output in OUTPUT_FORMATS
        ]

    expected = request_all_formats(embedded)
    time.sleep(2)  # the resolution of ZIP timestamps
    assert request_all_formats(embedded) == expected
    assert request_all_formats(cluster) == expected


def test_all_upload_encodings_give_same_labels(service, cloud):
    http = service.ann
    expected = http.post(LABEL_PATH, content=cloud).content
    assert len(expected) == len(cloud) // 4
    curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    java_headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert http.post(LABEL_PATH, content=cloud, headers=curl_headers).content == expected
    assert http.post(LABEL_PATH, content=cloud, headers=java_headers).content == expected
    assert http.post(LABEL_PATH, content=iter([cloud[:999], cloud[999:]])).content == expected
    assert http.post(LABEL_PATH, files={"file": ("scan.bin", cloud)}).content == expected
    with send_post_headers(
        service.api, LABEL_PATH, len(cloud), extra_headers="Expect: 100-continue\r\n"
    ) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(cloud)
        assert read_response(connection).content == expected


def test_filename_selects_format_and_is_not_used_as_path(embedded, cloud, tmp_path):
    points = np.frombuffer(cloud, np.float32).reshape(-1, 4)
    text = "\n".join(" ".join(map(str, point)) for point in points)
    response = embedded.ann.post("/segment", files={"file": (f"../../..{tmp_path}/scan.xyz", text)})
    assert response.json()["input"]["format"] == "xyz"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("votes=0", "votes"),
        ("vote=2", "'vote'"),
        ("votes=1&votes=2", "two values"),
        ("output=tiff", "output"),
        ("logits=true", "npz"),
        ("model=../custom", "name or name@digest"),
    ],
)
def test_invalid_option_is_reported(embedded, cloud, query, cause):
    response = embedded.ann.post(f"/segment?{query}", content=cloud)
    assert cause in assert_problem(response, 422, "invalid_option")


def test_invalid_file_is_reported(service, cloud):
    response = service.ann.post("/segment", content=cloud[:-3])
    assert "truncated" in assert_problem(response, 422, "invalid_input")


def test_binary_output_has_warnings_header(service):
    random_points = np.random.default_rng(0).random((500, 4), np.float32).tobytes()
    warnings = service.ann.post("/segment?columns=4", content=random_points).json()["warnings"]
    assert warnings
    response = service.ann.post(f"{LABEL_PATH}&columns=4", content=random_points)
    assert json.loads(response.headers["X-Warnings"]) == warnings


def test_model_is_selected_by_name_and_digest(service, cloud, models_directory):
    http, digest = service.ann, read_manifest(models_directory / "custom").digest
    listing = http.get("/models").json()
    assert listing["default"] == "starter"
    assert [model["name"] for model in listing["models"]] == ["custom", "starter"]
    assert listing["models"][0]["digest"] == digest
    for spec in ("custom", f"custom@{digest}"):
        model = http.post(f"/segment?model={spec}", content=cloud).json()["model"]
        assert (model["name"], model["digest"], model["votes"]) == ("custom", digest, 3)
    for spec, hint in ((f"custom@{'0' * 16}", digest), ("other", "custom, starter")):
        response = http.post(f"/segment?model={spec}", content=cloud)
        assert hint in assert_problem(response, 404, "not_found")


def test_pinned_digest_is_enforced_when_worker_has_older_model(
    cluster, cloud, models_directory, sandbox
):
    directory = shutil.copytree(models_directory, sandbox.directory / "models")
    old_manifest = read_manifest(directory / "custom")
    new_manifest = replace(old_manifest, votes=2)
    (directory / "custom" / MANIFEST_FILENAME).write_text(new_manifest.to_json())
    api = sandbox.start_server(**cluster.settings | {"models": directory}).wait_until_ready()
    http = create_client(api, SECRETS["ann"])
    pinned_response = http.post(f"/segment?model=custom@{new_manifest.digest}", content=cloud)
    assert new_manifest.digest in assert_problem(pinned_response, 503, "unavailable")
    unpinned_response = http.post("/segment?model=custom", content=cloud)
    assert unpinned_response.headers["X-Model-Digest"] == old_manifest.digest


def test_request_id_propagates_to_worker(service, cloud):
    def is_logged(server, event_name):
        return "trace-1" in [event["request_id"] for event in server.read_events(event_name)]

    response = service.ann.post(LABEL_PATH, content=cloud, headers={"X-Request-Id": "trace-1"})
    assert response.headers["X-Request-Id"] == "trace-1"
    wait_until(lambda: is_logged(service.api, "request"), "the API's log event")
    wait_until(lambda: is_logged(service.workers["segment"], "segmented"), "the worker's log event")


def test_metrics_count_requests_errors_and_stages(service, cloud):
    def read_counts():
        request_counts = [
            read_metric(service.api, "echosweep_requests_total", route=route, status=status)
            for route, status in (
                ("/segment", "200"),
                ("/segment", "422"),
                ("/reconstruct/{id}", "404"),
            )
        ]
        stage_counts = [
            read_metric(service.api, "echosweep_segment_stage_seconds_count", stage=stage)
            for stage in ("upload", "queue", "read", "predict", "write")
        ]
        return np.array(request_counts + stage_counts)

    initial_counts = read_counts()
    service.ann.post(LABEL_PATH, content=cloud)
    service.ann.post(LABEL_PATH, content=cloud[:-3])
    service.ann.get("/reconstruct/unknown")
    assert (read_counts() - initial_counts).tolist() == [1] * 8
    assert read_metric(service.workers["segment"], "echosweep_tasks_total", outcome="succeeded")
