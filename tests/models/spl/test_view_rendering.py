"""Rendering of a finished reconstruction from new poses."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from models.errors import InputError
from models.spl.pipeline import reconstruct_capture
from models.spl.settings import ReconstructionSettings
from models.spl.view_rendering import render_views
from tests.models.spl.capture_files import read_capture_file, run_command

VERSION_1_RESULT = Path(__file__).parents[2] / "contracts/version1/result"


@pytest.fixture(scope="module")
def result_directory(tiny_simulation, tmp_path_factory):
    """The result of a capture whose second query pose faces away from the scene."""
    directory, arrays = tmp_path_factory.mktemp("result"), dict(tiny_simulation.capture)
    arrays["query_poses"] = np.concatenate([arrays["query_poses"]] * 2)
    arrays["query_poses"][1, 1, 3] += 50
    np.savez(directory / "capture.npz", **arrays)
    result = reconstruct_capture(
        directory / "capture.npz", directory, ReconstructionSettings(steps=80)
    )
    assert "starting with `query_poses`[1]" in result.warnings[-1]
    return directory


def test_command_reproduces_the_query_views(result_directory, tmp_path):
    expected = np.load(result_directory / "depth.npz")
    np.save(tmp_path / "poses.npy", expected["poses"][3:] * [1, -1, -1, 1])
    flags = "--poses", tmp_path / "poses.npy", "--pose-axes", "opengl"
    output = run_command("render", result_directory, *flags, "-o", tmp_path / "views")
    actual = np.load(tmp_path / "views/depth.npz")
    for name in ("foreground", "hidden", "hidden_support"):
        np.testing.assert_allclose(actual[name], expected[name][3:], atol=1e-3)
    ratios = actual["hidden_intensity"][0] / expected["hidden_intensity"][3]
    assert np.nanmedian(abs(ratios - 1)) < 0.01
    assert "starting with `poses`[1]" in output.stderr
    with pytest.raises(InputError, match="--out is the result directory"):
        run_command("render", result_directory, *flags, "-o", result_directory)


def test_transients_match_the_simulated_rates(result_directory, tiny_simulation, tmp_path):
    result, path = np.load(result_directory / "depth.npz"), tmp_path / "transients.npz"
    assert result["screen_transmittance"] == pytest.approx(0.5**2, rel=0.2)
    render_views(result_directory, result["poses"][:1], tmp_path / "depth.npz", path)
    capture, (actual,) = read_capture_file(path)
    assert capture.header.zero_bin == tiny_simulation.capture["zero_bin"]
    # Invert the pile-up of 6000 cycles and 14 dead bins, and subtract the ambient rate.
    counts = tiny_simulation.capture["histograms"][0].astype(float)
    previous = np.pad(counts.cumsum(-1), [(0, 0), (0, 0), (15, 0)])
    active_cycles = 6000 - (previous[..., 14:-1] - previous[..., :-15])
    expected = 6000 * (-np.log1p(-counts / active_cycles) - 1.5e-4)
    for mask in (
        tiny_simulation.truth["behind_screen"][0],
        ~tiny_simulation.truth["behind_screen"][0],
    ):
        mask = mask & ~tiny_simulation.truth["edge"][0]
        assert abs(actual[mask].sum(0) - expected[mask].sum(0)).sum() < 0.08 * expected[mask].sum()


def test_version_1_result_renders_without_intensities(tmp_path):
    expected = np.load(VERSION_1_RESULT / "depth.npz")
    (warning,) = render_views(VERSION_1_RESULT, expected["poses"], tmp_path / "depth.npz")
    assert "no intensities" in warning
    np.testing.assert_allclose(
        np.load(tmp_path / "depth.npz")["hidden"], expected["hidden"], atol=1e-3
    )
    with pytest.raises(InputError, match="reconstruct the capture again"):
        render_views(VERSION_1_RESULT, expected["poses"], tmp_path / "a.npz", tmp_path / "b.npz")


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        (np.zeros((0, 4, 4)), "has shape"),
        (np.eye(3)[None], "has shape"),
        (np.diag([2.0, 1, 1, 1])[None], "scaled"),
        (np.full((1, 4, 4), np.nan), "NaN"),
        (np.tile(np.eye(4), (4097, 1, 1)), "the limit is 4,096"),
    ],
)
def test_invalid_poses_are_rejected(tmp_path, poses, message):
    with pytest.raises(InputError, match=message):
        render_views(VERSION_1_RESULT, poses, tmp_path / "depth.npz")


@pytest.mark.parametrize("name", ["depth.npz", "field.safetensors"])
def test_truncated_result_is_rejected(tmp_path, name):
    directory = shutil.copytree(VERSION_1_RESULT, tmp_path / "result")
    (directory / name).write_bytes((directory / name).read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        render_views(directory, np.eye(4)[None], tmp_path / "depth.npz")
