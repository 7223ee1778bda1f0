"""Warnings for a cloud that is valid but differs from the model's training data."""

import numpy as np

from models.array_types import Array
from models.clouds.options import UP_AXES
from models.clouds.preprocessing.extent import CloudGeometry
from models.clouds.preprocessing.sweep import PreprocessedSweep
from models.js3c.serialisation.manifest import Manifest

MIN_POINT_COUNT = 2000
MIN_EXTENT_M, MAX_EXTENT_M = 2, 1000
MAX_TILT_DEG = 20
MAX_CLASS_FRACTION = 0.95
MIN_MEAN_CONFIDENCE = 0.5


def check_sweep(sweep: PreprocessedSweep, manifest: Manifest) -> list[str]:
    """Return warnings about the sweep's point count, extent, precision and orientation."""
    point_count, geometry = len(sweep.xyz), sweep.geometry
    warnings = []
    training_count = manifest.data.points_per_sweep or 0
    if 0 < point_count < max(MIN_POINT_COUNT, training_count / 8):
        message = f"the cloud has only {point_count:,} points"
        if training_count:
            message += f", and the model was trained on sweeps of about {training_count:,.0f}"
        warnings.append(f"{message}: expect poorer labels")
    frame = sweep.frame
    if point_count and frame.estimate and not frame.estimate.is_supported:
        assumptions = ["up=z"] * (not frame.has_stated_up) + ["units=m"] * (
            not frame.has_stated_units
        )
        warnings.append(
            f"the points do not show the cloud's frame: assuming {' and '.join(assumptions)}"
        )
    if geometry is None:
        return warnings
    extent_m = float(geometry.extent.max())
    if extent_m < MIN_EXTENT_M or extent_m > MAX_EXTENT_M:
        warnings.append(
            f"the cloud is {extent_m:,.6g} m across, unlike a street scan's 20 to 200 m: if it is "
            "not in metres, set units="
        )
    resolution_m = float(np.spacing(np.abs(geometry.centre).max().astype(sweep.xyz.dtype)))
    voxel_size_m = 1 / manifest.architecture.voxels_per_metre
    if resolution_m > voxel_size_m / 2:
        warnings.append(
            f"{sweep.xyz.dtype} coordinates this far from the origin are rounded to "
            f"{resolution_m:.2g} m, and a voxel is {voxel_size_m:g} m: save them as float64, or "
            "subtract an offset first"
        )
    if (
        (estimate := sweep.frame.estimate)
        and estimate.is_supported
        and not sweep.frame.has_stated_up
    ):
        return warnings
    return warnings + _check_orientation(geometry, sweep.input_metadata["up"])


def _check_orientation(geometry: CloudGeometry, up: str) -> list[str]:
    """Return a warning if the dominant plane contradicts the `up` option."""
    if geometry.normal is None:
        return []
    tilt_deg = float(np.degrees(np.arccos(min(1.0, abs(geometry.normal[2])))))
    if tilt_deg <= MAX_TILT_DEG:
        return ["the ground seems to be on top: if so, reverse up="] if geometry.is_inverted else []
    normal = geometry.normal * np.sign(geometry.normal[np.abs(geometry.normal).argmax()])
    axis_name = next((name for name, axis in UP_AXES.items() if normal @ axis > 0.98), None)
    if up != "z":
        hint = f"up={up} is wrong"
    elif axis_name:
        hint = f"set up={axis_name} or up=-{axis_name}"
    else:
        hint = "set up=" + ",".join(f"{component:.2f}" for component in normal)
    return [
        f"the cloud lies along a plane tilted {tilt_deg:.0f} degrees from level: if that is the "
        f"ground, {hint}"
    ]


def check_labels(class_counts: dict[str, int], confidence: Array) -> list[str]:
    """Return a warning if one class dominates or the valid points' `confidence` is low."""
    if len(confidence) < MIN_POINT_COUNT:
        return []
    hint = "the cloud may be unlike the training data, which `echosweep inspect` shows"
    dominant_class = max(class_counts, key=lambda name: class_counts[name])
    if class_counts[dominant_class] > MAX_CLASS_FRACTION * len(confidence):
        return [f"nearly every point was labelled {dominant_class}: {hint}"]
    if (mean_confidence := float(confidence.mean())) < MIN_MEAN_CONFIDENCE:
        return [f"the mean confidence is only {mean_confidence:.2f}: {hint}"]
    return []
