"""A full-size reconstruction on a GPU, from the capture's file to depth maps on the host."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from models.runtime.options import RuntimeOptions
from models.spl.backends.interface import Kernels
from models.spl.backends.registry import select_kernels
from models.spl.capture.reader import open_capture
from models.spl.progress import ProgressTracker
from models.spl.reconstruction import Reconstruction, reconstruct_scene
from models.spl.settings import ReconstructionSettings
from models.spl.simulate.screen import SimulationConfig, write_simulation

DEPTH_TOLERANCE_M = 0.1


def benchmark_reconstruction(rehearse: bool) -> None:
    simulation = (
        SimulationConfig(1, 0, 6, 8, 80) if rehearse else SimulationConfig.from_preset("full")
    )
    settings = ReconstructionSettings(steps=2 if rehearse else None)
    with TemporaryDirectory() as directory:
        files = write_simulation(Path(directory, "timed"), simulation)
        warm_up_files = write_simulation(
            Path(directory, "warm-up"), SimulationConfig.from_preset("tiny")
        )
        with np.load(files.truth) as truth:
            hidden, behind_screen = truth["hidden"], truth["behind_screen"]
        size = f"{simulation.rows} x {simulation.columns} x {simulation.bins}"
        print(f"\nA reconstruction from {simulation.views} views of {size}")
        for runtime in RuntimeOptions("triton"), RuntimeOptions("torch"):
            kernels, tracker = select_kernels(runtime), ProgressTracker()
            if not rehearse:  # torch loads its libraries as they are first used
                _reconstruct_file(
                    warm_up_files.capture,
                    ReconstructionSettings(steps=5),
                    kernels,
                    ProgressTracker(),
                )
            start = time.perf_counter()
            scene = _reconstruct_file(files.capture, settings, kernels, tracker)
            seconds = time.perf_counter() - start
            correct_fraction = np.mean(
                abs(scene.layers.hidden - hidden)[behind_screen] < DEPTH_TOLERANCE_M
            )
            stages = ", ".join(
                f"{name} {duration:.1f}" for name, duration in tracker.stage_seconds.items()
            )
            print(
                f"{kernels.name:8}{seconds:7.1f} s ({stages})  "
                f"{correct_fraction:.1%} of depths behind the screen within {DEPTH_TOLERANCE_M} m"
            )


def _reconstruct_file(
    path: Path, settings: ReconstructionSettings, kernels: Kernels, tracker: ProgressTracker
) -> Reconstruction:
    with open_capture(path, settings) as capture:
        return reconstruct_scene(capture, settings, kernels, tracker)
