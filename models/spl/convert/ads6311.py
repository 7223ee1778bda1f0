"""Default timing and sidecar files for the text output of the Adaps ADS6311."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.spl.convert import sidecars
from models.spl.convert.base import Binning, HistogramSource
from models.spl.convert.discovery import find_pose_file, find_sidecar
from models.spl.convert.options import ConversionOptions

ADS6311_BIN_WIDTH_S, ADS6311_ZERO_BIN = 7.5e-10, 17.0
MIN_MEASURABLE_PEAK_COUNT = 20  # The peak photon count needed to measure an echo's width.
ECHO_WIDTH_SAMPLE_SIZE = 1000


def apply_defaults(
    options: ConversionOptions, files: list[Path], warnings: list[str]
) -> ConversionOptions:
    """Fill unset `options` with discovered sidecar files and the ADS6311's timing."""
    defaults: dict[str, Any] = {}
    if options.config is None and not (options.intrinsics or options.fov_deg or options.rays):
        defaults["config"] = find_sidecar(files[0], "config.yaml")
    if options.offset is None:
        defaults["offset"] = find_sidecar(files[0], "offset.txt")
    if options.poses is None:
        defaults["poses"] = find_pose_file(files)
    warnings += [f"read {path}" for path in defaults.values() if path]
    if options.bin_width_s is None:
        defaults["bin_width_s"] = ADS6311_BIN_WIDTH_S
        warnings.append(f"assumed the ADS6311's --bin-width-s {ADS6311_BIN_WIDTH_S:g}")
    if options.zero_bin is None:
        defaults["zero_bin"] = ADS6311_ZERO_BIN
        warnings.append(f"assumed the ADS6311's --zero-bin {ADS6311_ZERO_BIN:g}")
    return replace(options, **defaults)


def find_compatible_response(
    source: HistogramSource, bin_width_s: float, warnings: list[str]
) -> dict[str, Array]:
    """Return {"response": ...} from IRF_global.csv, if it exists and matches the echo width.

    A published response can be much narrower than the actual pulse, and would split each echo.
    """
    path = find_sidecar(source.path, "IRF_global.csv")
    if path is None:
        return {}
    response = sidecars.read_response(path, bin_width_s)
    response_width = int(_measure_fwhm(response[None])[0])
    echo_width = _estimate_echo_width(source)
    if echo_width is not None and echo_width > 1.5 * response_width + 1:
        warnings.append(
            f"ignored {path}: its pulse is {response_width} bins wide and the echoes are "
            f"{echo_width:g}, so the response will be estimated (--response overrides this)"
        )
        return {}
    warnings.append(f"read {path}")
    return {"response": response}


def _estimate_echo_width(source: HistogramSource) -> float | None:
    """Return the median echo width in bins, or None if `source` has no measurable echo."""
    peaks, widths = np.empty(0), np.empty(0)
    for _, _, block in source.iter_blocks(Binning(0, source.shape[3])):
        counts = block.reshape(-1, block.shape[-1])
        signals = counts - np.median(counts[:, ::8], axis=1, keepdims=True)
        signals = signals[signals.max(axis=1) >= MIN_MEASURABLE_PEAK_COUNT]
        peaks = np.append(peaks, signals.max(axis=1))
        widths = np.append(widths, _measure_fwhm(signals))
        if len(peaks) >= ECHO_WIDTH_SAMPLE_SIZE:
            break
    # Pile-up narrows strong echoes, so only the weaker half is used.
    return float(np.median(widths[peaks <= np.median(peaks)])) if len(peaks) else None


def _measure_fwhm(pulses: Array) -> Array:
    """Return the full width at half maximum, in bins, of the peak of each of `pulses` (N, B)."""
    below_half_mask = pulses < pulses.max(axis=1, keepdims=True) / 2
    run_ids = np.cumsum(below_half_mask, axis=1)
    peak_run_ids = np.take_along_axis(run_ids, pulses.argmax(axis=1)[:, None], axis=1)
    return np.asarray(((run_ids == peak_run_ids) & ~below_half_mask).sum(axis=1))
