"""A small model in format version 1, which represents users' models. Never regenerate it."""

from pathlib import Path

import numpy as np
import pytest

from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter

MODEL_DIRECTORY = Path(__file__).parent / "model_v1"


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_version_1_model_keeps_its_digest_and_logits(engine):
    segmenter = Segmenter(MODEL_DIRECTORY, RuntimeOptions(engine, "fp32", "cpu"))
    assert segmenter.manifest.digest == "7c72c12d7121e38d"
    points = np.sin(np.arange(4000).reshape(-1, 4) ** 1.5).astype(np.float32)
    logits = segmenter.predict(points[:, :3], abs(points[:, 3]), votes=3, logits=True).logits
    expected = [
        [-0.10543, -0.01201, 0.59374],
        [-0.14502, 0.06168, 0.38151],
        [-0.13454, 0.14576, 0.78623],
    ]
    np.testing.assert_allclose(logits[::400, :3], expected, atol=1e-4)
