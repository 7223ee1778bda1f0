"""Fixtures of the GPU tests, which run in Triton's interpreter if there is no GPU.

They do not depend on the root conftest.py, so that they run with few packages installed.
"""

import os
import sys
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on its first import.

if os.environ.get("CI") and sys.platform == "linux":
    assert find_spec("triton"), "CI must install triton, or the kernels' tests would skip"


def pytest_configure(config):
    config.addinivalue_line("markers", "torchsparse: selected only where that library is installed")


def pytest_collection_modifyitems(config, items):
    """Deselect the torchsparse tests if that optional library is not installed."""
    if not find_spec("torchsparse"):
        deselected = [item for item in items if item.get_closest_marker("torchsparse")]
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if item not in deselected]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def gpu_blocks(monkeypatch):
    """Make the interpreter use the same block sizes as a GPU."""
    monkeypatch.setattr("models.runtime.triton_launch.LARGE_BLOCKS", False)
