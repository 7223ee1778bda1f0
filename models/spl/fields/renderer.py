"""The reference transient renderer, with its three losses and the depth of each layer.

Along a ray, a layer has opacities α_i, transmittance T_i = Π_{j<i} (1 − α_j) and weights
w_i = T_i α_i. Light traverses the ray twice, so sample i returns the flux
radiance × (T_i² − T_{i+1}²) / r_i².

In shapes, R is the number of rays, N the number of samples, S the maximum number of samples on one
ray and L the number of bins in an echo window. An axis of length 2 is the layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from models.spl.fields.hash_grid import (
    FOREGROUND_RADIANCE,
    HIDDEN_DENSITY,
    HIDDEN_RADIANCE,
    SCREEN_DENSITY,
)
from models.spl.fields.occupancy_grid import NEAR_OPAQUE, NEAR_SCREEN, RaySamples
from models.spl.rays.ray_classes import EDGE, SCREEN_ONLY, SHARED_SURFACE, TWO_RETURNS
from models.spl.sensor.impulse_response import (
    HIDDEN,
    VISIBLE,
    ImpulseResponses,
    interpolate_response,
)

# Column indices of `RayBatch.ray_attributes`. The first five attributes have a column per layer.
TARGET_RANGE = 0  # steps; infinite if the layer is empty, NaN if unknown
TARGET_TOLERANCE = 2  # steps; the half-width of the localisation kernel
TARGET_WEIGHT = 4  # of the localisation loss
ECHO_RANGE = 6  # steps; infinite if the layer has no echo
ECHO_BIN = 8  # relative to the start of the first window
SECOND_WINDOW_OFFSET, BACKGROUND, GAIN, HIDDEN_FLUX, RAY_CLASS = range(10, 15)
ATTRIBUTE_COUNT = 15

SURFACE_THICKNESS_STEPS = 2.5  # the interval beyond a target range that is supervised as opaque
OPACITY_WEIGHT = 0.1  # of the opaque-interior and free-space terms of the localisation loss
PROBABILITY_FLOOR = 1e-3  # added before a logarithm, which bounds the gradient of outliers
MAX_FIELD_OUTPUT = 15.0  # in absolute value


class RayBatch(NamedTuple):
    """R training rays. Fluxes and counts are normalised by `EchoWindows.photons`."""

    origins: Tensor  # (R,3)
    directions: Tensor  # (R,3)
    ray_attributes: Tensor  # (R,ATTRIBUTE_COUNT)
    counts: Tensor  # (R,2L)
    exposure: Tensor  # (R,2L)


@dataclass(frozen=True)
class LossConfig:
    """The sensor model of the waveform loss, and the weights of the other two losses."""

    responses: ImpulseResponses
    bins_per_step: float
    localisation_weight: float
    partition_weight: float


def _pad_samples(outputs: Tensor, samples: RaySamples) -> tuple[Tensor, Tensor, Tensor]:
    """Return ranges (R,1,S), optical depths (R,2,S) and radiances (R,2,S), padded as empty."""
    sample_counts = samples.ray_offsets.diff()
    index = torch.arange(max(int(sample_counts.max()), 1), device=outputs.device)
    index = torch.where(
        index < sample_counts[:, None], samples.ray_offsets[:-1, None] + index, outputs.shape[1]
    )
    # On a GPU, the backward pass of `[:, index]` would accumulate all padding in one thread.
    values = pad(outputs, (0, 1)).index_select(1, index.flatten()).unflatten(1, index.shape)
    cell_flags = pad(samples.cell_flags, (0, 1))[index]
    values = values + (values.clamp(-MAX_FIELD_OUTPUT, MAX_FIELD_OUTPUT) - values).detach()
    hidden_depth = softplus(values[HIDDEN_DENSITY]) * (cell_flags & NEAR_OPAQUE > 0)
    screen_depth = softplus(values[SCREEN_DENSITY]) * (cell_flags & NEAR_SCREEN > 0)
    radiance = values[[FOREGROUND_RADIANCE, HIDDEN_RADIANCE]].exp().transpose(0, 1)
    ranges = pad(samples.ranges, (0, 1), value=1.0)[index]
    return ranges[:, None], torch.stack([screen_depth + hidden_depth, hidden_depth], 1), radiance


def _convolve_echoes(
    fluxes: Tensor,
    positions: Tensor,
    bins: Tensor,
    two_return_mask: Tensor,
    responses: ImpulseResponses,
) -> Tensor:
    """Return the transients (R,2,2L) at `bins` (R,2L) of `fluxes` (R,2,S) at `positions`.

    The hidden layer uses the hidden response on the rays in `two_return_mask`. The result is
    differentiable with respect to `fluxes`.
    """
    offsets, table = bins[:, None, None] - positions[..., None], responses.table.to(fluxes)
    response = interpolate_response(table[VISIBLE], responses.zero_bin_index, offsets)[0]
    hidden = interpolate_response(table[HIDDEN], responses.zero_bin_index, offsets[:, 1])[0]
    response[:, 1] = hidden.where(two_return_mask[:, None, None], response[:, 1])
    return (fluxes[..., None, :] @ response)[..., 0, :]


class RenderPasses(NamedTuple):
    """The two operations of the renderer that the Triton backend replaces."""

    pad_samples: Callable[[Tensor, RaySamples], tuple[Tensor, Tensor, Tensor]]
    convolve_echoes: Callable[[Tensor, Tensor, Tensor, Tensor, ImpulseResponses], Tensor]


REFERENCE_PASSES = RenderPasses(_pad_samples, _convolve_echoes)


def compute_losses(
    outputs: Tensor,
    samples: RaySamples,
    batch: RayBatch,
    config: LossConfig,
    passes: RenderPasses = REFERENCE_PASSES,
) -> tuple[Tensor, Tensor]:
    """Return the waveform, localisation and partition losses (R,3), and a gradient (4,N).

    The gradient is that of the weighted mean loss with respect to the field `outputs` (4,N).
    """
    outputs = outputs.detach().requires_grad_()
    ranges, optical_depth, radiance = passes.pad_samples(outputs, samples)
    transmittance = _compute_transmittance(optical_depth)
    weights, attributes = -transmittance.diff(), batch.ray_attributes[..., None]
    transients, stray_flux = _render_transients(
        ranges, transmittance, radiance, batch, config, passes
    )
    waveform = _compute_waveform_loss(transients, stray_flux, batch)
    localisation = _compute_localisation_loss(
        weights, optical_depth, transmittance[..., -1], ranges, attributes
    )
    partition = _compute_partition_loss(weights, ranges[:, 0], attributes)
    losses = torch.stack([waveform, localisation, partition], 1)
    total = losses @ losses.new_tensor([1, config.localisation_weight, config.partition_weight])
    return losses.detach(), torch.autograd.grad(total.mean(), outputs)[0]


def predict_counts(
    outputs: Tensor, samples: RaySamples, batch: RayBatch, config: LossConfig
) -> Tensor:
    """Return the expected normalised counts (R,2L) for the field `outputs`."""
    ranges, optical_depth, radiance = _pad_samples(outputs, samples)
    transmittance = _compute_transmittance(optical_depth)
    transients, _ = _render_transients(
        ranges, transmittance, radiance, batch, config, REFERENCE_PASSES
    )
    attributes = batch.ray_attributes[..., None]
    signal = transients[:, 0] + transients[:, 1] * (attributes[:, RAY_CLASS] == TWO_RETURNS)
    return batch.exposure * (signal + attributes[:, BACKGROUND])


def _compute_transmittance(optical_depth: Tensor) -> Tensor:
    return pad(-optical_depth.cumsum(-1), (1, 0)).exp()


def _render_transients(
    ranges: Tensor,
    transmittance: Tensor,
    radiance: Tensor,
    batch: RayBatch,
    config: LossConfig,
    passes: RenderPasses,
) -> tuple[Tensor, Tensor]:
    """Return the transients (R,2,2L), and the stray flux (R,2) over a pulse width from an echo."""
    attributes, responses = batch.ray_attributes[..., None], config.responses
    flux = radiance * -(transmittance**2).diff() * attributes[:, None, GAIN] / (ranges**2 + 1)
    two_return_mask = batch.ray_attributes[:, RAY_CLASS] == TWO_RETURNS
    # The attenuation by the screen varies by ray, so rescale to the measured hidden flux.
    attenuation = batch.ray_attributes[:, HIDDEN_FLUX] / (flux[:, 1].sum(-1) + 1e-9)
    scale = torch.stack([torch.ones_like(attenuation), attenuation.where(two_return_mask, 1)], 1)
    flux = flux * scale[..., None]

    delay = (ranges - attributes[:, ECHO_RANGE : ECHO_RANGE + 2]) * config.bins_per_step
    echo_mask = delay.abs() < responses.width
    positions = attributes[:, ECHO_BIN : ECHO_BIN + 2] + delay.where(echo_mask, 0)
    window = torch.arange(batch.counts.shape[1] // 2, device=ranges.device).expand(len(flux), -1)
    bins = torch.cat([window, window + attributes[:, SECOND_WINDOW_OFFSET]], 1)
    transients = passes.convolve_echoes(
        flux * echo_mask, positions, bins, two_return_mask, responses
    )
    return transients, (flux * ~echo_mask).sum(-1)


def _compute_waveform_loss(transients: Tensor, stray_flux: Tensor, batch: RayBatch) -> Tensor:
    """Compare two returns with the sum of both layers, and a shared return with each layer."""
    foreground, hidden = transients.unbind(1)
    foreground_stray, hidden_stray = stray_flux.unbind(1)
    attributes, ray_class = batch.ray_attributes[..., None], batch.ray_attributes[:, RAY_CLASS]

    def compute_log_deviance(transient: Tensor, stray: Tensor) -> Tensor:
        mean = batch.exposure * (transient + attributes[:, BACKGROUND]) + 1e-12
        log_ratio = torch.xlogy(batch.counts, batch.counts) - batch.counts * mean.log()
        return ((mean - batch.counts + log_ratio).sum(1) + stray).log1p()

    foreground_loss = compute_log_deviance(foreground, foreground_stray)
    shared_loss = (foreground_loss + compute_log_deviance(hidden, hidden_stray)) / 2
    loss = shared_loss.where(ray_class <= SHARED_SURFACE, foreground_loss)
    two_return_loss = compute_log_deviance(foreground + hidden, foreground_stray + hidden_stray)
    return two_return_loss.where(ray_class == TWO_RETURNS, loss) * (ray_class != EDGE)


def _compute_localisation_loss(
    weights: Tensor,
    optical_depth: Tensor,
    final_transmittance: Tensor,
    ranges: Tensor,
    attributes: Tensor,
) -> Tensor:
    """Return −ln P(the ray terminates at its target), or −ln P(it escapes) for an empty layer."""
    target = attributes[:, TARGET_RANGE : TARGET_RANGE + 2]
    tolerance = attributes[:, TARGET_TOLERANCE : TARGET_TOLERANCE + 2]
    offset = ranges - target.nan_to_num(1e9, 1e9)
    hit_probability = (weights / (1 + (offset / tolerance) ** 2)).sum(-1)
    probability = hit_probability.where(target[..., 0].isfinite(), final_transmittance)
    interior_mask = (offset > 0.5) & (offset < SURFACE_THICKNESS_STEPS) & (optical_depth > 0)
    interior_loss = -(interior_mask * (PROBABILITY_FLOOR - (-optical_depth).expm1()).log()).sum(-1)
    # Unlike that of `probability`, this gradient does not vanish for a fully opaque sample.
    free_space_loss = (optical_depth * (offset < -1 - tolerance)).sum(-1)
    opacity_loss = OPACITY_WEIGHT * (interior_loss + free_space_loss)
    loss = opacity_loss - (probability + PROBABILITY_FLOOR).log()
    return (loss * attributes[:, TARGET_WEIGHT : TARGET_WEIGHT + 2, 0]).sum(1)


def _compute_partition_loss(weights: Tensor, ranges: Tensor, attributes: Tensor) -> Tensor:
    """Sum each layer's weight on the other's side of the target midpoint, and their overlap."""
    near, far = attributes[:, TARGET_RANGE], attributes[:, TARGET_RANGE + 1]
    far_mask = ranges > ((near + far) / 2).where(far.isfinite(), near + SURFACE_THICKNESS_STEPS)
    foreground, hidden = weights.unbind(1)
    loss = (foreground * far_mask + hidden * ~far_mask + foreground * hidden).sum(1)
    ray_class = attributes[:, RAY_CLASS, 0]
    return loss * ((ray_class == TWO_RETURNS) | (ray_class == SCREEN_ONLY))


def compute_depths(
    outputs: Tensor,
    samples: RaySamples,
    quantiles: tuple[float, float],
    passes: RenderPasses = REFERENCE_PASSES,
) -> Tensor:
    """Return the range (R,2) at which each layer's cumulative weight reaches its quantile, or NaN.

    The logit of the cumulative weight is interpolated between samples. A sample represents the
    step centred on it, so the field becomes opaque half a step before a surface.
    """
    ranges, optical_depth, _ = passes.pad_samples(outputs, samples)
    cumulative_depth = optical_depth.cumsum(-1).clamp(1e-7, 30)
    threshold = cumulative_depth.new_tensor(quantiles).logit()[:, None]
    logit = pad(cumulative_depth.expm1().log() - threshold, (1, 0), value=-20)
    index = (logit[..., 1:] >= 0).byte().argmax(-1, keepdim=True)
    logit_before, logit_after = logit.gather(-1, index), logit.gather(-1, index + 1)
    padded_ranges = pad(ranges, (1, 0), value=-9).expand(-1, 2, -1)
    range_before, range_after = padded_ranges.gather(-1, index), padded_ranges.gather(-1, index + 1)
    overshoot = logit_after / (logit_after - logit_before)
    overshoot = overshoot.where(range_after - range_before < 1.5, 0.5)
    return (range_after - overshoot + 0.5).where(logit_after >= 0, torch.nan)[..., 0]
