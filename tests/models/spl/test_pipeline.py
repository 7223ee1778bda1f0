"""Result files, progress reporting, pausing and resuming, and the `reconstruct` command."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from plyfile import PlyData
from typer.testing import CliRunner

from models.errors import InputError
from models.spl.job import RESULT_FILES, DirectoryCheckpointStore, JobPaused
from models.spl.layers import render_layers
from models.spl.pipeline import reconstruct_capture
from models.spl.results import read_field
from models.spl.settings import ReconstructionSettings
from service.cli.main import create_app

SETTINGS = ReconstructionSettings(steps=40)


@pytest.fixture(scope="module")
def completed_run(tiny_capture_path, tmp_path_factory):
    output_directory, updates = tmp_path_factory.mktemp("results"), []
    return (
        output_directory,
        reconstruct_capture(tiny_capture_path, output_directory, SETTINGS, progress=updates.append),
        updates,
    )


def test_result_files_are_complete_and_consistent(completed_run, kernels):
    output_directory, result, _ = completed_run
    assert (
        {path.name for path in output_directory.iterdir()} == set(result.files) == set(RESULT_FILES)
    )
    assert json.loads((output_directory / "report.json").read_text()) == result.report
    assert np.asarray(Image.open(output_directory / "preview.png")).std() > 20
    depth = np.load(output_directory / "depth.npz")
    assert depth["hidden"].shape == depth["hidden_support"].shape == (4, 24, 32)
    np.testing.assert_array_equal(np.isfinite(depth["anchors"]).sum(-1), depth["echo_state"])
    assert not (np.diff(depth["anchors"]) <= 0).any()

    poses, rays = depth["poses"], depth["rays"]
    rendered = render_layers(
        *read_field(output_directory / "field.safetensors"), poses, rays, kernels
    )
    for layer in ("foreground", "hidden"):
        np.testing.assert_array_equal(getattr(rendered, layer), depth[layer])
        points = np.einsum("vij,hwj,vhw->vhwi", poses[:, :3, :3], rays, depth[layer])
        points = (points + poses[:, None, None, :3, 3])[np.isfinite(depth[layer])]
        cloud = PlyData.read(output_directory / f"{layer}.ply")["vertex"]
        np.testing.assert_allclose(np.c_[cloud["x"], cloud["y"], cloud["z"]], points, atol=1e-4)


def test_progress_is_monotonic_across_all_stages(completed_run):
    updates = completed_run[2]
    stages = list(dict.fromkeys(progress.stage for progress in updates))
    assert stages == ["calibrating", "echoes", "fitting", "rendering", "writing"]
    assert (np.diff([progress.fraction for progress in updates]) >= 0).all()
    assert (updates[-1].step, updates[-1].steps, updates[-1].warnings) == (
        40,
        40,
        completed_run[1].warnings,
    )


def test_map_coordinates_preserve_precision(completed_run, tiny_simulation, tmp_path):
    arrays, shift = dict(tiny_simulation.capture), np.zeros((4, 4))
    shift[:3, 3] = 5e5, 5e6, 100
    arrays |= {name: arrays[name] + shift for name in ("poses", "query_poses")}
    np.savez(tmp_path / "far.npz", **arrays)
    reconstruct_capture(tmp_path / "far.npz", tmp_path, SETTINGS)
    shifted, original = (
        np.load(output_directory / "depth.npz")["hidden"]
        for output_directory in (tmp_path, completed_run[0])
    )
    assert np.nanmedian(abs(shifted - original)) < 0.005
    assert len(np.unique(PlyData.read(tmp_path / "hidden.ply")["vertex"]["y"])) > 1000


def run_until_paused(capture, directory, pause_condition, settings=SETTINGS):
    updates, checkpoints = [], DirectoryCheckpointStore(directory / "checkpoints")
    with pytest.raises(JobPaused):
        reconstruct_capture(
            capture,
            directory / "out",
            settings,
            progress=updates.append,
            checkpoints=checkpoints,
            pause=lambda: pause_condition(updates[-1]),
        )
    assert not list((directory / "out").glob("*"))
    return checkpoints


@pytest.mark.parametrize(
    ("pause_condition", "resumed_step"),
    [
        (lambda progress: progress.stage == "calibrating", None),
        (lambda progress: progress.stage == "echoes" and progress.fraction > 0.25, 0),
        (lambda progress: progress.step == 17, 17),
        (lambda progress: progress.stage == "writing" and progress.fraction > 0.98, 40),
    ],
)
def test_resumed_job_is_bit_identical_to_an_uninterrupted_job(
    completed_run, tiny_capture_path, tmp_path, pause_condition, resumed_step
):
    checkpoints = run_until_paused(tiny_capture_path, tmp_path, pause_condition)
    result = reconstruct_capture(
        tiny_capture_path, tmp_path / "out", SETTINGS, checkpoints=checkpoints
    )
    assert (result.resumed_from_step, result.warnings) == (resumed_step, completed_run[1].warnings)
    for name in ("hidden.ply", "field.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (completed_run[0] / name).read_bytes()


@pytest.mark.parametrize("mismatch", ["settings", "capture", "corruption"])
def test_mismatched_or_corrupt_checkpoint_is_ignored(
    tiny_simulation, tiny_capture_path, tmp_path, mismatch
):
    checkpoints = run_until_paused(tiny_capture_path, tmp_path, lambda progress: progress.step == 3)
    settings = replace(SETTINGS, seed=1) if mismatch == "settings" else SETTINGS
    if mismatch == "capture":
        tiny_capture_path = tmp_path / "other.npz"
        np.savez(
            tiny_capture_path,
            **tiny_simulation.capture | {"histograms": tiny_simulation.capture["histograms"] + 1},
        )
    if mismatch == "corruption":
        for name in ("echoes", "fit"):
            checkpoints.save(name, checkpoints.load(name)[:-100])
    result = reconstruct_capture(
        tiny_capture_path, tmp_path / "out", settings, checkpoints=checkpoints
    )
    assert result.resumed_from_step is None
    assert sum("restarted that stage" in warning for warning in result.warnings) == 2


@pytest.mark.parametrize("option", [{"steps": 0}, {"heads": 3}, {"partition": float("nan")}])
def test_invalid_setting_is_rejected_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        ReconstructionSettings(**option)


def test_command_forwards_its_options(tiny_capture_path, tmp_path):
    flags = ["--steps=5", "--heads=1", "--no-first-photon", "--partition=0", "--localisation=0.1"]
    invocation = CliRunner().invoke(
        create_app(), ["reconstruct", str(tiny_capture_path), "-o", str(tmp_path), *flags]
    )
    assert invocation.exit_code == 0, invocation.output
    assert {path.name for path in tmp_path.iterdir()} == {*RESULT_FILES, ".echosweep-ledger.jsonl"}
    report = json.loads((tmp_path / "report.json").read_text())
    assert ReconstructionSettings(**report["settings"]) == ReconstructionSettings(
        steps=5, heads=1, first_photon=False, partition=0, localisation=0.1
    )
    assert report["calibration"]["cycles"] is None


def test_sigint_saves_a_checkpoint_and_prints_no_traceback(
    tiny_capture_path, tmp_path, completed_run
):
    command = [
        sys.executable,
        "-m",
        "service.cli",
        "reconstruct",
        tiny_capture_path,
        "-o",
        tmp_path,
    ]
    with subprocess.Popen([*command, "--steps", "200000"], stderr=subprocess.PIPE) as process:
        try:
            while not (tmp_path / ".echosweep-checkpoints/fit").exists():
                assert process.poll() is None
                time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            message = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert b"resume" in message
    assert b"Traceback" not in message
