"""Simulated captures and the CPU backend, shared by the reconstruction tests."""

import numpy as np
import pytest

from models.spl.backends.registry import create_cpu_kernels
from models.spl.simulate.screen import SimulationConfig, simulate_screen


@pytest.fixture(scope="session")
def kernels():
    return create_cpu_kernels()


@pytest.fixture(scope="session")
def small_simulation():
    return simulate_screen(SimulationConfig.from_preset("small", screen="curtain"))


@pytest.fixture(scope="session")
def tiny_simulation():
    return simulate_screen(SimulationConfig.from_preset("tiny"))


@pytest.fixture(scope="session")
def tiny_capture_path(tiny_simulation, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "capture.npz"
    np.savez(path, **tiny_simulation.capture)
    return path
