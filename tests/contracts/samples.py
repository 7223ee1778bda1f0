"""The stored sample files, and the operations that the tests and `record.py` run on them.

`version1/` was written by commit 690b140 from simulated inputs. It represents the files that users
have stored, so it must never be regenerated.
"""

import io
import json
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from service.cli.main import create_app

TESTS_DIRECTORY = Path(__file__).parents[1]
VERSION_1 = Path(__file__).parent / "version1"
SNAPSHOTS = Path(__file__).parent / "snapshots"
MODEL = TESTS_DIRECTORY / "models/js3c/model_v1"
TRAINING_SAMPLE = TESTS_DIRECTORY / "models/training/version1"
SCAN, CAPTURE = VERSION_1 / "scan.bin", VERSION_1 / "capture.npz"
# The reference engine needs no kernel compilation, which keeps these tests short.
RUNTIME_FLAGS = ("--engine", "torch", "--precision", "fp32", "--device", "cpu")
TERMINAL_STATUSES = ("succeeded", "failed", "cancelled")


def run_command(*arguments):
    """Run an `echosweep` command in this process, and return its standard output."""
    result = CliRunner().invoke(create_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_stored_jobs():
    """Return the jobs in the stored object store, by status, as their server described them."""
    return json.loads((VERSION_1 / "jobs.json").read_text())


def extract_store(directory):
    """Extract the stored object store, whose files get the current modification time."""
    with tarfile.open(VERSION_1 / "store.tar.xz") as archive:
        for member in archive:
            member.mtime = time.time()
            archive.extract(member, directory, filter="data")
    (job_directory,) = directory.glob(f"data/*/{read_stored_jobs()['succeeded']['id']}")
    shutil.copytree(
        VERSION_1 / "result", job_directory / "results/000001", copy_function=shutil.copy
    )


def create_server_settings(directory):
    """Return the settings of a server whose default model, `stored`, is a copy of `MODEL`."""
    shutil.copytree(MODEL, directory / "models/stored", dirs_exist_ok=True)
    return {
        "store": directory / "store",
        "models": directory / "models",
        "default_model": "stored",
        "engine": "torch",
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
    }


def wait_for_job(http, job_id, condition=lambda job: job["status"] in TERMINAL_STATUSES):
    """Poll the job until `condition` holds, and return its JSON document."""
    while not condition(job := http.get(f"/reconstruct/{job_id}").raise_for_status().json()):
        assert job["status"] not in TERMINAL_STATUSES, job
        time.sleep(0.05)
    return job


def submit_job(http, steps, headers=None):
    """Submit `CAPTURE` for reconstruction, and return the job's id."""
    response = http.post(
        "/reconstruct", params={"steps": steps}, content=CAPTURE.read_bytes(), headers=headers
    )
    return response.raise_for_status().json()["id"]


def download_result(http, job_id, name):
    return http.get(f"/reconstruct/{job_id}/files/{name}").raise_for_status().content


def load_arrays(data):
    with np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)


def segment_scan(http, **options):
    return http.post("/segment", params=options, content=SCAN.read_bytes()).raise_for_status()


def compute_seeded_results(http, job_id):
    """Return the logits of `SCAN`, and the calibration and ray classes of a finished job."""
    segmentation = load_arrays(segment_scan(http, output="npz", logits=True, votes=3).content)
    depth = load_arrays(download_result(http, job_id, "depth.npz"))
    report = http.get(f"/reconstruct/{job_id}/files/report.json").json()
    calibration_keys = ("visible_response", "hidden_response", "pulse_metres")
    return {
        **{name: segmentation[name] for name in ("labels", "logits", "confidence")},
        **{name: depth[name] for name in ("echo_state", "anchors")},
        **{name: np.array(report["calibration"][name]) for name in calibration_keys},
        **{name: np.array(report["rays"][name]) for name in ("screen_only", "edges")},
    }
