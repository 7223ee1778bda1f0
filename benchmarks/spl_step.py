"""Times one training step and the echo search, in Numba and in the torch reference.

python -m benchmarks.spl_step [CAPTURE]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import measure_median_times
from models.runtime.threads import configure_threads
from models.spl.backends.interface import Kernels
from models.spl.backends.registry import create_cpu_kernels
from models.spl.capture.reader import open_capture
from models.spl.echoes.detection import iterate_histogram_blocks
from models.spl.reconstruction import create_trainer, extract_observations
from models.spl.sensor.echo_search import FIT_COLUMN_COUNT
from models.spl.settings import ReconstructionSettings
from models.spl.simulate.screen import SimulationConfig, write_simulation

SEARCH_RAY_COUNT = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "capture", nargs="?", type=Path, help="default: a simulated half-size capture"
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    threads, settings = configure_threads(), ReconstructionSettings()
    engines = Kernels(), create_cpu_kernels()
    with tempfile.TemporaryDirectory() as directory:
        path = (
            options.capture
            or write_simulation(Path(directory), SimulationConfig.from_preset("half")).capture
        )
        with open_capture(path) as capture:
            observations = extract_observations(capture, settings, engines[1])
            trainers = {
                engine.name: create_trainer(capture, observations, settings, engine)
                for engine in engines
            }
            block = next(iterate_histogram_blocks(capture, observations.calibration, engines[1]))

    stride = max(len(block.counts) // SEARCH_RAY_COUNT - 1, 1)
    counts, exposure = (tensor[::stride].contiguous() for tensor in (block.counts, block.exposure))
    calibration, initial_fits = observations.calibration, torch.zeros(len(counts), FIT_COLUMN_COUNT)
    rays = (
        counts,
        exposure,
        initial_fits,
        calibration.responses,
        calibration.get_search_criteria(counts.shape[1]),
    )
    steps = {name: trainer.run_step for name, trainer in trainers.items()}
    searches = {engine.name: partial(engine.search_echoes, *rays) for engine in engines}
    print(f"{threads} threads\n\n| Work | torch, ms | Numba, ms | Ratio |\n|---|---|---|---|")
    for operation, seconds in (
        (
            f"Training step, {trainers['cpu'].batch_size:,} rays",
            measure_median_times(steps, options.rounds),
        ),
        (f"Echo search, {len(counts):,} rays", measure_median_times(searches, options.rounds)),
    ):
        reference, fused = 1e3 * seconds["torch"], 1e3 * seconds["cpu"]
        print(f"| {operation} | {reference:.0f} | {fused:.1f} | {reference / fused:.0f}× |")


if __name__ == "__main__":
    main()
