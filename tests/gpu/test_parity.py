"""The command line's logits on the GPU engines, compared with the JS3C-Net authors' code."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("ECHOSWEEP_TEST_DATA"), reason="ECHOSWEEP_TEST_DATA is not set"
)


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    "engine", ["triton", pytest.param("torchsparse", marks=pytest.mark.torchsparse)]
)
def test_segment_command_matches_the_upstream_logits(engine, tmp_path):
    if not (find_spec(engine) and find_spec("typer")):
        pytest.skip(f"needs {engine} and the command line's packages")
    parity_directory = Path(os.environ["ECHOSWEEP_TEST_DATA"]).resolve() / "lidar/parity"
    expected = np.load(parity_directory / "expected.npz")
    scan, checkpoint = tmp_path / "scan.bin", tmp_path / "model.pth"
    model, output = tmp_path / "model", tmp_path / "output.npz"
    expected["points"].astype(np.float32).tofile(scan)
    run_python(parity_directory / "make_checkpoint.py", checkpoint)
    run_python("-m", "service.cli", "export", checkpoint, "-o", model)
    options = ["--engine", engine, "--precision", "fp32", "--votes", "1", "--logits"]
    run_python("-m", "service.cli", "segment", scan, "-o", output, "--model", model, *options)
    np.testing.assert_allclose(np.load(output)["logits"], expected["logits"], rtol=0, atol=2e-5)
