"""The summary of a capture that `echosweep inspect` prints."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.archive import HDF5_MAGIC, ZIP_MAGIC, open_archive
from models.spl.capture.axis_check import AxisProfiles
from models.spl.capture.reader import Capture, open_capture


def is_capture(path: Path) -> bool:
    """Return whether `path` appears to be a capture, possibly an invalid or unconverted one."""
    with path.open("rb") as file:
        prefix = file.read(256)
        if prefix.startswith((HDF5_MAGIC, b"MATLAB", b"PQTTTR")):
            return True
        if path.name.startswith("RawDataHistogram") or path.suffix.lower() == ".sdt":
            return True
        with suppress(InputError):
            return bool({"histograms", "bin_width_s"} & {*open_archive(file).names})
        return prefix.startswith(ZIP_MAGIC) and path.suffix.lower() == ".npz"


def describe_capture(path: Path) -> dict[str, Any]:
    """Return a JSON-serialisable summary, or raise `InputError` if the capture is invalid."""
    with open_capture(path) as capture:
        count_statistics, warnings = _summarise_counts(capture)
    header, rays, valid_mask = capture.header, capture.rays, capture.valid_ray_mask
    range_bounds = (np.array([0, header.bin_count - 1]) - header.zero_bin) * header.bin_metres
    sensor_positions = header.poses[:, :3, 3]
    centre_row, centre_column = header.row_count // 2, header.column_count // 2
    lens = "per-pixel rays" if header.intrinsics is None else header.intrinsics.round(4).tolist()
    return {
        "kind": "capture",
        "format": header.format,
        "views": header.view_count,
        "query_views": len(header.query_poses),
        "rows": header.row_count,
        "columns": header.column_count,
        "bins": header.bin_count,
        "counts": header.dtype,
        "bin_width_s": header.bin_width_s,
        "bin_metres": round(header.bin_metres, 6),
        "zero_bin": header.zero_bin,
        "range_metres": [round(max(float(bound), 0.0), 3) for bound in range_bounds],
        "intrinsics": lens,
        "distortion": header.distortion.tolist(),
        "field_of_view_deg": [
            _measure_field_of_view(rays[centre_row][valid_mask[centre_row]]),
            _measure_field_of_view(rays[:, centre_column][valid_mask[:, centre_column]]),
        ],
        "baseline_metres": round(float(np.linalg.norm(np.ptp(sensor_positions, axis=0))), 3),
        "cycles": "to be estimated" if header.cycles is None else header.cycles,
        "dead_time_s": "to be estimated" if header.dead_time_s is None else header.dead_time_s,
        "response": "to be estimated" if header.response is None else "given",
        "dead_pixels": int(capture.dead_pixel_mask.sum()),
        **count_statistics,
        "warnings": [*header.warnings, *warnings],
    }


def _measure_field_of_view(rays: Array) -> float:
    """Return the angle in degrees between the outer edges of a line of pixel `rays` (N, 3)."""
    chord_lengths = np.linalg.norm(np.diff(rays, axis=0), axis=1)
    angles = np.degrees(2 * np.arcsin(np.minimum(chord_lengths / 2, 1)))
    return round(float(angles.sum() + (angles[:1].sum() + angles[-1:].sum()) / 2), 1)


def _summarise_counts(capture: Capture) -> tuple[dict[str, Any], list[str]]:
    """Return photon statistics and warnings from one pass, which also validates the counts."""
    header = capture.header
    pixel_totals = np.zeros((header.view_count, header.row_count, header.column_count), np.float32)
    profiles = AxisProfiles((header.row_count, header.column_count, header.bin_count))
    bin_totals, max_count, has_fractions = np.zeros(header.bin_count), 0.0, False
    is_float = np.dtype(header.dtype).kind == "f"
    for view, rows, counts in map(profiles.add_block, capture.iter_blocks()):
        pixel_totals[view, rows] = counts.sum(axis=-1)
        bin_totals += counts.sum(axis=(0, 1))
        max_count = max(max_count, float(counts.max()))
        has_fractions = has_fractions or (is_float and not np.array_equal(counts, counts.round()))
    warnings = profiles.list_warnings("the axis order of `histograms`")
    empty_views = np.flatnonzero(~pixel_totals.any(axis=(1, 2)))
    if len(empty_views):
        warnings.append(
            f"{len(empty_views)} views contain no photons; the first is view {empty_views[0]}"
        )
    if has_fractions:
        warnings.append("`histograms` has fractional counts: assumed to be corrected for pile-up")
    elif header.cycles is not None and max_count > header.cycles:
        warnings.append(
            f"a bin contains {max_count:g} photons, more than `cycles` ({header.cycles:g}): "
            "check `cycles` and `histograms`"
        )
    percentiles = np.percentile(pixel_totals[:, ~capture.dead_pixel_mask], [5, 50, 95])
    peak_range = (int(bin_totals.argmax()) - header.zero_bin) * header.bin_metres
    return {
        "photons_per_pixel": {
            name: round(float(value), 1)
            for name, value in zip(("low_5%", "median", "high_5%"), percentiles, strict=True)
        },
        "largest_count": max_count,
        "strongest_echo_metres": round(peak_range, 3),
    }, warnings
