"""Test-time augmentation: the transform of each pass, called a vote, and their combination."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from models.segmentation.cpu_scores import add_gathered_rows, classify_rows

# The multiples of these irrational numbers, modulo 1, are low-discrepancy sequences, so the
# rotations and translations are evenly distributed for any number of votes.
_ROTATION_STEP_TURNS = (3 - math.sqrt(5)) / 2
_TRANSLATION_STEPS = tuple(1.2207440846057596**-power for power in (1, 2, 3))
_MAX_TRANSLATION_VOXELS = 64


def apply_vote_transform(position: Tensor, vote_index: int) -> Tensor:
    """Mirror, rotate about z and translate (3, N) positions. Vote 0 is the identity."""
    if vote_index == 0:
        return position
    angle = 2 * math.pi * _ROTATION_STEP_TURNS * vote_index
    cos, sin, mirror = math.cos(angle), math.sin(angle), (-1) ** vote_index
    dx, dy, dz = (_MAX_TRANSLATION_VOXELS * (vote_index * step % 1) for step in _TRANSLATION_STEPS)
    x, y, z = position
    return torch.stack([mirror * cos * x - sin * y + dx, mirror * sin * x + cos * y + dy, z + dz])


class PointScores(NamedTuple):
    """The combined votes of one cloud, on the engine's device."""

    labels: Tensor  # (N,) int32
    confidence: Tensor  # (N,): the softmax probability of the label
    logits: Tensor  # (rows, classes), averaged over the votes
    point_to_row: Tensor | None  # (N,); None if `logits` has one row for each point

    def gather_logits(self) -> Tensor:
        """Return the (N, classes) logits."""
        return _gather_rows(self.logits, self.point_to_row)


def combine_votes(vote_outputs: Iterator[tuple[Tensor, Tensor]], vote_count: int) -> PointScores:
    """Average the next `vote_count` outputs, each of voxel logits and the row of each point."""
    point_to_row = None
    if vote_count == 1:
        # The softmax then runs on the voxels, which are fewer than the points.
        logits, point_to_row = next(vote_outputs)
    else:
        logits = _gather_rows(*next(vote_outputs))
        for voxel_logits, rows in islice(vote_outputs, vote_count - 1):
            if logits.is_cpu:
                add_gathered_rows(logits.numpy(), voxel_logits.contiguous().numpy(), rows.numpy())
            else:
                logits += _gather_rows(voxel_logits, rows)
        logits /= vote_count
    labels, confidence = _classify_logits(logits)
    return PointScores(
        _gather_rows(labels, point_to_row),
        _gather_rows(confidence, point_to_row),
        logits,
        point_to_row,
    )


def _classify_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's int32 label and the softmax probability of that label."""
    if not logits.is_cpu:
        max_logits, labels = logits.max(dim=1)
        return labels.int(), (logits - max_logits[:, None]).exp_().sum(dim=1).reciprocal_()
    labels, confidence = torch.empty(len(logits), dtype=torch.int32), torch.empty(len(logits))
    classify_rows(logits.contiguous().numpy(), labels.numpy(), confidence.numpy())
    return labels, confidence


def _gather_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)
