"""Tile sizes of the convolution kernels. There are few, because each one is compiled."""

from typing import NamedTuple

import torch

from models.runtime import triton_launch
from models.runtime.triton_launch import choose_block_rows, round_up_to_power_of_two


class Tile(NamedTuple):
    rows: int
    input_channels: int
    output_channels: int
    warp_count: int = 4
    stage_count: int = 3

    def get_launch_options(self) -> dict[str, int]:
        return {
            "BLOCK_ROWS": self.rows,
            "BLOCK_IN": self.input_channels,
            "BLOCK_OUT": self.output_channels,
            "num_warps": self.warp_count,
            "num_stages": self.stage_count,
        }


def choose_tile(row_count: int, width: int, output_width: int, operand: torch.dtype) -> Tile:
    """Return the tile for a layer. On a GPU it never depends on `row_count`."""
    # float32 products are unrolled scalar code. 64 rows on four warps match Hopper's wgmma.
    max_input, max_output = 16 if operand == torch.float32 else 64, 64
    if triton_launch.LARGE_BLOCKS:
        max_input = max_output = 128
    return Tile(
        choose_block_rows(row_count, 64, 4096),
        min(max(round_up_to_power_of_two(width), 16), max_input),
        min(max(round_up_to_power_of_two(output_width), 16), max_output),
    )
