"""Voxel coordinates packed into one 64-bit key, which sorts by x, then y, then z."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from models.errors import LimitError


@dataclass(frozen=True)
class KeyLayout:
    """The bit positions at which x and y start in a key. z starts at bit 0."""

    x_shift: int
    y_shift: int

    @property
    def parent_mask(self) -> int:
        """The mask for which `(key >> 1) & parent_mask` is the key at the next coarser level."""
        return ~(1 << (self.x_shift - 1) | 1 << (self.y_shift - 1))

    @property
    def neighbour_offsets(self) -> list[int]:
        """The key differences to the 27 voxels of a 3×3×3 neighbourhood, z varying fastest."""
        return [
            (x << self.x_shift) + (y << self.y_shift) + z
            for x, y, z in product((-1, 0, 1), repeat=3)
        ]


def pack_voxel_keys(clouds: Sequence[Tensor], depth: int) -> tuple[Tensor, KeyLayout]:
    """Return the key of each point's voxel and the key layout, for a network of `depth` levels.

    Each cloud is a (3, N) float tensor in voxel units. The clouds get disjoint ranges of x.
    Coordinates are translated only by multiples of the coarsest level's stride, to which the
    network is equivariant.
    """
    stride = 2 ** (depth - 1)
    coordinates = (clouds[0] if len(clouds) == 1 else torch.cat(list(clouds), dim=1)).floor()
    for _ in range(2):
        minima, maxima = torch.stack([coordinates.amin(1), coordinates.amax(1)]).tolist()
        # A margin of one stride on each side keeps a neighbour offset from overflowing a field.
        origin = [(int(minimum) // stride - 1) * stride for minimum in minima]
        extent = [
            (int(maximum) // stride + 2) * stride - start
            for maximum, start in zip(maxima, origin, strict=True)
        ]
        x_bits, y_bits, z_bits = (n.bit_length() for n in (extent[0] * len(clouds), *extent[1:]))
        if x_bits + y_bits + z_bits < 63 and max(map(abs, origin)) < 2**62:
            break
        coordinates = _compress_gaps(coordinates.double(), stride)
    else:
        raise LimitError(
            f"the voxel coordinates need {x_bits + y_bits + z_bits} bits and a key has 62, because "
            "the points are scattered over a very large range on every axis: check the file's "
            "units and columns"
        )
    layout = KeyLayout(y_bits + z_bits, z_bits)
    x, y, z = coordinates.long()
    x -= origin[0]
    for index, cloud_x in enumerate(x.split([cloud.shape[1] for cloud in clouds])[1:], 1):
        cloud_x += index * extent[0]
    x <<= layout.x_shift
    return x.add_(y.sub_(origin[1]), alpha=1 << z_bits).add_(z.sub_(origin[2])), layout


def _compress_gaps(coordinates: Tensor, stride: int) -> Tensor:
    """Shrink each run of empty blocks of `stride` voxels to one block, in place, on every axis.

    No kernel spans an empty block, so the network's results do not change.
    """
    component = torch.zeros_like(coordinates[0], dtype=torch.long)
    for axis in coordinates:
        blocks = (axis / stride).floor()
        order = blocks.argsort()
        order = order[component[order].argsort(stable=True)]
        # Components that are separated along an earlier axis may overlap along this one.
        is_start = component[order].diff(prepend=component[order[:1]]) != 0
        step = blocks[order].diff(prepend=blocks[order[:1]]).clamp(max=2).masked_fill(is_start, 0)
        rank = step.cumsum(0)
        rank -= (rank * is_start).cummax(0).values
        axis[order] = (axis - blocks * stride)[order] + rank * stride
        component[order] = (is_start | (step > 1)).cumsum(0)
    return coordinates
