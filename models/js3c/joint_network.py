"""The complete JS3C-Net: the segmentation network and an optional scene-completion branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.geometry.completion_grid import GRID_SHAPE
from models.js3c.architecture import Architecture
from models.js3c.batch_renorm import convert_to_batch_renorm
from models.js3c.completion import CompletionNet, pool_points
from models.js3c.features import NetworkInput
from models.js3c.network import NetworkOutput, SegmentationNet
from models.js3c.voxelisation import voxelise_batch
from models.sparse.engine import Engine

KITTI_GROUND_Z_M = -1.8


@dataclass(frozen=True)
class CompletionConfig:
    """The structure of a completion branch."""

    crop_size: int  # The crop's extent along x and y, in voxels of the completion grid.
    interaction: bool  # Whether point-voxel interaction is applied.
    ground_z_m: float = KITTI_GROUND_Z_M  # The ground level in the training sweeps.


class CropInput(NamedTuple):
    """The points in one crop of the completion grid."""

    corner: tuple[int, int]  # The crop's first x and y index in the grid.
    output_rows: Tensor  # (M,) each point's row in the segmentation output.
    voxel_indices: Tensor  # (M, 3), relative to `corner`.


class JointNetwork(nn.Module):
    def __init__(
        self, architecture: Architecture, class_count: int, completion: CompletionConfig | None
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.segmentation = SegmentationNet(architecture, class_count)
        self.completion = None
        if completion:
            self.completion = CompletionNet(
                class_count, architecture.widths[0], architecture.embedding, completion.interaction
            )
            if completion.crop_size < GRID_SHAPE[0]:
                convert_to_batch_renorm(self.completion)

    def segment_inputs(
        self, engine: Engine[Any], inputs: Sequence[NetworkInput], per_point: bool = False
    ) -> tuple[NetworkOutput, Tensor]:
        """Return the output, with one row per voxel or per point, and each point's row in it."""
        features, plan = voxelise_batch(inputs, self.architecture, engine)
        if not per_point:
            return self.segmentation(engine, features, plan), plan.point_to_voxel
        output = self.segmentation(engine, features, plan, plan.point_to_voxel)
        return output, torch.arange(len(output.logits), device=engine.device)

    def complete_crops(
        self,
        engine: Engine[Any],
        output: NetworkOutput,
        crops: Sequence[CropInput],
        shape: Sequence[int],
    ) -> Tensor:
        """Return (crops, *shape, classes + 1) completion logits from the segmentation `output`."""
        assert self.completion is not None
        sources = output if self.architecture.embedding else [output.features]
        pooled_crops = []
        for crop in crops:
            features = torch.cat([x.index_select(0, crop.output_rows) for x in sources], dim=1)
            pooled_crops.append(pool_points(crop.voxel_indices, features, crop.corner))
        dtype = torch.float16 if engine.precision == "fp16" else torch.bfloat16
        with torch.autocast(engine.device.type, dtype, enabled=engine.precision != "fp32"):
            logits: Tensor = self.completion(pooled_crops, shape)
        return logits
