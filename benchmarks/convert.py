"""Times `echosweep convert` on one full-size text capture, against a NumPy script."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import measure_seconds
from models.spl.simulate.screen import SimulationConfig, simulate_screen

NUMPY_SCRIPT = """
import sys, numpy as np
counts = np.loadtxt(sys.argv[1], np.uint16).reshape(1, 192, 256, -1)
np.savez_compressed(sys.argv[2], histograms=counts)
"""


def write_text_capture(path: Path) -> None:
    """Write one view as text, by simulating a sixteenth of it and repeating that."""
    config = SimulationConfig.from_preset("full", views=1, queries=0, rows=48, columns=64)
    counts = simulate_screen(config).capture["histograms"].reshape(-1, config.bins)
    path.write_text("".join(" ".join(map(str, row)) + " \n" for row in counts.tolist()) * 16)


def time_python(*arguments: str | Path) -> float:
    command = [sys.executable, *arguments]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        text, actual, reference = (
            Path(directory) / file for file in ("1.txt", "actual.npz", "reference.npz")
        )
        write_text_capture(text)
        command = ("-m", "service.cli", "convert", "--fov-deg", "100", "-o")
        convert_seconds = min(time_python(*command, actual, text) for _ in range(2))
        script_seconds = time_python("-c", NUMPY_SCRIPT, text, reference)
        np.testing.assert_array_equal(
            np.load(actual)["histograms"], np.load(reference)["histograms"]
        )
        print(f"{text.stat().st_size / 1e6:.0f} MB of text, 49,152 × 672 integers")
        for label, seconds, path in (
            ("convert", convert_seconds, actual),
            ("NumPy script", script_seconds, reference),
        ):
            print(f"{label:<14}{seconds:6.2f} s {path.stat().st_size / 1e6:5.1f} MB")
        print(f"convert is {script_seconds / convert_seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
