"""The `torchsparse` engine: torchsparse 2.1's convolution with this package's plan and weights.

The library receives prebuilt kernel maps, so its own offset order and coordinate limits do not
apply. On a GPU it runs its sorted implicit GEMM. On a CPU it supports only gather and scatter.
"""

import importlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from models.errors import EngineError
from models.sparse.engine import Affine, Engine, Plan
from models.sparse.neighbour_tables import NeighbourTable, build_table_plan
from models.sparse.voxel_keys import KeyLayout

# The library's kernels read complete tiles of a table without a bounds check.
_TILE_ROWS, _WEIGHT_GRADIENT_TILE_ROWS = 128, 64
_BACKWARD_KEYS = (
    "out_in_map_bwd",
    "reorder_out_in_map_bwd",
    "reorder_loc_bwd",
    "reduced_sorted_mask_bwd_dgrad",
    "reduced_sorted_mask_bwd_wgrad",
)


@dataclass(frozen=True)
class TorchsparseKernelMap:
    """The neighbour tables of both directions, and their conversion to the library's format."""

    forward: NeighbourTable
    backward: NeighbourTable  # from outputs to inputs; if it is `forward`, offsets are mirrored
    kmap: dict[str, Any] = field(default_factory=dict)  # the library's format, filled on first use


class TorchsparseEngine(Engine[TorchsparseKernelMap]):
    """Convolves with the autograd functions of torchsparse."""

    name = "torchsparse"

    def __init__(self, precision: str = "auto", device: torch.device | str = "cuda") -> None:
        super().__init__(precision, device)
        library = _import_library()
        self._backend = library.backend
        self._functions = importlib.import_module("torchsparse.nn.functional.conv.func")
        self._is_cuda = self.device.type == "cuda"
        if self._is_cuda and not hasattr(self._backend, "reorder_out_in_map_cuda"):
            raise EngineError("torchsparse was built without CUDA: rebuild it with FORCE_CUDA=1")
        supported = ["fp16", "fp32"] if self._is_cuda and library.backends.allow_fp16 else ["fp32"]
        if precision == "auto":
            self.precision = supported[0]
        elif precision not in supported:
            raise EngineError(
                f"torchsparse does not support precision {precision} on {device}: "
                f"use {supported[0]}"
            )
        library.backends.allow_tf32 = False  # TF32 would reduce fp32 to a 10-bit mantissa.
        self.max_batch_points = 4_000_000 if self._is_cuda else 0

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[TorchsparseKernelMap]:
        plan = build_table_plan(keys, layout, depth)
        return Plan(
            plan.point_to_voxel,
            plan.voxel_counts,
            list(map(TorchsparseKernelMap, plan.submanifold, plan.submanifold)),
            list(map(TorchsparseKernelMap, plan.downsample, plan.upsample)),
            list(map(TorchsparseKernelMap, plan.upsample, plan.downsample)),
        )

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: TorchsparseKernelMap | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), dim=1)
        if norm is not None:
            x = norm.shift.addcmul(x, norm.scale).relu_()
        if kernel_map is None:
            y = x @ weight[0]
        elif self._is_cuda:
            with torch.cuda.device_of(x):
                y = self._run_implicit_gemm(x, weight, kernel_map)
        else:
            y = self._run_gather_scatter(x, weight, kernel_map)
        return y if residual is None else y + residual

    def _run_gather_scatter(
        self, x: Tensor, weight: Tensor, kernel_map: TorchsparseKernelMap
    ) -> Tensor:
        kmap = kernel_map.kmap
        if not kmap:
            pairs = [torch.stack(pair, dim=1) for pair in kernel_map.forward.pairs]
            kmap.update(
                nbmaps=torch.cat(pairs).int(),
                nbsizes=torch.tensor([len(pair) for pair in pairs], dtype=torch.int32),
                sizes=(len(x), kernel_map.forward.input_rows.shape[1]),
                input_mask=None,
                output_mask=None,
            )
        function = self._functions.GatherScatterConvolutionFuntion
        y: Tensor = function.apply(x, weight, kmap, {"epsilon": 0, "mm_thresh": 0}, False)
        return y

    def _run_implicit_gemm(
        self, x: Tensor, weight: Tensor, kernel_map: TorchsparseKernelMap
    ) -> Tensor:
        kmap = kernel_map.kmap
        if not kmap:
            input_rows = kernel_map.forward.input_rows
            table, sorted_table, order, masks = self._sort_by_mask(input_rows, split_count=1)
            kmap.update(
                dict.fromkeys(_BACKWARD_KEYS),
                sizes=(len(x), input_rows.shape[1]),
                out_in_map=table,
                reorder_out_in_map=sorted_table,
                reorder_loc=order,
                reduced_sorted_mask=self._backend.reduce_bitmask_cuda(masks, _TILE_ROWS),
            )
        needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if needs_grad and kmap[_BACKWARD_KEYS[0]] is None:
            input_rows = kernel_map.backward.input_rows
            if kernel_map.backward is kernel_map.forward:
                input_rows = input_rows.flip(0)
            *tables, masks = self._sort_by_mask(input_rows, split_count=3)
            for tile_rows in (_TILE_ROWS, _WEIGHT_GRADIENT_TILE_ROWS):
                tables.append(self._backend.reduce_bitmask_cuda(masks, tile_rows))
            kmap.update(zip(_BACKWARD_KEYS, tables, strict=True))
        if self.precision == "fp16" and not needs_grad:  # Gradients would underflow in float16.
            x, weight = x.half(), weight.half()
        function = self._functions.ImplicitGEMMConvolutionFuntion
        y: Tensor = function.apply(x, weight, kmap, {"ifsort": True}, False)
        return y.float()

    def _sort_by_mask(
        self, input_rows: Tensor, split_count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the library's table, the table sorted by offset mask, the order and the masks."""
        offset_count, row_count = input_rows.shape
        table = input_rows.new_full((row_count + -row_count % _TILE_ROWS, offset_count), -1)
        table[:row_count] = input_rows.T
        masks = self._backend.derive_bitmask_from_out_in_map(table, split_count, row_count)
        masks, order = masks.sort(descending=True, stable=True)
        order = order.int()
        return table, self._backend.reorder_out_in_map_cuda(table, order), order, masks


def _import_library() -> Any:
    # The library queries the GPU's compute capability on import, even if there is no GPU.
    capability_patch = patch("torch.cuda.get_device_capability", return_value=(0, 0))
    try:
        with nullcontext() if torch.cuda.is_available() else capability_patch:
            return importlib.import_module("torchsparse")
    except ImportError as error:
        raise EngineError(
            f"torchsparse cannot be imported ({error}): build version 2.1 from source, "
            "as docs/operations/gpus.md describes, or choose another engine"
        ) from error
