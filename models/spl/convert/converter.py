"""Converts histogram files, time tags and published scenes to a capture."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.errors import InputError, LimitError
from models.spl.capture.axis_check import AxisProfiles
from models.spl.capture.blocks import Block
from models.spl.capture.header import DEFAULT_LIMITS, MAX_BINS, CaptureHeader, read_histogram_shape
from models.spl.capture.reader import Capture, check_counts
from models.spl.capture.writer import check_capture_suffix, write_capture
from models.spl.convert import ads6311, metadata, sidecars
from models.spl.convert.base import Binning, HistogramSource
from models.spl.convert.discovery import detect_input_format, list_histogram_files, match_poses
from models.spl.convert.json_scenes import open_json_scene
from models.spl.convert.options import ConversionOptions
from models.spl.convert.sources import TextSource, open_array_source
from models.spl.convert.tcspc import PtuSource, SdtSource
from models.spl.job import ProgressCountCallback, ignore_progress
from models.spl.settings import CaptureLimits

COUNT_DTYPES = tuple(np.dtype(name) for name in ("uint16", "uint32", "float32"))


@dataclass(frozen=True)
class ConversionResult:
    """The summary of a completed conversion."""

    header: CaptureHeader
    files: list[Path]  # The histogram files, in view order.
    warnings: list[str]  # The sidecar files read, the values assumed and the inputs skipped.


class _LossyCastError(Exception):
    """The output dtype cannot represent a count exactly."""


def convert_capture(
    inputs: Sequence[Path],
    output_path: Path,
    options: ConversionOptions = ConversionOptions(),
    limits: CaptureLimits = DEFAULT_LIMITS,
    report_progress: ProgressCountCallback = ignore_progress,
) -> ConversionResult:
    """Convert the files or directories `inputs` to one capture at `output_path`.

    All metadata is validated before the counts are read. A failure does not modify `output_path`.
    """
    check_capture_suffix(output_path)
    sidecar_paths = [value for value in vars(options).values() if isinstance(value, Path)]
    files = list_histogram_files(inputs, sidecar_paths)
    warnings: list[str] = []
    is_text = detect_input_format(files[0]) == "text"
    if is_text:
        options = ads6311.apply_defaults(options, files, warnings)
    sources, poses = _open_sources(files, all(map(Path.is_dir, inputs)), options, warnings)
    input_paths = [*files, *(path for source in sources for path in source.view_paths)]
    if output_path.exists() and any(output_path.samefile(path) for path in input_paths):
        raise InputError(f"{output_path} is an input: choose a different output path")
    binning = _resolve_binning(sources, options)
    shape = (sum(source.shape[0] for source in sources), *sources[0].shape[1:3], binning.bin_count)
    shape = read_histogram_shape(metadata.create_metadata_archive({}, shape), limits)

    arrays = metadata.collect_metadata(sources, shape, options, warnings)
    if poses is not None:
        arrays["poses"] = poses
    if is_text and not options.response:
        bin_width_s = metadata.get_bin_width(arrays)
        arrays |= ads6311.find_compatible_response(sources[0], bin_width_s, warnings)
    arrays = metadata.convert_timing(arrays, binning, warnings)
    header = metadata.validate_metadata(arrays, shape, limits).header
    arrays = metadata.convert_pose_convention(arrays, header, options, sources[0].pose_axes)
    capture = metadata.validate_metadata(arrays, shape, limits)

    # Integer counts are often stored as float64. Trying the narrowest dtype first avoids a
    # separate pass to find their range.
    for dtype in COUNT_DTYPES:
        with suppress(_LossyCastError):
            profiles = AxisProfiles(shape[1:])
            blocks = _iter_cast_blocks(sources, binning, capture, dtype, report_progress)
            write_capture(output_path, arrays, shape, dtype, map(profiles.add_block, blocks))
            break
    if dtype.kind == "f":
        warnings.append("some counts are fractional: assumed to be corrected for pile-up")
    warnings += profiles.list_warnings("--axes" if options.axes else "the input's layout")
    header = replace(capture.header, dtype=dtype.name)
    return ConversionResult(
        header, [source.path for source in sources], [*warnings, *header.warnings]
    )


def _open_sources(
    files: list[Path], from_directory: bool, options: ConversionOptions, warnings: list[str]
) -> tuple[list[HistogramSource], Array | None]:
    """Return the sources in view order, and their poses if `options.poses` is set."""
    pose_list = sidecars.read_poses(options.poses) if options.poses else None
    poses = pose_list.matrices if pose_list else None
    sources = [_open_source(files[0], options)] if len(files) == 1 else []
    # The views within one file have no names, so their poses are matched by index.
    if pose_list and options.poses and not (sources and sources[0].shape[0] > 1):
        selected_files, poses = match_poses(files, pose_list, options.poses, from_directory)
        if skipped_count := len(files) - len(selected_files):
            warnings.append(f"skipped {skipped_count} files that {options.poses} does not name")
        files = selected_files
    sources = sources or [_open_source(path, options) for path in files]
    warnings += dict.fromkeys(warning for source in sources for warning in source.warnings)
    return sources, poses


def _open_source(path: Path, options: ConversionOptions) -> HistogramSource:
    match detect_input_format(path):
        case "array":
            return open_array_source(path, options)
        case "ptu":
            return PtuSource(path, options.channel)
        case "sdt":
            return SdtSource(path, options.channel)
        case "json":
            return open_json_scene(path, options)
        case "text":
            return TextSource(path, options.rows, options.columns)


def _resolve_binning(sources: list[HistogramSource], options: ConversionOptions) -> Binning:
    """Check that `sources` have the same view shape, and return the binning for `options`."""
    first, is_open_ended = sources[0], all(source.is_open_ended for source in sources)
    compared_axes = slice(1, 3 if is_open_ended else 4)
    for source in sources:
        if source.shape[compared_axes] != first.shape[compared_axes]:
            raise InputError(
                f"{source.path} has (rows, columns, bins) of {source.shape[1:]} and {first.path} "
                f"has {first.shape[1:]}: all views must have the same shape"
            )
    bin_count = max(source.shape[3] for source in sources)
    if bin_count == 0:
        raise InputError(f"{first.path} contains no photons")
    start, stop = map(int, options.bin_range or (0, bin_count))
    if start >= bin_count or (stop > bin_count and not is_open_ended):
        raise InputError(f"--bin-range is {start},{stop}, but the input has {bin_count:,} bins")
    binning = Binning(start, stop, options.merge_bins)
    if binning.bin_count > MAX_BINS:
        raise LimitError(
            f"{first.path} yields {binning.bin_count:,} bins per pixel and the limit is "
            f"{MAX_BINS:,}: reduce them with --bin-range or --merge-bins"
        )
    return binning


def _iter_cast_blocks(
    sources: list[HistogramSource],
    binning: Binning,
    capture: Capture,
    dtype: np.dtype[Any],
    report_progress: ProgressCountCallback,
) -> Iterator[Block]:
    """Yield the validated counts of all `sources` as `dtype`, or raise `_LossyCastError`."""
    header, view_offset = capture.header, 0
    for source in sources:
        for view, rows, counts in source.iter_blocks(binning):
            if counts.dtype.kind != "u":
                # Input files often fill dead pixels with NaN or -1.
                if (dead_mask := capture.dead_pixel_mask[rows]).any():
                    counts = np.where(dead_mask[..., None] & ~(counts >= 0), 0, counts)
                check_counts((view, rows, counts), str(source.path))
            with np.errstate(invalid="ignore"):
                cast_counts = counts.astype(dtype, copy=False)
            may_be_lossy = dtype.kind == "u" and cast_counts is not counts
            if may_be_lossy and not np.array_equal(cast_counts, counts):
                raise _LossyCastError
            report_progress(view_offset + view + rows.stop / header.row_count, header.view_count)
            yield view_offset + view, rows, cast_counts
        view_offset += source.shape[0]
