"""The time of each convolution of the released architecture with each candidate tile."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from triton.testing import do_bench_cudagraph

from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.voxelisation import convert_to_voxel_units, voxelise_batch
from models.runtime.threads import count_usable_cores
from models.runtime.triton_launch import round_up_to_power_of_two
from models.sparse.backends.triton import conv
from models.sparse.backends.triton.engine import TritonEngine
from models.sparse.backends.triton.tiles import Tile

TILES = [
    Tile(rows, input_channels, output_channels, warp_count, stage_count)
    for (rows, warp_count), (input_channels, output_channels), stage_count in product(
        [(16, 2), (32, 2), (32, 4), (64, 4), (128, 4)],
        [(16, 16), (32, 16), (32, 32), (64, 32), (64, 64), (128, 32), (128, 64)],
        [1, 3, 5],
    )
]


def benchmark_tiles(scan: NDArray[np.float32]) -> None:
    """Print the time of the current tile and of the fastest tiles, for each 3×3×3 layer."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count_usable_cores() // 2 or 1, context) as pool:
        list(pool.map(_compile_tile, TILES))  # fills Triton's disk cache
    for (row_count, input_count, width), run_layer in _record_layers(scan).items():
        times = {}
        for tile in TILES:
            if tile.input_channels <= round_up_to_power_of_two(width):
                with patch.object(conv, "choose_tile", return_value=tile):
                    times[tile] = _measure_microseconds(run_layer)
        fastest = sorted(times, key=times.__getitem__)[:6]
        print(
            f"{row_count} rows, {input_count} x {width} channels: "
            f"{_measure_microseconds(run_layer):.0f} µs;",
            *(f"{tuple(tile)} {times[tile]:.0f}" for tile in fastest),
        )


@torch.no_grad()
def _record_layers(scan: NDArray[np.float32]) -> dict[tuple[int, int, int], Callable[[], Any]]:
    """Return a call of each distinct 3×3×3 layer, by row count, input count and width."""
    architecture, engine = Architecture(), TritonEngine("bf16")
    network = SegmentationNet(architecture, 19).cuda().freeze_for_inference()
    position = convert_to_voxel_units(scan[:, :3], architecture.voxels_per_metre).cuda()
    features, plan = voxelise_batch([NetworkInput(position, None)], architecture, engine)
    with patch("models.sparse.backends.triton.engine.convolve", wraps=conv.convolve) as spy:
        network(engine, features, plan)
    layers: dict[tuple[int, int, int], Callable[[], Any]] = {}
    for call in spy.call_args_list:
        inputs, weight, *_, operand = call.args
        if len(weight) == 27 and operand == torch.bfloat16:
            row_count, width = inputs[0].shape
            layers[row_count, len(inputs), width] = partial(conv.convolve, *call.args)
    return layers


@cache
def _get_sample_layer() -> Callable[[], Any]:
    return next(iter(_record_layers(np.zeros((1, 4), np.float32)).values()))


def _compile_tile(tile: Tile) -> None:
    run_layer = _get_sample_layer()
    with patch.object(conv, "choose_tile", return_value=tile):
        run_layer()


def _measure_microseconds(function: Callable[[], Any]) -> float:
    return 1e3 * float(do_bench_cudagraph(function, rep=0.5, return_mode="median"))
