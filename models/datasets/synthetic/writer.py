"""Writing simulated sweeps in the SemanticKITTI layout."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from models.atomic_file import write_atomically
from models.datasets.synthetic.street import SimulatedSweep


def write_sweep(sweep: SimulatedSweep, scan_path: Path, label_path: Path) -> None:
    for path, array in ((scan_path, sweep.points), (label_path, sweep.labels)):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(array.tobytes())


def write_sequence(directory: Path, sweeps: Iterable[SimulatedSweep]) -> None:
    """Write scans, labels and sensor poses. Sensor poses need no `calib.txt`."""
    poses = []
    for number, sweep in enumerate(sweeps):
        name = f"{number:06d}"
        write_sweep(sweep, directory / f"velodyne/{name}.bin", directory / f"labels/{name}.label")
        poses.append(sweep.pose[:3].ravel())
    with write_atomically(directory / "poses.txt") as temporary_path:
        np.savetxt(temporary_path, poses, fmt="%.9g")
