"""`python -m benchmarks.gpu` in an environment with only the packages that it documents."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The project's other dependencies, and the optional engines.
BLOCKED_PACKAGES = """fastapi h5py
hypothesis laspy obstore onnx onnxruntime orjson PIL plyfile psutil
pydantic pypcd4 pyproj rich safetensors spconv tensorboard torchsparse typer yaml"""


def run_without_other_packages(module, *arguments):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({BLOCKED_PACKAGES.split()}));"
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return subprocess.check_output(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        text=True,
    )


@pytest.fixture(scope="module")
def outputs():
    """The futures of the command's three default parts, which run concurrently."""
    rehearsal = "benchmarks.gpu", "--rehearse", "--only"
    parts = {
        "tests": ("pytest", "--collect-only", "-q", "--confcutdir", "tests/gpu", "tests/gpu"),
        "segment": (*rehearsal, "segment"),
        "reconstruct": (*rehearsal, "reconstruct"),
    }
    with ThreadPoolExecutor(len(parts)) as pool:
        return {name: pool.submit(run_without_other_packages, *parts[name]) for name in parts}


def test_gpu_tests_are_collected(outputs):
    assert "test_triton_conv.py" in outputs["tests"].result()


def test_benchmarks_run(outputs):
    assert outputs["segment"].result().count("triton bf16") == 4
    assert outputs["reconstruct"].result().count("of depths") == 2
