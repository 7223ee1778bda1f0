"""Properties of the compiled GPU code, which the interpreter cannot show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def report():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.support.dry_run"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(report, capability):
    compiled = {
        kernel["name"] for kernel in report["compiled"] if kernel["capability"] == capability
    }
    # A kernel is a Triton function that returns nothing; the others are called by kernels.
    pattern = r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None"
    sources = (path.read_text() for path in ROOT.glob("models/**/*.py"))
    assert compiled == {name for source in sources for name in re.findall(pattern, source)}


def test_new_sizes_need_no_new_kernels(report):
    assert report["size_dependent_kernels"] == []
    assert report["serving_kernel_count"] <= 16


def test_shared_memory_fits_every_gpu_since_turing(report):
    assert max(kernel["shared_bytes"] for kernel in report["compiled"]) <= 64 * 1024


def test_kernels_fit_in_their_registers(report):
    # The assembler may spill a few words deliberately, to increase occupancy.
    assert [kernel for kernel in report["compiled"] if kernel["spilled_bytes"] > 32] == []


def test_no_kernel_uses_tf32_or_float_atomics(report):
    assert [
        kernel for kernel in report["compiled"] if kernel["tf32"] or kernel["float_atomics"]
    ] == []


def test_convolutions_pipeline_loads_and_use_tensor_cores_in_half_precision(report):
    convolutions = [kernel for kernel in report["compiled"] if kernel["name"] == "_convolve_tile"]
    assert all(kernel["pipelined_loads"] for kernel in convolutions)
    assert all(kernel["tensor_cores"] == kernel["half_precision"] for kernel in convolutions)
