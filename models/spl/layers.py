"""Renders the fitted field as foreground and hidden depth maps, from any pose."""

from dataclasses import dataclass

import numpy as np
import torch

from models.array_types import Array
from models.spl.backends.interface import Kernels
from models.spl.fields.hash_grid import Field
from models.spl.fields.occupancy_grid import MEASURED, OccupancyGrid
from models.spl.job import ProgressCallback, ignore_progress
from models.spl.rays.ray_classes import SCREEN_ONLY, SHARED_SURFACE, RayClassification

RAYS_PER_CHUNK = 4096
MIN_LAYER_SEPARATION_STEPS = 1.5  # Closer layers are merged into one surface.


@dataclass(frozen=True)
class Layers:
    """Depth maps (poses, H, W) in metres along the ray, with NaN where there is no surface."""

    foreground: Array
    hidden: Array
    hidden_support: Array  # True where a captured ray had an echo from the hidden surface.


@torch.no_grad()
def render_layers(
    field: Field,
    occupancy: OccupancyGrid,
    poses: Array,
    rays: Array,
    kernels: Kernels,
    report_progress: ProgressCallback = ignore_progress,
) -> Layers:
    """Render both layers from each of the sensor-to-world `poses` (N, 4, 4).

    `rays` (H, W, 3) contains unit vectors in the sensor frame. Pixels with NaN rays are skipped.
    """
    depths = np.full((2, len(poses), *rays.shape[:2]), np.nan, np.float32)
    support = np.zeros(depths.shape[1:], bool)
    valid_mask = np.isfinite(rays).all(-1)
    # With one head, a single density contains both surfaces, at different cumulative weights.
    weight_quantiles = (0.25, 0.75) if field.one_head else (0.5, 0.5)
    for view, origin in enumerate(occupancy.compute_origins(poses).to(kernels.device)):
        world_rays = torch.from_numpy(rays[valid_mask] @ poses[view, :3, :3].T).to(origin)
        chunk_depths = []
        for directions in world_rays.split(RAYS_PER_CHUNK):
            sample_offsets = origin.new_full((len(directions),), 0.5)
            max_ranges = torch.full_like(sample_offsets, torch.inf)
            samples = kernels.march_rays(
                occupancy, origin.expand_as(directions), directions, sample_offsets, max_ranges
            )
            field_outputs = field(samples.points, kernels.encode_points, kernels.evaluate_heads)
            chunk_depths.append(kernels.compute_depths(field_outputs, samples, weight_quantiles))
            view_fraction = min(len(chunk_depths) * RAYS_PER_CHUNK / len(world_rays), 1)
            report_progress((view + view_fraction) / len(poses))
        foreground, hidden = torch.cat(chunk_depths).unbind(1)
        hidden = foreground.where(hidden - foreground < MIN_LAYER_SEPARATION_STEPS, hidden)
        probe_ranges = hidden[:, None] + hidden.new_tensor([-0.5, 0, 0.5]) * occupancy.cell_steps
        flags = occupancy.get_cell_flags(origin + probe_ranges[..., None] * world_rays[:, None])
        support[view, valid_mask] = (flags & MEASURED > 0).any(1).cpu().numpy()
        depths_in_steps = torch.stack([foreground, hidden]).cpu().numpy()
        depths[:, view, valid_mask] = depths_in_steps * occupancy.step_metres
    return Layers(depths[0], depths[1], support)


def complete_anchors(
    classification: RayClassification, layers: Layers, min_separation: float
) -> Array:
    """Return the anchors (V, H, W, 2), with some far anchors taken from the hidden layer.

    This applies where a single return is on the screen and the hidden layer is at least
    `min_separation` metres behind it, and where ray classification replaced the far echo.
    """
    anchors, ray_class = classification.anchors.copy(), classification.ray_class
    near, far, far_target = anchors[..., 0], anchors[..., 1], classification.target_range[..., 1]
    foreground, hidden = layers.foreground[: len(anchors)], layers.hidden[: len(anchors)]

    single_return_mask = (ray_class == SHARED_SURFACE) | (ray_class == SCREEN_ONLY)
    occluded_mask = single_return_mask & (abs(foreground - near) < min_separation)
    occluded_mask &= (hidden > foreground) & (hidden > near + min_separation)
    # A distant echo would have been resolved, so it also needs support from neighbouring rays.
    occluded_mask &= (hidden < foreground + 6 * min_separation) | (
        abs(far_target - hidden) < 4 * min_separation
    )
    replaced_mask = (abs(far_target - far) > 2 * min_separation) & (hidden > near)
    update_mask = occluded_mask | replaced_mask
    anchors[update_mask, 1] = hidden[update_mask]
    return anchors
