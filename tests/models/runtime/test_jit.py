"""The disk cache of compiled kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from models.runtime import jit

KERNEL_SOURCE = """from models.direct import VALUE
from models.runtime.jit import compile_kernel

@compile_kernel()
def get_value():
    return VALUE
"""
SCRIPT = "from models.kernel import get_value; print(get_value(), len(get_value.stats.cache_hits))"


@pytest.fixture
def package_directory(tmp_path):
    """A `models` package whose kernel imports a constant through another module."""
    directory = tmp_path / "models"
    (directory / "runtime").mkdir(parents=True)
    shutil.copy(jit.__file__, directory / "runtime")
    (directory / "__init__.py").touch()
    (directory / "kernel.py").write_text(KERNEL_SOURCE)
    (directory / "direct.py").write_text("from models.transitive import VALUE")
    (directory / "transitive.py").write_text("VALUE = 1")
    return directory


def run_kernel(package_directory, **environment):
    """Return the kernel's result and its number of cache hits in a new process."""
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", SCRIPT],
        cwd=package_directory.parent,
        env=os.environ | environment,
    )
    return tuple(map(int, output.split()))


def test_changing_a_transitive_import_invalidates_the_cache(package_directory):
    assert run_kernel(package_directory) == (1, 0)
    assert run_kernel(package_directory) == (1, 1)
    (package_directory / "transitive.py").write_text("VALUE = 2")
    assert run_kernel(package_directory) == (2, 0)


def test_kernel_runs_without_a_writable_cache_directory(package_directory):
    # Unlike permissions, a regular file also stops root from creating the directory.
    (regular_file := package_directory / "__pycache__").touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(regular_file))
    assert run_kernel(package_directory, **environment) == (1, 0)
