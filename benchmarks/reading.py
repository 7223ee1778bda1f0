"""Times each reader: relative to one vote, at the size limit, and on corrupt files.

python -m benchmarks.reading [SCAN.bin]
"""

import io
import re
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import laspy
import numpy as np
import plyfile
import pypcd4
import typer

from benchmarks.timing import measure_median_times
from models.array_types import Array
from models.clouds.io.reader import read_cloud
from models.clouds.options import CloudLimits, SensorOptions
from models.clouds.preprocessing.sweep import PreprocessedSweep, preprocess_cloud
from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.synthetic.street import simulate_sweep
from models.errors import InputError
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.segmentation.segmenter import Segmenter

FIELD_NAMES = ("x", "y", "z", "intensity")


def _write_pcd(points: Array, stream: io.BytesIO, encoding: str = "binary") -> None:
    pypcd4.PointCloud.from_xyzi_points(points).save(stream, pypcd4.Encoding(encoding))


def _write_ply(points: Array, stream: io.BytesIO) -> None:
    records = points.view([(name, "<f4") for name in FIELD_NAMES])[:, 0]
    plyfile.PlyData([plyfile.PlyElement.describe(records, "vertex")]).write(stream)


def _write_las(points: Array, stream: io.BytesIO, compress: bool = False) -> None:
    cloud = laspy.create(point_format=6)
    cloud.header.scales = np.full(3, 0.001)
    cloud.x, cloud.y, cloud.z = points[:, :3].astype(float).T
    cloud.intensity = np.rint(points[:, 3] * 65535)
    cloud.write(stream, compress)


WRITERS: dict[str, Callable[[Array, io.BytesIO], object]] = {
    "bin": lambda points, stream: stream.write(points.tobytes()),
    "npy": lambda points, stream: np.save(stream, points),
    "pcd": _write_pcd,
    "ply": _write_ply,
    "las": _write_las,
    "compressed pcd": partial(_write_pcd, encoding="binary_compressed"),
    "laz": partial(_write_las, compress=True),
    "csv": lambda points, stream: np.savetxt(stream, points, "%.3f", ","),
}


def main(
    file: Annotated[Path | None, typer.Argument(help="Default: a simulated sweep.")] = None,
    rounds: int = 9,
) -> None:
    scan = np.fromfile(file, np.float32).reshape(-1, 4) if file else simulate_sweep(0).points
    segmenter = Segmenter(STARTER_DIRECTORY)
    read = partial(_read_sweep, training_data=segmenter.manifest.data)
    files = {format_name: _encode_points(format_name, scan) for format_name in WRITERS}
    sweep = read(files["bin"])
    vote = partial(segmenter.predict, sweep.xyz, sweep.intensity, 1)
    seconds = measure_median_times(
        {"vote": vote, **{name: partial(read, data) for name, data in files.items()}}, rounds
    )
    engine = f"{segmenter.engine.name}, {segmenter.engine.precision}"
    print(f"{len(scan):,} points; one vote ({engine}) takes {1e3 * seconds['vote']:.1f} ms")

    max_copies = CloudLimits().max_points // len(scan)
    copies = (max_copies // 10, max_copies)
    sizes = " and ".join(f"{count * len(scan):,}" for count in copies)
    print(f"{'':15}{'ms':>7}{'of a vote':>11}   ns a point, at {sizes}; ms to reject")
    for format_name, data in files.items():
        seconds_per_point = []
        for count in copies:
            large = (
                data * count
                if format_name == "csv"
                else _encode_points(format_name, np.tile(scan, (count, 1)))
            )
            seconds_per_point.append(
                measure_median_times({format_name: partial(read, large)}, 2)[format_name]
                / count
                / len(scan)
            )
        corrupt_files = {
            "truncated": large[:-7],
            "false count": _falsify_count(format_name, data, len(scan)),
        }
        if format_name == "csv":  # Text declares no point count.
            corrupt_files = {"truncated": large[:-14], "too many rows": b"1,2,3\n" * 4 * 10**7}
        rejection_times = measure_median_times(
            {name: partial(_assert_rejected, body) for name, body in corrupt_files.items() if body},
            1,
        )
        print(
            f"{format_name:15}{1e3 * seconds[format_name]:7.1f}"
            f"{seconds[format_name] / seconds['vote']:11.1%}"
            f"{1e9 * seconds_per_point[0]:8.0f}{1e9 * seconds_per_point[1]:6.0f}   "
            + ", ".join(f"{name} {1e3 * elapsed:.1f}" for name, elapsed in rejection_times.items())
        )


def _encode_points(format_name: str, points: Array) -> bytes:
    stream = io.BytesIO()
    WRITERS[format_name](points, stream)
    return stream.getvalue()


def _read_sweep(data: bytes, training_data: TrainingData) -> PreprocessedSweep:
    """Parse and preprocess `data`, which is all the work that precedes the network."""
    return preprocess_cloud(read_cloud(data), SensorOptions(), training_data)


def _falsify_count(format_name: str, data: bytes, count: int) -> bytes:
    """Return `data` with 4e9 points declared in its header, or empty bytes if it has no header."""
    if format_name in ("las", "laz"):
        return data[:247] + struct.pack("<Q", 4 * 10**9) + data[255:]
    if format_name == "npy":  # The header length must not change.
        return data.replace(b"%-19s" % (b"(%d, 4), }" % count), b"(4000000000, 4), } ", 1)
    falsified = re.sub(rb"(WIDTH|POINTS|vertex) %d" % count, rb"\1 4000000000", data)
    return falsified if falsified != data else b""


def _assert_rejected(data: bytes) -> None:
    try:
        read_cloud(data)
    except InputError:
        return
    raise AssertionError("read_cloud accepted a corrupt file")


if __name__ == "__main__":
    typer.run(main)
