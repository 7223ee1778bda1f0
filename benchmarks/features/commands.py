"""Times the commands that have no HTTP route, on small inputs."""

from functools import partial

import numpy as np

from benchmarks.features.captures import simulate_capture
from benchmarks.features.clouds import write_cloud
from benchmarks.features.harness import COMMAND, Harness

_CUBE_FLAGS = "--axes rows,columns,bins --bin-width-s 7.5e-10 --fov-deg 80"
# The order matters, because later commands read the output of earlier ones.
_COMMAND_LINES = {
    "simulate street (a sweep)": "simulate street -o street.bin",
    "simulate screen (small)": "simulate screen -o simulated",
    "inspect (a sweep)": "inspect scan.bin",
    "inspect (small capture)": "inspect room/capture.npz",
    "convert (one small view)": f"convert cube.npy -o cube.npz {_CUBE_FLAGS}",
    "compare (small capture)": "compare fitted room/clean.npz",
    "voxelize (10 sweeps, 2 targets)": "voxelize drives -o targets --overwrite",
    "evaluate (5 sweeps)": "evaluate drives --split 01 --votes 1",
    "train (5 steps)": "train drives -o run --steps 5 --val none",
    "export": "export run -o model",
}


def time_commands(harness: Harness) -> None:
    if COMMAND not in harness.columns:
        return
    write_cloud(harness.directory / "scan.bin")
    (harness.directory / "room").symlink_to((capture := simulate_capture(harness, "small")).parent)
    np.save(harness.directory / "cube.npy", np.load(capture)["histograms"][0])
    harness.run_command("reconstruct", "room/capture.npz", "-o", "fitted", "--steps", 20)
    harness.run_command("simulate", "street", "-o", "drives")

    def run_with_clean_output(arguments: list[str]) -> None:
        if "-o" in arguments:
            harness.clear_directory(arguments[arguments.index("-o") + 1])
        harness.run_command(*arguments)

    for case, line in _COMMAND_LINES.items():
        harness.time_case(case, {COMMAND: partial(run_with_clean_output, line.split())})
