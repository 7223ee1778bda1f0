"""The report of `echosweep inspect`: a cloud's fields, and a comparison with the training data."""

from typing import Any

import numpy as np

from models.array_types import Array
from models.clouds.options import SensorOptions
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.sweep import PreprocessedSweep, preprocess_cloud
from models.js3c.serialisation.manifest import Manifest
from models.segmentation.diagnostics import check_sweep


def describe_cloud(cloud: PointCloud, sensor: SensorOptions, manifest: Manifest) -> dict[str, Any]:
    """Return a JSON-serialisable report of how the model of `manifest` would receive `cloud`."""
    sweep = preprocess_cloud(cloud, sensor, manifest.data)
    report = {"kind": "cloud", **sweep.input_metadata}
    report["fields"] = {name: _describe_field(values) for name, values in cloud.fields.items()}
    if len(sweep.xyz):
        report["extent_m"] = np.ptp(sweep.xyz.astype(float), axis=0).round(3).tolist()
        report["against_training_data"] = _compare_with_training_data(sweep, manifest)
    report["warnings"] = sweep.warnings + check_sweep(sweep, manifest)
    return report


def _describe_field(values: Array) -> str:
    """Return the field's dtype and the range of its finite values."""
    if values.dtype.kind == "O":
        return "text"
    dtype = values.dtype.name + (f" x {values.shape[1]}" if values.ndim > 1 else "")
    finite = values[np.isfinite(values)]
    return f"{dtype}, {finite.min()!s} to {finite.max()!s}" if finite.size else dtype


def _compare_with_training_data(
    sweep: PreprocessedSweep, manifest: Manifest
) -> dict[str, dict[str, float | None]]:
    """Return each statistic of the sweep with the same statistic of the training data."""
    training, xyz, geometry = manifest.data, sweep.xyz.astype(float), sweep.geometry
    voxels = np.floor(xyz * manifest.architecture.voxels_per_metre)
    voxels = voxels[np.lexsort(voxels.T)]
    voxel_count = 1 + np.count_nonzero((voxels[1:] != voxels[:-1]).any(axis=1))
    origin = 0 if geometry is None or geometry.is_sensor_centred else geometry.centre
    median_range_m = np.median(np.linalg.norm(xyz - origin, axis=1))
    statistics = {
        "points": (len(xyz), training.points_per_sweep),
        "points_per_voxel": (len(xyz) / voxel_count, training.points_per_voxel),
        "median_range_m": (median_range_m, training.median_range_m),
    }
    training_quantiles = training.intensity_quantiles
    for name, quantile in (("median_intensity", 0.5), ("bright_intensity", 0.9)):
        actual = None if sweep.intensity is None else np.quantile(sweep.intensity, quantile)
        reference = np.quantile(training_quantiles, quantile) if training_quantiles else None
        statistics[name] = (actual, reference)
    return {
        name: {"cloud": _round_statistic(actual), "training": _round_statistic(reference)}
        for name, (actual, reference) in statistics.items()
    }


def _round_statistic(value: Any) -> float | None:
    if value is None:
        return None
    return round(value) if value >= 1000 else round(float(value), 3)
