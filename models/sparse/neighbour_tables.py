"""Kernel maps as dense neighbour tables, built with torch operators on any device."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from models.sparse.engine import Plan
from models.sparse.voxel_keys import KeyLayout


@dataclass(frozen=True)
class NeighbourTable:
    """A kernel map with one entry for each kernel offset and output row."""

    input_rows: Tensor  # (offsets, output rows) int32, with -1 where the neighbour is absent

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The input rows and the corresponding output rows of each offset."""
        output_rows = [(rows >= 0).nonzero()[:, 0] for rows in self.input_rows]
        return [
            (inputs[outputs].long(), outputs)
            for inputs, outputs in zip(self.input_rows, output_rows, strict=True)
        ]


def build_table_plan(keys: Tensor, layout: KeyLayout, depth: int) -> Plan[NeighbourTable]:
    """Implement `Engine.build_plan` by binary search in each level's sorted keys."""
    keys, point_to_voxel = keys.unique(return_inverse=True)
    plan: Plan[NeighbourTable] = Plan(point_to_voxel, [], [], [], [])
    key_offsets = torch.tensor(layout.neighbour_offsets, device=keys.device)
    for level in range(depth):
        neighbour_keys = keys + key_offsets[:, None]
        rows = torch.searchsorted(keys, neighbour_keys, out_int32=True).clamp_(max=len(keys) - 1)
        plan.voxel_counts.append(len(keys))
        plan.submanifold.append(NeighbourTable(rows.masked_fill_(keys[rows] != neighbour_keys, -1)))
        if level == depth - 1:
            break
        octants = 4 * (keys >> layout.x_shift & 1) + 2 * (keys >> layout.y_shift & 1) + (keys & 1)
        fine_rows = torch.arange(len(keys), device=keys.device)
        keys, coarse_rows = (keys >> 1 & layout.parent_mask).unique(return_inverse=True)
        plan.downsample.append(_build_strided_table(octants, fine_rows, coarse_rows, len(keys)))
        plan.upsample.append(_build_strided_table(octants, coarse_rows, fine_rows, len(fine_rows)))
    return plan


def _build_strided_table(
    octants: Tensor, input_rows: Tensor, output_rows: Tensor, output_count: int
) -> NeighbourTable:
    """Return the 2×2×2 table whose entry [octants[i], output_rows[i]] is input_rows[i]."""
    table = torch.full((8, output_count), -1, dtype=torch.int32, device=octants.device)
    table[octants, output_rows] = input_rows.int()
    return NeighbourTable(table)
