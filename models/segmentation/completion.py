"""Scene-completion inference: from one sweep to a labelled voxel grid."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from models.array_types import Array
from models.geometry.completion_grid import GRID_SHAPE
from models.geometry.voxel_indices import EMPTY_CLASS, compute_in_bounds_mask, compute_voxel_indices
from models.js3c.features import NetworkInput
from models.js3c.joint_network import CompletionConfig, CropInput, JointNetwork
from models.js3c.serialisation.manifest import Manifest
from models.js3c.serialisation.weights import require_matching_shapes
from models.js3c.voxelisation import convert_to_voxel_units
from models.runtime.options import RuntimeOptions
from models.sparse.registry import create_training_engine


class Completer:
    """Runs a joint network over the completion grid, in crops of the size it was trained on."""

    def __init__(
        self,
        manifest: Manifest,
        config: CompletionConfig,
        state: Mapping[str, Tensor],
        runtime: RuntimeOptions,
    ) -> None:
        self.manifest, self.config = manifest, config
        self.engine = create_training_engine(runtime)
        network = JointNetwork(manifest.architecture, len(manifest.scheme.categories), config)
        require_matching_shapes(state, network.state_dict())
        network.load_state_dict(state)
        self.network = network.to(self.engine.device).eval()

    @torch.no_grad()
    def complete_scene(
        self, xyz: Array, intensity: Array | None, z_offset: int = 0
    ) -> tuple[Array, Array]:
        """Return the grids of completion classes and confidence for (N, 3) sensor-frame points."""
        device, size = self.engine.device, self.config.crop_size
        position = convert_to_voxel_units(xyz, self.manifest.architecture.voxels_per_metre)
        network_input = NetworkInput(
            position.to(device), None if intensity is None else torch.tensor(intensity).to(device)
        )
        output, point_rows = self.network.segment_inputs(self.engine, [network_input])
        indices = compute_voxel_indices(xyz.T, z_offset)
        grid, crop_shape = np.full(GRID_SHAPE, EMPTY_CLASS, np.int16), (size, size, GRID_SHAPE[2])
        confidence = np.zeros(GRID_SHAPE, np.float32)
        # Crops overlap by two margins. Each one writes everything except its own leading margins.
        margin = size // 8
        starts = [*range(0, GRID_SHAPE[0] - size, size - 2 * margin), GRID_SHAPE[0] - size]
        for x in starts:
            strip_points = np.flatnonzero((indices[0] >= x) & (indices[0] < x + size))
            for y in starts:
                local_indices = indices[:, strip_points] - [[x], [y], [0]]
                mask = compute_in_bounds_mask(local_indices, crop_shape)
                if not mask.any():  # Training crops always contain points.
                    continue
                rows = point_rows[torch.tensor(strip_points[mask]).to(device)]
                crop = CropInput((x, y), rows, torch.tensor(local_indices[:, mask].T).to(device))
                logits = self.network.complete_crops(self.engine, output, [crop], crop_shape)[0]
                i, j = margin * (x > 0), margin * (y > 0)
                region = np.s_[x + i : x + size, y + j : y + size]
                best = logits[i:, j:].float().softmax(3).max(3)
                confidence[region], grid[region] = (
                    best.values.cpu().numpy(),
                    best.indices.cpu().numpy(),
                )
        return grid, confidence
