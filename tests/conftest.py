"""Fixtures that every part of the suite may use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_directory():
    """The directory that ECHOSWEEP_TEST_DATA names. Dependent tests skip if it is unset."""
    if not os.environ.get("ECHOSWEEP_TEST_DATA"):
        pytest.skip("ECHOSWEEP_TEST_DATA is not set")
    return Path(os.environ["ECHOSWEEP_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def kitti(data_directory, tmp_path_factory):
    """The labelled scans of sequence 08, in SemanticKITTI's layout."""
    archive_directory = tmp_path_factory.mktemp("archives")
    output_directory = tmp_path_factory.mktemp("kitti")
    shutil.copy(data_directory / "lidar/kitti/full-08.zip", archive_directory)
    script = data_directory / "lidar/unpack.py"
    subprocess.run([sys.executable, script, output_directory, archive_directory], check=True)
    return output_directory / "full"


@pytest.fixture(scope="session")
def find_program():
    """A function that finds a program on PATH. If it is missing, the test skips, or fails in CI."""

    def find_on_path(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find_on_path
