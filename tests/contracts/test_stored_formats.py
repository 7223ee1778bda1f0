"""Each file of format version 1 still opens, and interrupted work resumes from it."""

import base64
import json
import pickle
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from models.runtime.options import RuntimeOptions
from models.spl.backends.registry import select_kernels
from models.spl.layers import render_layers
from models.spl.results import read_field
from tests.contracts import samples
from tests.contracts.samples import RUNTIME_FLAGS, VERSION_1, run_command
from tests.support.servers import Sandbox

STORED_JOBS = samples.read_stored_jobs()
STORED_DEPTH = samples.load_arrays((VERSION_1 / "result/depth.npz").read_bytes())
MODEL_DIGEST = "7c72c12d7121e38d"


def assert_depth_matches(actual_layers, tolerance_m, min_fraction):
    for name in ("foreground", "hidden"):
        expected = STORED_DEPTH[name]
        matches = np.isclose(actual_layers[name], expected, atol=tolerance_m, equal_nan=True)
        assert matches.mean() >= min_fraction, name


def test_exported_model_keeps_digest(http):
    digests = {model["name"]: model["digest"] for model in http.get("/models").json()["models"]}
    assert digests["stored"] == MODEL_DIGEST


def test_training_run_resumes_and_exports(tmp_path):
    shutil.copytree(samples.TRAINING_SAMPLE, tmp_path, dirs_exist_ok=True)
    checkpoint = tmp_path / "run/last.safetensors"
    with safe_open(checkpoint, "np") as file:
        stored_tensor_names = set(file.keys())
    with Sandbox(tmp_path) as sandbox:  # `train` installs signal handlers, so it gets a process
        arguments = ("train", "data", "-o", "run", "--steps", "21", *RUNTIME_FLAGS)
        process = sandbox.start_echosweep(*arguments, threads=1)
        assert process.popen.wait() == 0, process.log.read_text()
    assert "from step 20" in process.log.read_text()
    with safe_open(checkpoint, "np") as file:
        assert json.loads(file.metadata()["progress"])["step"] == 21
        assert stored_tensor_names <= set(file.keys())
    run_command("export", tmp_path / "run", "-o", tmp_path / "model", "--compact")
    assert (tmp_path / "model/head.json").exists()


@pytest.mark.parametrize("name", ["capture.npz", "capture.h5"])
def test_capture_opens(name, tmp_path):
    assert json.loads(run_command("inspect", VERSION_1 / name, "--json"))["views"] == 2
    axes = "views,rows,columns,bins"
    run_command("convert", VERSION_1 / name, "-o", tmp_path / "copy.npz", "--axes", axes)
    actual = samples.load_arrays((tmp_path / "copy.npz").read_bytes())
    expected = samples.load_arrays(samples.CAPTURE.read_bytes())
    for key in ("histograms", "poses", "query_poses", "bin_width_s", "zero_bin"):
        np.testing.assert_allclose(actual[key], expected[key], err_msg=key)


def test_stored_field_renders_stored_depth():
    field, occupancy = read_field(VERSION_1 / "result/field.safetensors")
    backend = select_kernels(RuntimeOptions("torch", device="cpu"))
    poses, rays = STORED_DEPTH["poses"], STORED_DEPTH["rays"]
    layers = render_layers(field, occupancy, poses, rays, backend, lambda fraction: None)
    assert_depth_matches(vars(layers), tolerance_m=1e-3, min_fraction=0.99)


def test_journal_marks_output_as_current(tmp_path):
    output_directory = shutil.copytree(VERSION_1 / "labelled", tmp_path / "labelled")
    journal = output_directory / ".echosweep-ledger.jsonl"
    stored_entries = journal.read_bytes()
    output = run_command(
        *("segment", samples.SCAN, "-o", output_directory, "--output", "label"),
        *("--model", samples.MODEL, *RUNTIME_FLAGS),
    )
    assert "1 up to date" in output
    assert journal.read_bytes() == stored_entries


@pytest.mark.parametrize("status", ["succeeded", "cancelled"])
def test_job_record_is_served(status, http):
    expected = STORED_JOBS[status]
    actual = http.get(f"/reconstruct/{expected['id']}").json()
    assert {key: actual[key] for key in expected} == expected
    for name in expected["files"]:
        content = samples.download_result(http, expected["id"], name)
        assert content == (VERSION_1 / "result" / name).read_bytes()


def test_idempotency_key_returns_stored_job(http):
    expected = STORED_JOBS["succeeded"]
    job_id = samples.submit_job(http, expected["steps"], {"Idempotency-Key": "stored-key"})
    assert job_id == expected["id"]


def test_interrupted_job_resumes_from_checkpoint(http):
    """The stored succeeded job had the same capture and options, and was not interrupted."""
    interrupted = STORED_JOBS["interrupted"]
    job = samples.wait_for_job(http, interrupted["id"])
    assert (job["status"], job["resumed_from_step"]) == ("succeeded", interrupted["step"])
    depth = samples.load_arrays(samples.download_result(http, job["id"], "depth.npz"))
    assert_depth_matches(depth, tolerance_m=0.11, min_fraction=0.95)  # one bin


def restore_redis_keys(client):
    """Write the stored keys into Redis, and return the segmentation message."""
    entries = json.loads((VERSION_1 / "redis.json").read_text())
    for key, entry in entries.items():
        ((key_type, value),) = entry.items()
        if key_type == "string":
            client.set(key, base64.b64decode(value))
            continue
        fields = {name: base64.b64decode(item) for name, item in value.items()}
        if key_type == "hash":
            client.hset(key, mapping=fields)
        else:
            client.xadd(key, fields)
    arguments = base64.b64decode(entries["echosweep-segment:stream"]["stream"]["args"])
    return json.loads(pickle.loads(arguments)[0])


def test_workers_serve_stored_queue_messages(find_program, tmp_path):
    find_program("redis-server")
    samples.extract_store(tmp_path / "store")
    with Sandbox(tmp_path) as sandbox:
        redis = sandbox.start_redis()
        message = restore_redis_keys(redis.client)
        settings = samples.create_server_settings(tmp_path) | {"redis_url": redis.url}
        segmentation_worker = sandbox.start_worker("segment", **settings)
        reconstruction_worker = sandbox.start_worker("reconstruct", **settings)
        events = reconstruction_worker.wait_until(
            lambda: reconstruction_worker.read_events("job started"), "the job started"
        )
        assert events[0]["job"] == STORED_JOBS["interrupted"]["id"]
        reconstruction_worker.kill()
        reply = segmentation_worker.wait_until(
            lambda: redis.client.lpop(message["reply_to"]), "the reply arrived"
        )
    header_line, _, body = reply.partition(b"\n")
    header = json.loads(header_line)
    assert (header["version"], header["key"]) == (1, message["key"])
    # A version 1 API process passes these keys to a constructor, so none may be added.
    expected_keys = {"media_type", "model", "digest", "points", "warnings", "seconds"}
    assert header["labelling"].keys() == expected_keys
    assert header["labelling"]["digest"] == MODEL_DIGEST
    assert len(samples.load_arrays(body)["labels"]) == samples.SCAN.stat().st_size // 16
