"""The occupancy grid, which restricts ray samples to the cells at and next to the target ranges.

The field, the renderer and the trainer measure lengths in *steps*, the spacing of samples along a
ray. Their coordinate origin is the minimum corner of the grid.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from models.array_types import Array
from models.errors import InputError, LimitError
from models.spl.rays.ray_classes import SCREEN_ONLY, TWO_RETURNS, RayClassification
from models.spl.rays.surfaces import compute_ray_differentials

NEAR_SCREEN, NEAR_OPAQUE, MEASURED = 1, 2, 4  # the bit flags of a cell
MAX_CELL_COUNT = 2**25
MAX_STEPS_PER_CELL = 2048  # bounds the number of samples that one occupied cell adds to a ray
# The (row, column) offsets at which a pixel is projected into the grid. The centre is first.
SUBPIXEL_OFFSETS = np.array([(0, 0), (-0.33, -0.33), (-0.33, 0.33), (0.33, -0.33), (0.33, 0.33)])


@dataclass(frozen=True)
class OccupancyGrid:
    """An axis-aligned grid of bit flags. A cell without flags is empty space."""

    cells: Tensor  # (X,Y,Z) uint8
    corner: Array  # the minimum corner in world coordinates, in metres
    step_metres: float
    cell_steps: float  # the side of a cell
    pixel_steps: float  # the median pixel footprint

    def compute_origins(self, poses: Array) -> Tensor:
        """Return the sensor positions (V,3) of `poses` in grid coordinates."""
        return torch.from_numpy((poses[:, :3, 3] - self.corner) / self.step_metres).float()

    def get_cell_flags(self, points: Tensor) -> Tensor:
        """Return the flags of the cells that contain `points` (…,3), and 0 outside the grid."""
        index = (points.nan_to_num(-1.0, -1.0, -1.0) / self.cell_steps).floor().long()
        in_bounds_mask = ((index >= 0) & (index < index.new_tensor(self.cells.shape))).all(-1)
        return self.cells[(index * in_bounds_mask[..., None]).unbind(-1)] * in_bounds_mask


class RaySamples(NamedTuple):
    """N samples on R rays, packed by ray and then by increasing range."""

    ray_offsets: Tensor  # (R+1) int64, the index of the first sample of each ray
    ranges: Tensor  # (N)
    cell_flags: Tensor  # (N) uint8
    points: Tensor  # (3,N)


class _TargetProjector:
    """Converts the target ranges of pixels to world points on their slanted surfaces."""

    def __init__(self, classification: RayClassification, rays: Array, poses: Array) -> None:
        self.classification, self.rays, self.poses = classification, rays, poses
        self.differentials = compute_ray_differentials(rays)
        self.valid_mask = np.isfinite(classification.target_range)

    def project_pixels(self, view: int, layer: int, mask: Array, offsets: Array) -> Array:
        """Return the points (S,n,3) at `offsets` (S,2) within the n pixels of `mask`."""
        directions = self.rays[mask] + np.einsum("sa,nax->snx", offsets, self.differentials[mask])
        range_divisor = 1 + offsets @ self.classification.slope[view, mask, layer].T
        ranges = self.classification.target_range[view, mask, layer] / range_divisor
        pose = self.poses[view]
        return np.asarray((directions * ranges[..., None]) @ pose[:3, :3].T + pose[:3, 3])

    def compute_footprints(self) -> Array:
        """Return the pixel footprint in metres at every valid target range."""
        pixel_pitch = np.linalg.norm(self.differentials, axis=-1).max(-1)
        ranges = np.where(self.valid_mask, self.classification.target_range, 0)
        return np.asarray((ranges * pixel_pitch[..., None])[self.valid_mask])

    def compute_bounds(self) -> tuple[Array, Array]:
        """Return the minimum and the maximum world coordinates of the pixel centres."""
        lower, upper = np.full(3, np.inf), np.full(3, -np.inf)
        for view, layer in np.argwhere(self.valid_mask.any((1, 2))):
            mask = self.valid_mask[view, ..., layer]
            points = self.project_pixels(view, layer, mask, SUBPIXEL_OFFSETS[:1])[0]
            lower, upper = np.minimum(lower, points.min(0)), np.maximum(upper, points.max(0))
        return lower, upper


def build_occupancy_grid(
    classification: RayClassification,
    rays: Array,
    poses: Array,
    pulse_width_metres: float,
    head_count: int,
) -> OccupancyGrid:
    """Choose the step and the cell size, and flag the cells around every target range."""
    projector = _TargetProjector(classification, rays, poses)
    if not projector.valid_mask.any():
        raise InputError(
            "`histograms` contains no echo above the background at a positive range: check "
            "`zero_bin`, and that the last axis is time"
        )
    median_footprint, large_footprint = np.quantile(projector.compute_footprints(), [0.5, 0.95])
    step_metres = float(np.clip(median_footprint, pulse_width_metres / 24, pulse_width_metres / 6))
    lower, upper = projector.compute_bounds()
    cell_metres = max(2 * step_metres, float(large_footprint) / 3)
    while np.prod((upper - lower) / cell_metres + 8) > MAX_CELL_COUNT:
        cell_metres *= 1.1
    if cell_metres > MAX_STEPS_PER_CELL * step_metres:
        raise LimitError(
            f"the scene spans {(upper - lower).max():,.0f} m with a pixel footprint of "
            f"{large_footprint:.3g} m, which exceeds the limit for a pulse width of "
            f"{pulse_width_metres:.2g} m: check `poses`, `zero_bin` and the field of view"
        )
    corner, shape = lower - 3 * cell_metres, ((upper - lower) / cell_metres).astype(int) + 7
    cells = torch.from_numpy(_flag_cells(projector, corner, shape, cell_metres, head_count))
    pixel_steps = max(median_footprint / step_metres, 1.0)
    return OccupancyGrid(cells, corner, step_metres, cell_metres / step_metres, pixel_steps)


def _flag_cells(
    projector: _TargetProjector, corner: Array, shape: Array, cell_metres: float, head_count: int
) -> Array:
    screen, inferred, measured = np.zeros((3, *shape), bool)
    for view, ray_class in enumerate(projector.classification.ray_class):
        screen_only_mask, hidden_mask = ray_class == SCREEN_ONLY, projector.valid_mask[view, ..., 1]
        # With one head, the density of the hidden head also represents the screen.
        for volume, layer, mask in (
            (
                screen if head_count == 2 else inferred,
                0,
                screen_only_mask | (ray_class == TWO_RETURNS),
            ),
            (inferred, 1, hidden_mask & screen_only_mask),
            (measured, 1, hidden_mask & ~screen_only_mask),
        ):
            points = projector.project_pixels(view, layer, mask, SUBPIXEL_OFFSETS)
            index = ((points - corner) / cell_metres).astype(int)
            volume[*index.clip(0, shape - 1).reshape(-1, 3).T] = True
    near_screen, near_opaque = ndimage.maximum_filter([screen, inferred | measured], (1, 3, 3, 3))
    cells = np.zeros(shape, np.uint8)
    for flag, mask in (
        (NEAR_SCREEN, near_screen),
        (NEAR_OPAQUE, near_opaque),
        (MEASURED, measured),
    ):
        cells[mask] |= flag
    return cells


def march_rays(
    grid: OccupancyGrid, origins: Tensor, directions: Tensor, phase: Tensor, max_range: Tensor
) -> RaySamples:
    """Sample rays (R,3) in occupied cells, at ranges `phase`, `phase` + 1, … below `max_range`."""
    extent = origins.new_tensor(grid.cells.shape) * grid.cell_steps
    slab_ranges = torch.stack([-origins, extent - origins])
    slab_ranges = slab_ranges / directions.where(directions.abs() > 1e-9, 1e-9)
    first_step = (slab_ranges.amin(0).amax(1) - phase).clamp_min(0).ceil()
    exit_range = slab_ranges.amax(0).amin(1).minimum(max_range)
    step_count = int((exit_range - first_step).max().clamp_min(0)) + 1
    ranges = (first_step + phase)[:, None] + torch.arange(step_count, device=origins.device)
    points = origins[:, None] + ranges[..., None] * directions[:, None]
    cell_flags = grid.get_cell_flags(points) * (ranges < exit_range[:, None])
    ray_offsets = torch.nn.functional.pad((cell_flags > 0).sum(1).cumsum(0), (1, 0))
    occupied = cell_flags.nonzero(as_tuple=True)
    return RaySamples(
        ray_offsets, ranges[occupied], cell_flags[occupied], points[occupied].T.contiguous()
    )
