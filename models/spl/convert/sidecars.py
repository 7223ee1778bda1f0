"""Readers for sidecar files: lens calibration, poses, range offsets and the impulse response."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from models.array_types import Array
from models.errors import InputError, LimitError
from models.spl.capture.archive import check_numeric_dtype
from models.spl.capture.header import MAX_BINS, MAX_VIEWS
from models.spl.capture.rays import build_camera_matrix
from models.spl.convert.sources import open_array_file
from models.tabular.numeric_table import NumericTable, open_numeric_table

MAX_TEXT_BYTES = 16 * 2**20
MAX_RESPONSE_SAMPLES = 2**20
DEAD_PIXEL_OFFSET_METRES = 10.0  # The ADS6311 marks a dead pixel with at least this offset.
_SECONDS_PER_UNIT = {"ps": 1e-12, "ns": 1e-9, "us": 1e-6, "s": 1.0}
_TIME_COLUMN = re.compile(r"(?:t|time)(ps|ns|us|s)")
_INTRINSIC_KEYS = ("fx", "fy", "cx", "cy")
_DISTORTION_KEYS = ("k1", "k2", "p1", "p2", "k3")


@dataclass(frozen=True)
class PoseList:
    """The contents of a pose file."""

    matrices: Array  # (N, 4, 4)
    stems: list[str] | None = None  # The histogram file of each pose, if the file names them.


def read_lens(path: Path, block_name: str | None) -> dict[str, Array]:
    """Read `intrinsics` and `distortion` from the YAML mapping that has fx, fy, cx and cy.

    `block_name` selects the mapping. It is optional if all such mappings are equal.
    """
    try:
        # BaseLoader keeps scalars as strings, as YAML 1.1 parses 1e-3 as a string and 010 as 8.
        # OpenCV writes a directive that is not valid YAML.
        document = yaml.load(_read_text(path).removeprefix("%YAML:1.0"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    lenses = {
        name: _parse_lens_block(path, name, block) for name, block in _find_lens_blocks(document)
    }
    if not lenses:
        raise InputError(f"{path} has no block with fx, fy, cx and cy")
    if block_name is None and len(set(lenses.values())) == 1:
        block_name = next(iter(lenses))
    if block_name not in lenses:
        listing = "; ".join(f"{name!a} with fx {values[0]:g}" for name, values in lenses.items())
        raise InputError(f"{path} defines these lenses: {listing}. Select one with --lens")
    values = lenses[block_name]
    distortion = values[4:] if values[-1] else values[4:-1]  # Omit k3 if it is 0.
    return {"intrinsics": build_camera_matrix(*values[:4]), "distortion": np.array(distortion)}


def _find_lens_blocks(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each mapping that has the key fx, with the shortest name that identifies it."""
    matches, visited_ids = [], set()
    queue: list[tuple[tuple[str, ...], Any]] = [((), document)]
    for key_path, node in queue:
        # YAML aliases can repeat a mapping without bound.
        if not isinstance(node, dict) or id(node) in visited_ids:
            continue
        visited_ids.add(id(node))
        block = {str(key).strip().lower(): value for key, value in node.items()}
        if "fx" in block:
            matches.append((key_path, block))
        else:
            queue += [((*key_path, str(key)), value) for key, value in node.items()]
    for key_path, block in matches:
        unique_keys = [key for key in key_path if sum(key in other for other, _ in matches) == 1]
        yield ".".join(unique_keys[:1] or key_path), block


def _parse_lens_block(path: Path, name: str, block: dict[str, Any]) -> tuple[float, ...]:
    """Return (fx, fy, cx, cy, k1, k2, p1, p2, k3). Distortion coefficients default to 0."""
    values = []
    for key in (*_INTRINSIC_KEYS, *_DISTORTION_KEYS):
        text: Any = block.get(key, "0" if key in _DISTORTION_KEYS else None)
        try:
            values.append(float(text))
        except (TypeError, ValueError):
            actual = f"{text!a:.40}" if isinstance(text, str) else "missing"
            raise InputError(
                f"{path}: {key} of block {name!a} is {actual}: provide a number, with a point as "
                "the decimal separator"
            ) from None
    if unsupported_keys := [key for key in block if re.match("dist|k[4-6]$", key)]:
        raise InputError(
            f"{path}: {unsupported_keys[0]!a} is not supported: provide only k1, k2, p1, p2 and k3"
        )
    return tuple(values)


def read_poses(path: Path) -> PoseList:
    """Read poses from JSON with `frames`, from `.npy`, or from text of 3 × 4 or 4 × 4 matrices."""
    if path.suffix.lower() == ".npy":
        return PoseList(stack_poses(_read_npy(path, 16 * MAX_VIEWS)))
    if path.suffix.lower() == ".json":
        return parse_pose_frames(path, read_json(path))
    with open_numeric_table(path, lambda value_count: value_count in (4, 12, 16)) as table:
        values = table.read_numbers(4 * MAX_VIEWS + 4)
    if table.column_count == 4 and len(values) % 4:
        raise InputError(f"{path} has {len(values)} rows of four values: each pose requires four")
    return PoseList(stack_poses(values.reshape(-1, 3 if table.column_count == 12 else 4, 4)))


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    """Parse the JSON file `path`, or raise `InputError`."""
    try:
        return json.loads(_read_text(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def parse_pose_frames(path: Path, document: Any) -> PoseList:
    """Return the `transform_matrix` of each frame of `document`, which was read from `path`."""
    frames = document.get("frames") if isinstance(document, dict) else document
    if not isinstance(frames, list) or not frames:
        raise InputError(
            f"{path} has no `frames`: provide a list of objects with a `transform_matrix`"
        )
    matrices, stems = [], []
    for index, frame in enumerate(frames):
        try:
            matrix = np.array(frame["transform_matrix"], np.float64)
            matrices.append(stack_poses(matrix.reshape(1, -1, 4)).reshape(4, 4))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"{path}: frames[{index}] requires a `transform_matrix` of 4 × 4 numbers"
            ) from None
        if "file_path" in frame:
            stems.append(normalise_stem(str(frame["file_path"]).strip()))
    return PoseList(np.array(matrices), stems if len(stems) == len(frames) else None)


def normalise_stem(file_path: str) -> str:
    """Return the lower-case name in a POSIX or Windows `file_path`, without its extension."""
    return re.sub(r"\.[a-z][a-z0-9]{1,3}$", "", PureWindowsPath(file_path).name.lower())


def stack_poses(values: Array) -> Array:
    """Convert one matrix, (N, 3, 4) or MATLAB's (4, 4, N) to the shape (N, 4, 4).

    Other shapes are returned unchanged, for header validation to reject.
    """
    values = values[None] if values.ndim == 2 else values
    if values.ndim != 3:
        return values
    last_row = np.array([0, 0, 0, 1])
    is_stacked = values.shape[1:] == (4, 4) and np.allclose(values[:, 3], last_row, atol=1e-4)
    if not is_stacked and values.shape[:2] == (4, 4):
        transposed = np.moveaxis(values, 2, 0)
        if np.allclose(transposed[:, 3], last_row, atol=1e-4):
            return transposed
    if values.shape[1:] == (3, 4):
        return np.concatenate([values, np.tile(last_row, (len(values), 1, 1))], axis=1)
    return values


def read_range_offset(path: Path, row_count: int, column_count: int) -> Array:
    """Read offsets (H, W) in metres from an image or a row-major list. Dead pixels become NaN."""
    pixel_count = row_count * column_count
    if path.suffix.lower() == ".npy":
        values = _read_npy(path, pixel_count)
    else:
        line_lengths = 1, column_count, pixel_count
        with open_numeric_table(path, lambda value_count: value_count in line_lengths) as table:
            values = table.read_numbers(pixel_count // table.column_count + 1)
    has_wrong_width = values.squeeze().ndim > 1 and values.shape[-1] != column_count
    if values.size != pixel_count or has_wrong_width:
        actual = "more" if values.size > pixel_count else f"shape {values.shape}"
        raise InputError(
            f"{path}: {row_count} × {column_count} pixels require {pixel_count:,} offsets, but "
            f"the file has {actual}"
        )
    offsets = np.where(values >= DEAD_PIXEL_OFFSET_METRES, np.nan, values)
    return offsets.reshape(row_count, column_count)


def read_rays(path: Path, row_count: int, column_count: int) -> Array:
    """Read the direction of each pixel from an `.npy` array of shape (H, W, 3)."""
    return _read_npy(path, 3 * row_count * column_count)


def read_response(path: Path, bin_width_s: float) -> Array:
    """Read an impulse response, sampled at `bin_width_s`.

    The file has either one value per bin, or time and amplitude columns, which are rebinned.
    """
    if path.suffix.lower() == ".npy":
        return _read_npy(path, MAX_BINS)
    with open_numeric_table(path, lambda value_count: value_count <= 8) as table:
        time_column, seconds_per_unit, amplitude_column = (
            _find_response_columns(table) if table.column_count > 1 else (0, 0.0, 0)
        )
        values = table.read_numbers(MAX_RESPONSE_SAMPLES + 1, (time_column, amplitude_column))
    if len(values) > MAX_RESPONSE_SAMPLES:
        raise LimitError(
            f"{path} has more than {MAX_RESPONSE_SAMPLES:,} rows: crop it to the pulse"
        )
    if table.column_count == 1:
        if any(_TIME_COLUMN.fullmatch(_normalise_column_name(name)) for name in table.header):
            raise InputError(
                f"{path} has a time column, but its first data row has no amplitude: provide both "
                "values in every row"
            )
        return values[:, 0]
    positions = values[:, time_column] * seconds_per_unit / bin_width_s
    order = np.argsort(positions)
    positions, amplitudes = positions[order], values[order, amplitude_column]
    is_finite = np.isfinite([positions, amplitudes]).all()
    if not (is_finite and len(amplitudes) > 2 and amplitudes.max() > 0):
        raise InputError(f"{path} must contain a positive pulse of at least three finite samples")
    if np.diff(positions).min() <= 0 or np.ptp(positions) > MAX_BINS:
        raise InputError(
            f"{path} has duplicate times, or spans over {MAX_BINS:,} bins: check the time column "
            "and its unit"
        )
    return _rebin_response(positions, amplitudes)


def _find_response_columns(table: NumericTable) -> tuple[int, float, int]:
    """Return the time column's index, its unit in seconds, and the amplitude column's index."""
    # The header of a data frame may omit the name of its index column.
    names = ["index"] * (len(table.header) == table.column_count - 1) + table.header
    names = [_normalise_column_name(name) for name in names[: table.column_count]]
    time_columns = [
        (index, _SECONDS_PER_UNIT[match[1]])
        for index, name in enumerate(names)
        if (match := _TIME_COLUMN.fullmatch(name))
    ]
    amplitude_columns = [
        index for index, name in enumerate(names) if name in ("irf", "response", "counts")
    ]
    if len(names) != table.column_count or len(time_columns) != 1 or len(amplitude_columns) != 1:
        raise InputError(
            f"{table.name} requires a header directly above the data that names the time with its "
            "unit and the amplitude, such as `t_ps,irf`; or provide one column with a value per bin"
        )
    return *time_columns[0], amplitude_columns[0]


def _normalise_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower().replace("µ", "u"))


def _rebin_response(positions: Array, amplitudes: Array) -> Array:
    """Integrate `amplitudes` at `positions` (in bins) over unit bins, and normalise the sum to 1.

    Samples beyond the first non-positive value on either side of the peak are discarded as noise.
    """
    peak_index = int(amplitudes.argmax())
    non_positive = np.flatnonzero(amplitudes <= 0)
    start = int(non_positive[non_positive < peak_index].max(initial=-1)) + 1
    stop = int(non_positive[non_positive > peak_index].min(initial=len(amplitudes)))
    padded = np.pad(positions, 1, "reflect", reflect_type="odd")
    sample_edges = ((padded[1:] + padded[:-1]) / 2 - positions[peak_index])[start : stop + 1]
    cumulative = np.concatenate([[0], np.cumsum(amplitudes[start:stop] * np.diff(sample_edges))])
    bin_edges = np.arange(math.floor(sample_edges[0]) - 1, math.ceil(sample_edges[-1]) + 1) + 0.5
    return np.asarray(np.diff(np.interp(bin_edges, sample_edges, cumulative)) / cumulative[-1])


def _read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    if (file_size := path.stat().st_size) > max_bytes:
        raise LimitError(
            f"{path} has {file_size:,} bytes and the limit is {max_bytes:,}: check the path"
        )
    text = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path} is binary or UTF-16: save it as UTF-8")
    return text


def _read_npy(path: Path, max_size: int) -> Array:
    with open_array_file(path) as archive:
        if archive.format != "npy":
            raise InputError(f"the format is {archive.format}, not .npy: save it with numpy.save")
        array = archive.open_array("histograms")
        check_numeric_dtype(array, path.name)
        if math.prod(array.shape) > max_size:
            raise InputError(
                f"shape {array.logical_shape} is too large: the limit is {max_size:,} values"
            )
        return array.read_all().astype(np.float64)
