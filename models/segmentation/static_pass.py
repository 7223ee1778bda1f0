"""One request from padded points to labels, with fixed shapes and no host synchronisation.

Such a pass can be captured as a CUDA graph. Each vote is one cloud of a batch. The padding points
form one more cloud, so they affect no real point.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from models.js3c.features import NetworkInput, compute_padded_voxel_features
from models.segmentation.runner import Runner
from models.segmentation.tta import PointScores, apply_vote_transform, combine_votes
from models.sparse.voxel_keys import KeyLayout

# The key fields of x, y and z. The cloud index is above them. The z range also bounds the number
# of layers in the height features.
_AXIS_BITS = (20, 20, 14)
_LAYOUT = KeyLayout(x_shift=_AXIS_BITS[1] + _AXIS_BITS[2], y_shift=_AXIS_BITS[2])


class StaticOutput(NamedTuple):
    scores: PointScores
    out_of_range: Tensor  # bool scalar: the cloud exceeds the key fields, so `scores` is invalid


def run_static_pass(
    runner: Runner, position: Tensor, intensity: Tensor | None, vote_count: int
) -> StaticOutput:
    """Classify `position` (3, capacity) in voxel units, in which NaN marks trailing padding."""
    architecture, capacity = runner.manifest.architecture, position.shape[1]
    depth = len(architecture.widths)
    is_padding = position[0].isnan()
    position = torch.where(is_padding, position[:, :1], position)
    position = torch.cat([apply_vote_transform(position, i) for i in range(vote_count)], dim=1)
    vote_indices = torch.arange(vote_count, device=position.device)[:, None]
    point_to_cloud = torch.where(is_padding, vote_count, vote_indices).flatten()

    keys, out_of_range = _pack_bounded_keys(position, point_to_cloud, stride=2 ** (depth - 1))
    plan = runner.engine.build_static_plan(keys, _LAYOUT, depth)
    points = NetworkInput(position, None if intensity is None else intensity.repeat(vote_count))
    features = compute_padded_voxel_features(
        architecture.features, points, plan.point_to_voxel, point_to_cloud, vote_count
    )
    logits = runner.compute_logits(features, plan)
    vote_outputs = ((logits, rows) for rows in plan.point_to_voxel.split(capacity))
    return StaticOutput(combine_votes(vote_outputs, vote_count), out_of_range)


def _pack_bounded_keys(
    position: Tensor, point_to_cloud: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Return each point's key in `_LAYOUT`, and whether a coordinate had to be clamped to fit.

    As in `pack_voxel_keys`, the origin is a multiple of `stride` with a margin on each side.
    """
    coordinates = position.floor()
    origin = ((coordinates.amin(1, keepdim=True) / stride).floor() - 1) * stride
    keys, overflows = point_to_cloud, []
    for axis, bit_count in zip(coordinates - origin, _AXIS_BITS, strict=True):
        clamped = axis.clamp(stride, 2**bit_count - stride - 1)
        keys = torch.add(clamped.long(), keys, alpha=2**bit_count)
        overflows.append(clamped != axis)
    return keys, torch.stack(overflows).any()
