"""The training data of the field: echo windows, ray attributes and batches of jittered rays."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from models.array_types import Array
from models.spl.echoes.detection import Echoes, HistogramBlock
from models.spl.fields.occupancy_grid import OccupancyGrid
from models.spl.fields.renderer import (
    ATTRIBUTE_COUNT,
    BACKGROUND,
    ECHO_BIN,
    ECHO_RANGE,
    GAIN,
    HIDDEN_FLUX,
    RAY_CLASS,
    SECOND_WINDOW_OFFSET,
    TARGET_RANGE,
    TARGET_TOLERANCE,
    TARGET_WEIGHT,
    RayBatch,
)
from models.spl.rays.ray_classes import (
    IGNORED,
    NO_RETURN,
    SCREEN_ONLY,
    SHARED_SURFACE,
    TWO_RETURNS,
    RayClassification,
)
from models.spl.rays.surfaces import compute_ray_differentials
from models.spl.sensor.impulse_response import ImpulseResponses

PHOTON_OFFSET = 100  # added to the normalisation of a ray, which downweights noisy waveforms
INFERRED_TARGET_WEIGHT = 0.3  # of an inferred target range, or of the absence of a return
MIN_TOLERANCE_STEPS = 0.6  # added in quadrature to the error of a target range


@dataclass(frozen=True)
class EchoWindows:
    """The L bins around each of the two echoes of a ray. The waveform loss reads no other bins."""

    start_bins: Array  # (V,H,W,2); the second window never overlaps the first
    photons: Array  # (V,H,W) the sum over both windows, plus PHOTON_OFFSET
    counts: Array  # (V,H,W,2L) float16, divided by `photons`
    exposure: Array  # (V,H,W,2L) float16

    @classmethod
    def create_empty(cls, shape: tuple[int, ...], responses: ImpulseResponses) -> "EchoWindows":
        first_tap, end_tap = responses.core_taps
        counts, exposure = np.zeros((2, *shape, 2 * (end_tap - first_tap)), np.float16)
        return cls(np.zeros((*shape, 2), np.int32), np.ones(shape, np.float32), counts, exposure)

    def extract_block(
        self, block: HistogramBlock, echoes: Echoes, responses: ImpulseResponses
    ) -> None:
        """Copy the windows of the rays in `block` into this object."""
        rows, window_size = (block.view, block.rows), self.counts.shape[-1] // 2
        position, start_bins = echoes.position[rows], self.start_bins[rows]
        centre_bins = np.nan_to_num(position).round()
        start_bins[:] = centre_bins - responses.zero_bin_index + responses.core_taps[0]
        start_bins[..., 1] = np.maximum(start_bins[..., 1], start_bins[..., 0] + window_size)
        bins = start_bins[..., None] + np.arange(window_size)
        valid_mask = np.isfinite(position)[..., None] & (bins >= 0) & (bins < block.counts.shape[1])
        device = block.counts.device
        index = torch.from_numpy((bins * valid_mask).reshape(-1, 2 * window_size)).to(device)
        mask = torch.from_numpy(valid_mask).to(device).view_as(index)
        counts = block.counts.gather(1, index) * mask
        photons = counts.sum(1) + PHOTON_OFFSET
        for target, values in (
            (self.photons, photons),
            (self.counts, (counts / photons[:, None]).half()),
            (self.exposure, (block.exposure.gather(1, index) * mask).half()),
        ):
            target[rows] = values.cpu().numpy().reshape(target[rows].shape)


@dataclass(frozen=True)
class RaySampler:
    """The V·H·W rays of a capture, as tensors on the device."""

    radiance_unit: float  # photons × steps² for a radiance of 1
    training_indices: Tensor  # the rays whose class is not IGNORED
    ray_attributes: Tensor  # (rays,ATTRIBUTE_COUNT)
    slope: Tensor  # (rays,layer,axis)
    counts: Tensor  # (rays,2L)
    exposure: Tensor  # (rays,2L)
    pixel_frames: Tensor  # (H·W,3,3) the direction, and its differentials per row and per column
    rotations: Tensor  # (V,3,3)
    origins: Tensor  # (V,3)

    def create_batch(self, ray_indices: Tensor, pixel_offsets: Tensor) -> RayBatch:
        """Return the rays `ray_indices`, displaced within their pixels by `pixel_offsets` (R,2).

        Their ranges follow the surface slopes, so the field is also supervised between pixels.
        """
        pixel_count = len(self.pixel_frames)
        view, frames = ray_indices // pixel_count, self.pixel_frames[ray_indices % pixel_count]
        local_directions = frames[:, 0] + (frames[:, 1:] * pixel_offsets[..., None]).sum(1)
        directions = (self.rotations[view] * local_directions[:, None]).sum(2)
        directions = directions / directions.norm(dim=1, keepdim=True)
        attributes = self.ray_attributes.index_select(0, ray_indices)
        range_divisor = 1 + (self.slope[ray_indices] * pixel_offsets[:, None]).sum(2)
        attributes[:, TARGET_RANGE : TARGET_RANGE + 2] /= range_divisor
        attributes[:, ECHO_RANGE : ECHO_RANGE + 2] /= range_divisor
        counts = self.counts.index_select(0, ray_indices).float()
        exposure = self.exposure.index_select(0, ray_indices).float()
        return RayBatch(self.origins[view], directions, attributes, counts, exposure)


def build_ray_sampler(
    classification: RayClassification,
    echoes: Echoes,
    windows: EchoWindows,
    occupancy: OccupancyGrid,
    rays: Array,
    poses: Array,
    device: torch.device,
) -> RaySampler:
    """Flatten the observations of all views, and copy them to `device`."""
    ray_class = classification.ray_class
    attributes, radiance_unit = _compute_ray_attributes(
        classification, echoes, windows, occupancy.step_metres
    )
    pixel_frames = np.concatenate([rays[:, :, None], compute_ray_differentials(rays)], 2)
    per_ray_arrays = attributes, classification.slope, windows.counts, windows.exposure
    arrays = (
        np.flatnonzero(ray_class != IGNORED),
        *(array.reshape(ray_class.size, *array.shape[3:]) for array in per_ray_arrays),
        pixel_frames.reshape(-1, 3, 3).astype(np.float32),
        poses[:, :3, :3].astype(np.float32),
        occupancy.compute_origins(poses).numpy(),
    )
    return RaySampler(radiance_unit, *(torch.from_numpy(array).to(device) for array in arrays))


def _compute_ray_attributes(
    classification: RayClassification, echoes: Echoes, windows: EchoWindows, step_metres: float
) -> tuple[Array, float]:
    """Return the attributes (V,H,W,ATTRIBUTE_COUNT) and the radiance unit."""
    ray_class, start_bins = classification.ray_class, windows.start_bins
    attributes = np.zeros((*ray_class.shape, ATTRIBUTE_COUNT), np.float32)
    target, tolerance, weight, echo_range, echo_bin = (
        attributes[..., column : column + 2]
        for column in (TARGET_RANGE, TARGET_TOLERANCE, TARGET_WEIGHT, ECHO_RANGE, ECHO_BIN)
    )
    target[:] = classification.target_range / step_metres
    error_steps = np.nan_to_num(classification.range_error) / step_metres
    tolerance[:] = np.hypot(error_steps, MIN_TOLERANCE_STEPS)
    weight[:] = np.where(np.isinf(target), INFERRED_TARGET_WEIGHT, np.isfinite(target))
    weight[ray_class == SCREEN_ONLY, 1] *= INFERRED_TARGET_WEIGHT
    echo_range[:] = np.nan_to_num(classification.anchors / step_metres, nan=np.inf)
    echo_bin[:] = np.nan_to_num(echoes.position - start_bins[..., :1])
    shared_mask = ray_class == SHARED_SURFACE
    for layer_values in (echo_range, echo_bin):
        layer_values[shared_mask, 1] = layer_values[shared_mask, 0]

    echo_mask = np.isfinite(echo_range[..., 0])
    radiance_unit = float(np.median(echoes.amplitude[echo_mask, 0] * echo_range[echo_mask, 0] ** 2))
    median_photons = np.median(windows.photons[echo_mask])
    photons = np.where(ray_class == NO_RETURN, median_photons, windows.photons)
    hidden_flux = echoes.amplitude[..., 1] / photons
    attributes[..., SECOND_WINDOW_OFFSET] = start_bins[..., 1] - start_bins[..., 0]
    attributes[..., BACKGROUND] = echoes.background / photons
    attributes[..., GAIN] = radiance_unit / photons
    attributes[..., HIDDEN_FLUX] = np.where(ray_class == TWO_RETURNS, hidden_flux, 0)
    attributes[..., RAY_CLASS] = ray_class
    return attributes, radiance_unit
