"""Run the GPU tests, and then the GPU benchmarks.

    python -m benchmarks.gpu [SCAN.bin ...]

The default parts need torch, Triton, Numba, NumPy, SciPy and pytest, and no installed echosweep.
ONNX Runtime, spconv and torchsparse are included where they are installed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from models.datasets.synthetic.street import simulate_sweep

ROOT = Path(__file__).parents[2]
DEFAULT_PARTS = ("tests", "segment", "reconstruct")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scans", nargs="*", type=Path, help="KITTI scans; default: simulated")
    parser.add_argument("--only", choices=[*DEFAULT_PARTS, "http", "tiles"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the benchmarks on tiny inputs, without a GPU if there is none",
    )
    return parser.parse_args()


def run_benchmarks(parts: list[str], arguments: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    elif arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so imports follow here.
    else:
        sys.exit("torch finds no GPU, so nothing was timed")
    round_count = 1 if arguments.rehearse else arguments.rounds
    size = (4, 16) if arguments.rehearse else (64, 2048)
    scans = [np.fromfile(path, np.float32).reshape(-1, 4) for path in arguments.scans]
    scans = scans or [simulate_sweep(seed, *size).points for seed in range(8)]
    if "segment" in parts:
        from benchmarks.gpu.segmentation import benchmark_segmentation

        benchmark_segmentation(scans, round_count, arguments.rehearse)
    if "reconstruct" in parts:
        from benchmarks.gpu.reconstruction import benchmark_reconstruction

        benchmark_reconstruction(arguments.rehearse)
    if "http" in parts:
        from benchmarks.gpu.service import benchmark_service

        benchmark_service(scans, round_count)
    if "tiles" in parts:
        from benchmarks.gpu.tiles import benchmark_tiles

        benchmark_tiles(scans[0])


def main() -> None:
    arguments = parse_arguments()
    parts = [arguments.only] if arguments.only else list(DEFAULT_PARTS)
    exit_code = 0
    if "tests" in parts:
        command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", "tests/gpu", "tests/gpu"]
        exit_code = subprocess.call(command, cwd=ROOT)
    if parts != ["tests"]:
        run_benchmarks(parts, arguments)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
