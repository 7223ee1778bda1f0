"""The training step of the field."""

import math

import numpy as np
import torch
from torch import Tensor

from models.spl.backends.interface import Kernels
from models.spl.fields.hash_grid import ADAM_BETAS, Field
from models.spl.fields.occupancy_grid import OccupancyGrid, RaySamples
from models.spl.fields.renderer import SURFACE_THICKNESS_STEPS, TARGET_RANGE, LossConfig, RayBatch
from models.spl.fitting.ray_sampler import RaySampler
from models.spl.settings import ReconstructionSettings

LEARNING_RATES = (0.03, 0.01, 0.01)  # of the hash table and of the two layers of the heads
DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 4, 300


class FieldTrainer:
    """Fits a field to the rays of `sampler` with Adam.

    A step depends only on the seed, `completed_steps` and `state`, so resumed training gives the
    same result as uninterrupted training.
    """

    def __init__(
        self,
        sampler: RaySampler,
        occupancy: OccupancyGrid,
        loss_config: LossConfig,
        settings: ReconstructionSettings,
        kernels: Kernels,
    ) -> None:
        self.sampler, self.occupancy, self.loss_config = sampler, occupancy, loss_config
        self.kernels, self.seed, self.completed_steps = kernels, settings.seed, 0
        ray_count = len(sampler.training_indices)
        self.batch_size = int(np.clip(ray_count // 16, 256, 2048))
        default_steps = max(DEFAULT_EPOCHS * ray_count // self.batch_size, MIN_DEFAULT_STEPS)
        self.total_steps = settings.steps or default_steps
        self.field = _create_field(occupancy, settings).to(kernels.device)
        self.moments = [tensor.new_zeros(2, *tensor.shape) for tensor in self.field.parameters]
        # Moving averages of the waveform, localisation and partition losses.
        self.mean_losses = torch.zeros(3, device=kernels.device)

    @property
    def state(self) -> list[Tensor]:
        """The tensors that a step modifies, in checkpoint order."""
        tensors = *self.field.parameters, *self.moments, self.mean_losses
        return [tensor.detach() for tensor in tensors]

    def run_step(self) -> None:
        """Update the field from one random batch."""
        kernels = self.kernels
        batch, samples = self._sample_batch()
        parameters = [parameter.requires_grad_() for parameter in self.field.parameters]
        outputs = self.field(samples.points, kernels.encode_points, kernels.evaluate_heads)
        losses, grad_outputs = kernels.compute_losses(outputs, samples, batch, self.loss_config)
        gradients = torch.autograd.grad((outputs * grad_outputs).sum(), parameters)
        self.completed_steps += 1
        rate_factor = self._compute_rate_factor()
        with torch.no_grad():
            for parameter, gradient, moments, learning_rate in zip(
                parameters, gradients, self.moments, LEARNING_RATES, strict=True
            ):
                kernels.apply_adam_step(parameter, gradient, moments, learning_rate * rate_factor)
            self.mean_losses.lerp_(losses.mean(0), max(1 / self.completed_steps, 0.1))

    def _sample_batch(self) -> tuple[RayBatch, RaySamples]:
        """Draw jittered rays, and sample each up to the back of its last surface."""
        device, training_indices = self.kernels.device, self.sampler.training_indices
        rng = np.random.default_rng([self.seed, self.completed_steps])
        selected = np.sort(rng.integers(len(training_indices), size=self.batch_size))
        jitter = torch.from_numpy(rng.random((self.batch_size, 3), np.float32)).to(device)
        ray_indices = training_indices[torch.from_numpy(selected).to(device)]
        batch = self.sampler.create_batch(ray_indices, jitter[:, :2] - 0.5)
        near, far = batch.ray_attributes[:, TARGET_RANGE : TARGET_RANGE + 2].unbind(1)
        max_range = torch.fmax(near, far) + SURFACE_THICKNESS_STEPS
        return batch, self.kernels.march_rays(
            self.occupancy, batch.origins, batch.directions, jitter[:, 2], max_range
        )

    def _compute_rate_factor(self) -> float:
        """Return Adam's bias correction times a schedule that decays over the second half."""
        step = self.completed_steps
        bias_correction = math.sqrt(1 - ADAM_BETAS[1] ** step) / (1 - ADAM_BETAS[0] ** step)
        return bias_correction * min(1.0, 0.02 + 2 * (1 - step / self.total_steps))


def _create_field(occupancy: OccupancyGrid, settings: ReconstructionSettings) -> Field:
    """Size the hash table for the occupied volume, with the finest level at the pixel footprint."""
    cell_steps, pixel_steps = occupancy.cell_steps, occupancy.pixel_steps
    lattice_size = int(occupancy.cells.count_nonzero()) * (cell_steps / 2 / pixel_steps) ** 3
    table_size = 2 ** int(np.clip(round(math.log2(lattice_size)), 12, 20))
    coarsest_spacing = max(cell_steps * max(occupancy.cells.shape) / 8, 4 * pixel_steps)
    one_head = settings.heads == 1
    return Field.create_random(table_size, coarsest_spacing, pixel_steps, one_head, settings.seed)
