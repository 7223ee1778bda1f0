"""The conversion of points to the network's input, shared by training and inference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput, compute_voxel_features
from models.sparse.engine import Engine, Plan
from models.sparse.voxel_keys import pack_voxel_keys

# A cloud whose median is farther than this from the origin, on any axis, is recentred.
RECENTRE_THRESHOLD_M = 1000.0
# Recentring translates by a multiple of this. It is a multiple of the coarsest stride, 64, and is
# large so that adding a few points rarely changes the translation.
RECENTRE_STEP_VOXELS = 4096


def convert_to_voxel_units(xyz: NDArray[np.floating[Any]], voxels_per_metre: float) -> Tensor:
    """Convert (N, 3) metres to (3, N) float32 voxel units, and recentre a distant cloud."""
    sample = np.sort(xyz[:: len(xyz) // 512 + 1], axis=0)
    median = sample[len(sample) // 2].astype(np.float64)
    with np.errstate(over="ignore"):
        if np.abs(median).max() > RECENTRE_THRESHOLD_M:
            step_m = RECENTRE_STEP_VOXELS / voxels_per_metre
            xyz = xyz - np.round(median / step_m) * step_m
        position = torch.from_numpy(xyz.T.astype(np.float32, order="C"))
    # The clamp keeps the coordinates finite after a rotation.
    return position.mul_(voxels_per_metre).clamp_(-1e30, 1e30)


def voxelise_batch[KernelMapT](
    inputs: Sequence[NetworkInput], architecture: Architecture, engine: Engine[KernelMapT]
) -> tuple[Tensor, Plan[KernelMapT]]:
    """Return the (voxels, channels) features and the plan for the concatenated `inputs`."""
    depth = len(architecture.widths)
    keys, layout = pack_voxel_keys([cloud.position for cloud in inputs], depth)
    plan = engine.build_plan(keys, layout, depth)
    features = compute_voxel_features(
        architecture.features, inputs, plan.point_to_voxel, plan.voxel_counts[0]
    )
    return features, plan
