"""Scene completion of one sweep: input checks, grid placement and output encoding."""

import io
from dataclasses import dataclass

import numpy as np

from models.array_types import Array
from models.clouds.class_schemes import ClassScheme
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.extent import measure_geometry
from models.clouds.preprocessing.sweep import PreprocessedSweep
from models.errors import InputError
from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_VOXEL_SIZE_M
from models.geometry.viewpoint import estimate_ground_z, measure_occluded_fraction
from models.geometry.voxel_indices import EMPTY_CLASS, compute_in_bounds_mask, compute_voxel_indices
from models.segmentation.completion import Completer

MAX_SWEEP_POINTS = 600_000
GROUND_TOLERANCE_M = 0.3  # A ground level this close to the training data's does not move the grid.
MIN_SENSOR_HEIGHT_M = 0.7  # An origin closer to the ground may be a vehicle frame's.
ASSUMED_SENSOR_HEIGHT_M = 1.8
# The limits on the occluded fraction, for an origin at the sensor and for one on the ground.
MAX_OCCLUDED_FRACTIONS = (0.08, 0.2)


@dataclass(frozen=True)
class CompletedScene:
    classes: Array  # (256, 256, 32) completion classes.
    confidence: Array  # (256, 256, 32) float32
    grid_to_cloud: Array  # (4, 4), from voxel indices to their centres in the cloud's frame.
    scheme: ClassScheme
    warnings: list[str]


def complete_sweep(
    completer: Completer, sweep: PreprocessedSweep, pose: Array | None = None
) -> CompletedScene:
    """Complete `sweep`. `pose` is the (4, 4) sensor-to-cloud transform; the identity by default."""
    xyz, pose = sweep.xyz, np.eye(4) if pose is None else pose
    if not np.array_equal(pose, np.eye(4)):
        xyz = ((xyz - pose[:3, 3]) @ pose[:3, :3]).astype(np.float32)
    ground_z, warnings = _require_single_sweep(xyz), list(sweep.warnings)
    difference, z_offset = completer.config.ground_z_m - ground_z, 0
    if abs(difference) > GROUND_TOLERANCE_M:
        z_offset = round(difference / GRID_VOXEL_SIZE_M)
        warnings.append(
            f"the ground is at z={ground_z:.2f} m, and at z={completer.config.ground_z_m:.2f} m in "
            f"the training data, so the grid was moved by {-z_offset * GRID_VOXEL_SIZE_M:+.1f} m"
        )
    if not compute_in_bounds_mask(compute_voxel_indices(xyz.T, z_offset)).any():
        raise InputError("no point lies in the grid, which extends along +x: set the sensor's pose")
    grid_to_sensor = np.diag([*[GRID_VOXEL_SIZE_M] * 3, 1.0])
    grid_to_sensor[:3, 3] = GRID_ORIGIN_M + GRID_VOXEL_SIZE_M * np.array([0.5, 0.5, 0.5 - z_offset])
    classes, confidence = completer.complete_scene(xyz, sweep.intensity, z_offset)
    return CompletedScene(
        classes, confidence, pose @ grid_to_sensor, completer.manifest.scheme, warnings
    )


def encode_completed_scene(scene: CompletedScene, output_format: str) -> bytes:
    """Encode the grid as `npz` or `label`, or its occupied voxels' centres as a point cloud."""
    raw_ids = np.array([0, *(category.raw_ids[0] for category in scene.scheme.categories)], "<u2")
    if output_format == "label":
        return bytes(raw_ids[scene.classes].tobytes())
    if output_format == "npz":
        np.savez_compressed(
            stream := io.BytesIO(),
            voxels=raw_ids[scene.classes],
            grid_to_cloud=scene.grid_to_cloud,
            classes=scene.scheme.names,
            raw_ids=raw_ids[1:],
            warnings=np.array(scene.warnings, str),
        )
        return stream.getvalue()
    mask = scene.classes != EMPTY_CLASS
    centres = scene.grid_to_cloud[:3, :3] @ np.nonzero(mask) + scene.grid_to_cloud[:3, 3:]
    cloud = PointCloud("npy", dict(zip("xyz", centres, strict=True)))
    labels = scene.classes[mask].astype(np.int32) - 1
    metadata = {"input": {"units": "m", "intensity": {"scale": None, "ranked": False}}}
    result = LabelledCloud(
        cloud, scene.scheme, labels, scene.confidence[mask], None, scene.warnings, metadata
    )
    return encode_labelled_cloud(result, output_format)


def _require_single_sweep(xyz: Array) -> float:
    """Return the ground's z. Raise `InputError` unless `xyz` is one sweep around its sensor."""
    geometry = measure_geometry(xyz)
    if geometry is None:
        raise InputError(f"the cloud has only {len(xyz)} valid points: completion needs a sweep")
    hint = "completion needs a single sweep, in its sensor's frame or with its pose"
    if len(xyz) > MAX_SWEEP_POINTS:
        raise InputError(f"a cloud of {len(xyz):,} points appears to be a map: {hint}")
    if not geometry.is_sensor_centred:
        raise InputError(f"the cloud does not surround the sensor position: {hint}")
    ground_z = estimate_ground_z(xyz)
    is_on_ground = ground_z > -MIN_SENSOR_HEIGHT_M
    fraction = measure_occluded_fraction(
        xyz, ground_z + ASSUMED_SENSOR_HEIGHT_M if is_on_ground else 0
    )
    if is_on_ground:  # The sensor may also be mounted low.
        fraction = min(fraction, measure_occluded_fraction(xyz, 0))
    if fraction > MAX_OCCLUDED_FRACTIONS[is_on_ground]:
        raise InputError(
            f"{fraction:.0%} of the points are occluded from the sensor position, so the cloud "
            f"appears to be a map: {hint}"
        )
    return ground_z
