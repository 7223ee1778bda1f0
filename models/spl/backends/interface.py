"""The performance-critical operations of a reconstruction, which each backend implements."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.spl.fields import hash_grid, occupancy_grid, renderer
from models.spl.fields.hash_grid import FieldKernel
from models.spl.fields.occupancy_grid import OccupancyGrid, RaySamples
from models.spl.fields.renderer import LossConfig, RayBatch
from models.spl.sensor import echo_search, pileup
from models.spl.sensor.echo_search import SearchKernel
from models.spl.sensor.pileup import Pileup

type MarchKernel = Callable[[OccupancyGrid, Tensor, Tensor, Tensor, Tensor], RaySamples]
type LossKernel = Callable[[Tensor, RaySamples, RayBatch, LossConfig], tuple[Tensor, Tensor]]
type DepthKernel = Callable[[Tensor, RaySamples, tuple[float, float]], Tensor]


@dataclass(frozen=True)
class Kernels:
    """Functions that take and return tensors on `device`.

    The defaults are the torch reference implementations, which run on any device.
    """

    name: str = "torch"
    device: torch.device = torch.device("cpu")
    chunk_bins: int = 2**22  # summed over the rays of one `search_echoes` call
    compute_exposure: Callable[[Tensor, Pileup], Tensor] = pileup.compute_exposure
    search_echoes: SearchKernel = echo_search.search_echoes
    march_rays: MarchKernel = occupancy_grid.march_rays
    encode_points: FieldKernel = hash_grid.encode_points
    evaluate_heads: FieldKernel = hash_grid.evaluate_heads
    compute_losses: LossKernel = renderer.compute_losses
    apply_adam_step: Callable[[Tensor, Tensor, Tensor, float], None] = hash_grid.apply_adam_step
    compute_depths: DepthKernel = renderer.compute_depths
