"""How often `up=auto` and `units=auto` recover a random rotation and unit, and their time.

    python -m benchmarks.orientation [--trials N] DATASET ...

Each DATASET has SemanticKITTI's layout, with scans in metres and z up.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from models.array_types import Array
from models.clouds.preprocessing.frame import CANDIDATE_UNITS as UNITS
from models.clouds.preprocessing.frame import DEFAULT_ORIENTATION as DEFAULT
from models.geometry.orientation.estimator import estimate_orientation

MAX_ERROR_DEG = 10


def select_sixteen_beams(xyz: Array, rng: np.random.Generator) -> Array:
    elevation_deg = np.degrees(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))
    return xyz.compress((elevation_deg / 1.7 + rng.random()) % 1 < 0.25, axis=0)


def select_narrow_view(xyz: Array, rng: np.random.Generator) -> Array:
    azimuth_deg = np.degrees(np.arctan2(xyz[:, 1], xyz[:, 0]))
    heading_deg = rng.choice(azimuth_deg)
    return xyz.compress((azimuth_deg - heading_deg + 35) % 360 < 70, axis=0)


VARIANTS: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "whole": lambda xyz, rng: xyz,
    "16 beams": select_sixteen_beams,
    "70 degrees": select_narrow_view,
}


def run_trial(xyz: Array, rng: np.random.Generator) -> dict[str, float]:
    """Estimate `xyz` as it is, and again with a random rotation, origin and unit."""
    start = time.process_time()
    level = estimate_orientation(xyz, UNITS, DEFAULT)
    level_ms = 1e3 * (time.process_time() - start)
    rotation, unit = Rotation.random(rng=rng).as_matrix(), str(rng.choice(list(UNITS)))
    moved = (np.einsum("ik,nk->ni", rotation, xyz) + rng.normal(0, 100, 3)) / UNITS[unit]
    start = time.process_time()
    estimate = estimate_orientation(moved, UNITS, DEFAULT)
    return {
        "rotated ms": 1e3 * (time.process_time() - start),
        "level ms": level_ms,
        "level kept": level[:2] == DEFAULT[:2],
        "unit right": estimate.unit == unit,
        "up right": rotation[:, 2] @ estimate.up > np.cos(np.radians(MAX_ERROR_DEG)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=50)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    for dataset in arguments.datasets:
        paths = sorted(dataset.glob("sequences/*/velodyne/*.bin"))
        for name, select_points in VARIANTS.items():
            results = defaultdict(list)
            for index in np.linspace(0, len(paths) - 1, arguments.trials).round().astype(int):
                xyz = np.fromfile(paths[index], np.float32).reshape(-1, 4)[:, :3]
                for key, value in run_trial(select_points(xyz, rng), rng).items():
                    results[key].append(value)
            summary = (
                f"{key} {np.median(values):.1f}" if "ms" in key else f"{key} {np.mean(values):.0%}"
                for key, values in results.items()
            )
            print(f"{dataset.name}, {name}:", ", ".join(summary))


if __name__ == "__main__":
    main()
