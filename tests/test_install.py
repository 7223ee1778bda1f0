"""Tests of the built wheel, and of the modules that the command imports at start-up."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from models.datasets.synthetic.street import simulate_sweep
from tests.deploy.image import copy_sources
from tests.support.servers import ROOT

PACKAGES = ("models", "service", "workers")
SLOW_IMPORTS = {"fastapi", "numba", "numpy", "pydantic", "torch"}


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel") / "source"
    copy_sources(directory)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=directory, check=True, capture_output=True)
    return next(directory.glob("dist/*.whl"))


def test_wheel_contains_every_package_file(wheel):
    source = wheel.parents[1]
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    expected = {path.relative_to(source).as_posix() for path in files}
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_installed_wheel_segments_a_scan(wheel, tmp_path):
    # uv's environments contain no pip, so the test creates one that does.
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "installer"], check=True)
    site = tmp_path / "site"
    pip = [tmp_path / "installer/bin/pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    points = simulate_sweep(0).points[::8]
    points.tofile(tmp_path / "scan.bin")
    arguments = ["segment", "scan.bin", "-o", "scan.npz", "--engine", "torch"]
    env = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, site / "bin/echosweep", *arguments]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    result = np.load(tmp_path / "scan.npz")
    assert len(result["labels"]) == len(points)
    assert "road" in result["classes"][result["labels"]]


def test_help_imports_no_slow_library():
    modules = list_imported_modules("-m", "service.cli", "--help")
    assert "typer" in modules
    assert not modules & SLOW_IMPORTS


def test_package_initialisers_import_no_slow_library():
    files = (path for name in PACKAGES for path in (ROOT / name).rglob("__init__.py"))
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in files}
    modules = list_imported_modules("-c", f"import {', '.join(packages)}")
    assert packages <= modules
    assert not modules & SLOW_IMPORTS
