"""Renders a finished reconstruction from new poses, using only its result files."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.atomic_file import write_atomically
from models.errors import InputError, LimitError
from models.runtime.options import RuntimeOptions
from models.runtime.threads import configure_threads
from models.spl.backends.registry import select_kernels
from models.spl.capture.archive import translate_read_errors
from models.spl.capture.blocks import Block
from models.spl.capture.header import DEFAULT_LIMITS, MAX_VIEWS, SPEED_OF_LIGHT, check_rigid_poses
from models.spl.capture.reader import normalise_poses
from models.spl.capture.writer import write_capture
from models.spl.intensity import compute_world_points, interpolate_intensity
from models.spl.job import ProgressCallback, ignore_progress
from models.spl.layers import render_layers
from models.spl.results import FORMAT_VERSION, list_empty_view_warnings, read_field
from models.spl.settings import ReconstructionSettings

TRANSIENT_BLOCK_BINS = 2**21


def render_views(
    result_directory: Path,
    poses: Array,
    depth_path: Path,
    transients_path: Path | None = None,
    *,
    convention: ReconstructionSettings = ReconstructionSettings(),
    runtime: RuntimeOptions = RuntimeOptions(),
    max_rays: int = DEFAULT_LIMITS.max_rays,
    report_progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write the layers seen from `poses` (Q, 4, 4) to `depth_path`, and return any warnings.

    `convention` provides `pose_axes` and `invert_poses`. If `transients_path` is set, the expected
    histograms are written there as a capture.
    """
    result = _read_result_arrays(result_directory / "depth.npz")
    rays, has_intensity = result["rays"], "hidden_intensity" in result
    _check_poses(poses, rays[..., 0].size, max_rays)
    poses = normalise_poses(poses, convention)
    if transients_path and not has_intensity:
        raise InputError(
            f"{result_directory} has no intensities, which transients require: it is from an "
            "earlier release, so reconstruct the capture again"
        )
    sensor = _read_sensor(result_directory / "report.json") if transients_path else {}
    field, occupancy = read_field(result_directory / "field.safetensors")

    configure_threads(runtime.threads)
    kernels = select_kernels(runtime)
    occupancy = replace(occupancy, cells=occupancy.cells.to(kernels.device))
    # depth.npz stores (0, 0, 1) for a pixel without a direction.
    invalid_mask = (rays == (0, 0, 1)).all(-1) & np.isnan(result["foreground"]).all(0)
    valid_rays = np.where(invalid_mask[..., None], np.nan, rays)
    layers = render_layers(
        field.to(kernels.device), occupancy, poses, valid_rays, kernels, report_progress
    )
    arrays: dict[str, Any] = vars(layers).copy()
    arrays.update(poses=poses, rays=rays, format_version=FORMAT_VERSION)
    captured_foreground = result["foreground"][: len(result["echo_state"])]
    warnings = list_empty_view_warnings(layers.foreground, captured_foreground, "poses")
    if has_intensity:
        arrays |= _transfer_intensities(result, arrays)
    else:
        warnings.append("the result is from an earlier release, so it has no intensities")
    if transients_path:
        _write_transients(transients_path, arrays, sensor)
    with write_atomically(depth_path) as temporary_path:
        np.savez(temporary_path, **arrays)
    return warnings


def _check_poses(poses: Array, pixel_count: int, max_rays: int) -> None:
    if poses.ndim != 3 or poses.shape[1:] != (4, 4) or not len(poses):
        raise InputError(f"`poses` has shape {poses.shape}: it must be (views, 4, 4)")
    max_pose_count = min(MAX_VIEWS, max_rays // pixel_count)
    if len(poses) > max_pose_count:
        raise LimitError(
            f"`poses` has {len(poses):,} poses and the limit is {max_pose_count:,} at "
            f"{pixel_count:,} pixels per view: render fewer poses at a time"
        )
    check_rigid_poses(poses, "poses")


def _read_result_arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise InputError(f"{path} does not exist: specify the output directory of `reconstruct`")
    with translate_read_errors(str(path)), path.open("rb") as file:
        arrays = dict(np.load(file))
    for name in ("foreground", "hidden", "echo_state", "poses", "rays"):
        if name not in arrays:
            raise InputError(
                f"{path} has no `{name}`: specify the output directory of `reconstruct`"
            )
    return arrays


def _transfer_intensities(result: dict[str, Array], arrays: dict[str, Any]) -> dict[str, Array]:
    """Interpolate the intensities of the captured views of `result` at the surfaces of `arrays`."""
    captured, rays = slice(len(result["echo_state"])), result["rays"]
    images = {"screen_transmittance": result["screen_transmittance"]}
    for layer, name in (("foreground", "foreground_intensity"), ("hidden", "hidden_intensity")):
        surface_mask = np.isfinite(arrays[layer])
        images[name] = np.full(surface_mask.shape, np.nan, np.float32)
        images[name][surface_mask] = interpolate_intensity(
            result[name][captured],
            result[layer][captured],
            result["poses"][captured],
            rays,
            compute_world_points(arrays[layer], arrays["poses"], rays, surface_mask),
        )
    return images


def _read_sensor(path: Path) -> dict[str, Any]:
    """Return the timing and the responses of report.json, in the bins that the fit used."""
    with translate_read_errors(str(path)):
        report = json.loads(path.read_bytes())
        capture, calibration = report["capture"], report["calibration"]
        bin_width_s = calibration["response_bin_width_s"]
        merge_factor = round(bin_width_s * SPEED_OF_LIGHT / 2 / capture["bin_metres"])
        return {
            "bin_width_s": bin_width_s,
            "zero_bin": (capture["zero_bin"] - (merge_factor - 1) / 2) / merge_factor,
            "bin_count": capture["bins"] // merge_factor,
            "response_zero_index": calibration["response_zero_index"],
            "visible_response": np.array(calibration["visible_response"]),
            "hidden_response": np.array(calibration["hidden_response"]),
        }


def _write_transients(path: Path, arrays: dict[str, Any], sensor: dict[str, Any]) -> None:
    """Write the expected signal photons of each pixel and bin, without background or pile-up."""
    foreground, hidden = arrays["foreground"], arrays["hidden"]
    view_count, row_count, column_count = foreground.shape
    bin_count, bin_metres = sensor["bin_count"], sensor["bin_width_s"] * SPEED_OF_LIGHT / 2
    transmittance = np.nan_to_num(arrays["screen_transmittance"], nan=1.0)
    occluded_intensity = np.where(hidden > foreground, arrays["hidden_intensity"], 0)
    echoes = (
        (foreground, arrays["foreground_intensity"], sensor["visible_response"]),
        (hidden, occluded_intensity * transmittance, sensor["hidden_response"]),
    )

    def iter_blocks() -> Iterator[Block]:
        block_height = max(1, TRANSIENT_BLOCK_BINS // (column_count * bin_count))
        for view in range(view_count):
            for first_row in range(0, row_count, block_height):
                rows = slice(first_row, min(first_row + block_height, row_count))
                counts = np.zeros((rows.stop - first_row, column_count, bin_count), np.float32)
                for depth, intensity, response in echoes:
                    ranges = depth[view, rows, :, None]
                    offsets = np.arange(bin_count) - sensor["zero_bin"] - ranges / bin_metres
                    taps = np.arange(len(response)) - sensor["response_zero_index"]
                    amplitudes = intensity[view, rows, :, None] / ranges**2
                    counts += np.nan_to_num(amplitudes * np.interp(offsets, taps, response, 0, 0))
                yield view, rows, np.maximum(counts, 0)

    metadata = {name: sensor[name] for name in ("bin_width_s", "zero_bin")}
    metadata |= {"poses": arrays["poses"], "rays": arrays["rays"]}
    shape = view_count, row_count, column_count, bin_count
    write_capture(path, metadata, shape, np.dtype(np.float32), iter_blocks())
