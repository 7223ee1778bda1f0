"""The `torch` engine: the reference implementation that the other engines are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from models.sparse.engine import Affine, Engine, Plan
from models.sparse.neighbour_tables import NeighbourTable, build_table_plan
from models.sparse.voxel_keys import KeyLayout

PRECISION_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchEngine(Engine[NeighbourTable]):
    """Convolves with one gather, matrix product and scatter-add for each kernel offset."""

    name = "torch"

    def __init__(self, precision: str = "fp32", device: torch.device | str = "cpu") -> None:
        super().__init__(precision, device)
        self.max_batch_points = 4_000_000 if self.device.type == "cuda" else 0

    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[NeighbourTable]:
        return build_table_plan(keys, layout, depth)

    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: NeighbourTable | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = torch.cat(list(inputs), dim=1)
        if norm is not None:
            x = (x * norm.scale + norm.shift).relu()
        dtype = PRECISION_DTYPES[self.precision]
        x, weight = x.to(dtype), weight.to(dtype)
        if kernel_map is None:
            y = (x @ weight[0]).float()
        else:
            y = torch.zeros(kernel_map.input_rows.shape[1], weight.shape[2], device=x.device)
            for matrix, (input_rows, output_rows) in zip(weight, kernel_map.pairs, strict=True):
                y.index_add_(0, output_rows, (x.index_select(0, input_rows) @ matrix).float())
        return y if residual is None else y + residual
