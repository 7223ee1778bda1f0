"""Segmentation: formats, votes, sizes and a directory."""

import io
from pathlib import Path

import numpy as np

from benchmarks.features.harness import CLIENT, COMMAND, HTTP, MODEL, Harness
from benchmarks.reading import WRITERS
from models.array_types import Array
from models.clouds.options import INPUT_FORMATS, OUTPUT_FORMATS
from models.clouds.preprocessing.sweep import read_sweep
from models.datasets.synthetic.street import simulate_sweep

SWEEP_POINT_COUNT = 120_000
_SEED = 100
_SPACING_METRES = 200  # Adjacent streets must share no voxel.
_FILE_COUNT = 20


def time_input_formats(harness: Harness) -> None:
    for format_name in INPUT_FORMATS:
        _time_file(
            harness, f"{format_name} in", write_cloud(harness.directory / f"scan.{format_name}")
        )


def time_output_formats(harness: Harness) -> None:
    scan = write_cloud(harness.directory / "scan.bin")
    for output in OUTPUT_FORMATS:
        _time_file(harness, f"{output} out", scan, output=output)


def time_vote_counts(harness: Harness) -> None:
    scan = write_cloud(harness.directory / "scan.bin")
    for count in (1, 10):
        _time_file(harness, f"votes={count}", scan, votes=count)


def time_cloud_sizes(harness: Harness) -> None:
    for size in (1_000, 10_000, SWEEP_POINT_COUNT, 500_000, 2_000_000):
        _time_file(harness, f"{size:,} points", write_cloud(harness.directory / "sized.bin", size))


def time_directory(harness: Harness) -> None:
    (source := harness.directory / "scans").mkdir()
    scans = [write_cloud(source / f"{n}.bin", seed=_SEED + n) for n in range(_FILE_COUNT)]
    sweeps = [read_sweep(scan) for scan in scans]
    flags = ("--output", "label", "--votes", 1)
    calls = {
        MODEL: lambda: [harness.segmenter.predict(s.xyz, s.intensity, 1) for s in sweeps],
        COMMAND: lambda: harness.run_command(
            "segment", source, "-o", harness.clear_directory("labels"), *flags
        ),
        HTTP: lambda: [
            harness.send_request("POST", "/segment?output=label&votes=1", scan) for scan in scans
        ],
        CLIENT: lambda: harness.client.segment_folder(
            source, harness.clear_directory("labels"), votes=1, progress=False
        ),
    }
    harness.time_case(f"a directory of {_FILE_COUNT} sweeps", calls)


def write_cloud(path: Path, size: int = SWEEP_POINT_COUNT, seed: int = _SEED) -> Path:
    streets: list[Array] = []
    while sum(map(len, streets)) < size:
        streets.append(simulate_sweep(seed + len(streets), columns=min(size // 56, 2200)).points)
        streets[-1][:, 1] += _SPACING_METRES * (len(streets) - 1)
    points, stream = np.concatenate(streets)[:size], io.BytesIO()
    if path.suffix in (".xyz", ".txt"):
        np.savetxt(stream, points, "%.3f")
    else:
        WRITERS[path.suffix[1:]](points, stream)
    path.write_bytes(stream.getvalue())
    return path


def _time_file(
    harness: Harness, case: str, file: Path, output: str = "label", votes: int = 1
) -> None:
    """Time each interface from the input file on disk to the result file on disk."""
    sweep, output_path = read_sweep(file), harness.directory / f"result.{output}"
    route = f"/segment?format={file.suffix[1:]}&output={output}&votes={votes}"
    calls = {
        MODEL: lambda: harness.segmenter.predict(sweep.xyz, sweep.intensity, votes),
        COMMAND: lambda: harness.run_command(
            "segment", file, "-o", output_path, "--votes", votes, "--overwrite"
        ),
        HTTP: lambda: output_path.write_bytes(harness.send_request("POST", route, file)),
        CLIENT: lambda: harness.client.segment_to(file, output_path, votes=votes),
    }
    harness.time_case(case, calls)
