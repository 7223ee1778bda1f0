"""Agreement with the JS3C-Net authors' implementation, and between precisions on a real scan."""

import subprocess
import sys

import numpy as np
import pytest

from models.js3c.architecture import Architecture
from models.js3c.serialisation.manifest import STARTER_DIRECTORY, read_manifest
from models.runtime.cpu_features import HAS_INT8, detect_bf16_mode
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter


@pytest.fixture(scope="module")
def released_model(data_directory, tmp_path_factory):
    """A model that is exported from a checkpoint with the released keys and shapes."""
    directory = tmp_path_factory.mktemp("parity")
    checkpoint, model = directory / "model.pth", directory / "models/released.v1"
    script = data_directory / "lidar/parity/make_checkpoint.py"
    subprocess.run([sys.executable, script, checkpoint], check=True)
    command = [sys.executable, "-m", "service.cli", "export", checkpoint, "-o", model]
    subprocess.run(command, check=True)
    return model


def test_upstream_checkpoint_defaults_to_the_released_architecture(released_model):
    assert read_manifest(released_model).architecture == Architecture(voxels_per_metre=20)


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("engine", ["torch", "cpu", "onnx"])
def test_logits_match_the_upstream_network(data_directory, released_model, engine, thread_count):
    expected = np.load(data_directory / "lidar/parity/expected.npz")
    points = expected["points"]
    segmenter = Segmenter(released_model, RuntimeOptions(engine, "fp32", threads=thread_count))
    actual = segmenter.predict(points[:, :3], points[:, 3], votes=1, logits=True)
    np.testing.assert_allclose(actual.logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.skipif(detect_bf16_mode() is None, reason="this processor does not support bf16")
def test_bf16_is_deterministic_and_agrees_with_fp32_on_a_real_scan(released_model, kitti):
    points = np.fromfile(kitti / "sequences/08/velodyne/000000.bin", np.float32).reshape(-1, 4)
    xyz, intensity = points[:, :3], points[:, 3]
    for model in (released_model, STARTER_DIRECTORY):
        fp32, bf16, bf16_repeat = (
            Segmenter(model, RuntimeOptions("cpu", precision)).predict(xyz, intensity, votes=1)
            for precision in ("fp32", "bf16", "bf16")
        )
        assert (fp32.labels == bf16.labels).mean() >= 0.995
        assert bf16.confidence.tobytes() == bf16_repeat.confidence.tobytes()


@pytest.mark.skipif(not HAS_INT8, reason="this processor does not support int8")
def test_int8_agrees_with_fp32_on_a_real_scan_with_any_thread_count(kitti):
    points = np.fromfile(kitti / "sequences/08/velodyne/000000.bin", np.float32).reshape(-1, 4)
    fp32, int8_one_thread, int8 = (
        Segmenter(STARTER_DIRECTORY, RuntimeOptions("cpu", precision, threads=threads)).predict(
            points[:, :3], points[:, 3], votes=1
        )
        for precision, threads in (("fp32", None), ("int8", 1), ("int8", None))
    )
    assert (fp32.labels == int8.labels).mean() >= 0.99
    assert int8.confidence.tobytes() == int8_one_thread.confidence.tobytes()
