"""Detection of weak echoes in the summed histograms of similar neighbouring rays."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from models.array_types import Array
from models.spl.backends.interface import Kernels
from models.spl.echoes.filtering import (
    ECHO_AMPLITUDE,
    ECHO_POSITION,
    ECHO_SIGNIFICANCE,
    HIGH_SIGNIFICANCE,
)
from models.spl.job import ProgressCallback
from models.spl.rays.neighbourhood import iterate_offsets, shift_image
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BACKGROUND,
    ECHO_COUNT,
    EVIDENCE,
    FIT_COLUMN_COUNT,
    PARAMETER_COUNT,
    POSITION,
    POSITION_ERROR,
    SearchCriteria,
    compute_expected_rate,
)
from models.spl.sensor.impulse_response import ImpulseResponses

POOLED_PENALTY_FACTOR = 2.2  # overlapping pools have correlated false detections
# The maximum decrease in a ray's own log-likelihood from a pooled near echo and a pooled far echo.
# The screen is assumed to be continuous, whereas the hidden scene has edges.
MAX_LIKELIHOOD_DECREASE = (7.0, 1.5)


@dataclass(frozen=True)
class PooledSearch:
    """The echo search over pools of rays, in a block of rows. `echoes` are lists (H,W,2,4)."""

    counts: Tensor  # (H·W,B)
    exposure: Tensor  # (H·W,B)
    background: Array  # (H,W)
    backscatter: Array  # (H·W,K)
    nonzero_mask: Array  # (H,W)
    responses: ImpulseResponses
    criteria: SearchCriteria
    kernels: Kernels

    def search_pools(
        self, echoes: Array, pixel_mask: Array, radius: int, report_progress: ProgressCallback
    ) -> Array:
        """Return the fits (H,W,FIT_COLUMN_COUNT) of the pools around the pixels in `pixel_mask`.

        A fit has no echoes unless its pool adds one to the first echo of the pixel.
        """
        pixels = np.flatnonzero(pixel_mask)
        first_echo = np.nan_to_num(echoes[..., 0, :].reshape(-1, 4))
        initial_fits, fits = np.zeros((2, len(first_echo), FIT_COLUMN_COUNT), np.float32)
        initial_fits[:, BACKGROUND] = self.background.ravel()
        initial_fits[:, ECHO_COUNT] = first_echo[:, ECHO_AMPLITUDE] > 0
        initial_fits[:, POSITION] = first_echo[:, ECHO_POSITION]
        initial_fits[:, AMPLITUDE] = first_echo[:, ECHO_AMPLITUDE]
        members = self._select_members(echoes, pixels, radius)
        criteria = replace(self.criteria, penalty=POOLED_PENALTY_FACTOR * self.criteria.penalty)
        chunk_size = max(1, self.kernels.chunk_bins // self.counts.shape[1] // 4)
        for start in range(0, len(pixels), chunk_size):
            chunk = pixels[start : start + chunk_size]
            counts, exposure, backscatter = self._sum_histograms(
                members[start : start + chunk_size]
            )
            chunk_fits = torch.cat([self._copy_to_device(initial_fits[chunk]), backscatter], 1)
            chunk_fits = self.kernels.search_echoes(
                counts, exposure, chunk_fits, self.responses, criteria
            )
            fits[chunk] = chunk_fits[:, :FIT_COLUMN_COUNT].cpu().numpy()
            report_progress(start / len(pixels))
        fits[fits[:, ECHO_COUNT] <= initial_fits[:, ECHO_COUNT], ECHO_COUNT] = 0
        # The existing echo retains its significance, and each added echo has the minimum of 1.
        evidence = fits[:, EVIDENCE:POSITION_ERROR]
        significance = np.where(evidence > 0, 1, first_echo[:, ECHO_SIGNIFICANCE, None])
        evidence[:] = significance * self.criteria.penalty
        fits[:, POSITION_ERROR:ECHO_COUNT] *= 2 * radius  # the range may vary across the pool
        return fits.reshape(*pixel_mask.shape, FIT_COLUMN_COUNT)

    def find_rejected_echoes(self, pooled_echoes: Array, echoes: Array) -> Array:
        """Return the mask (H,W) of rays whose own counts contradict the echo their pool added."""
        rays = np.flatnonzero(np.isfinite(pooled_echoes[..., 0, ECHO_POSITION]))
        pairs = pooled_echoes.reshape(-1, 2, 4)[rays]
        positions = pairs[..., ECHO_POSITION]
        fits = np.zeros((len(rays), FIT_COLUMN_COUNT), np.float32)
        fits[:, BACKGROUND] = self.background.ravel()[rays]
        fits[:, ECHO_COUNT] = np.isfinite(positions).sum(1)
        fits[:, POSITION : POSITION + 2] = np.nan_to_num(positions)
        fits[:, AMPLITUDE : AMPLITUDE + 2] = np.nan_to_num(pairs[..., ECHO_AMPLITUDE])
        existing = echoes[..., 0, ECHO_POSITION].ravel()[rays]
        added = np.where(abs(positions[:, 1] - existing) < abs(positions[:, 0] - existing), 0, 1)
        added[fits[:, ECHO_COUNT] < 2] = 0

        max_decrease = np.take(MAX_LIKELIHOOD_DECREASE, np.where(np.isnan(existing), 1, added))
        rejected_mask = np.zeros(self.nonzero_mask.size, bool)
        rejected_mask[rays] = self._compute_log_likelihood_ratio(rays, fits, added) < -max_decrease
        # The test is invalid for overlapping echoes, because the existing one is not refitted.
        rejected_mask[rays[np.diff(positions)[:, 0] < 1.5 * self.responses.width]] = False
        return rejected_mask.reshape(self.nonzero_mask.shape)

    def _compute_log_likelihood_ratio(self, rays: Array, fits: Array, echo_index: Array) -> Array:
        """Compare `fits` with and without echo `echo_index`, on the unpooled counts of `rays`."""
        rows = np.arange(len(rays))
        device_fits = self._copy_to_device(np.hstack([fits, self.backscatter[rays]]))
        taps = np.arange(*self.responses.core_taps) - self.responses.zero_bin_index
        centre_bins = fits[rows, POSITION + echo_index].round().astype(int)
        bins = self._copy_to_device(centre_bins[:, None] + taps)
        rate, jacobian = compute_expected_rate(device_fits, self.responses, bins.float())
        echo_rate = (jacobian * device_fits[:, :PARAMETER_COUNT, None])[
            rows, AMPLITUDE + echo_index
        ]
        clamped_bins = bins.clamp(0, self.counts.shape[1] - 1)
        index = self._copy_to_device(rays)[:, None], clamped_bins
        log_rate_ratio = (rate / (rate - echo_rate).clamp_min(1e-6)).log()
        terms = self.counts[index] * log_rate_ratio - self.exposure[index] * echo_rate
        return (terms * (bins == clamped_bins)).sum(1).cpu().numpy()

    def _select_members(self, echoes: Array, pixels: Array, radius: int) -> Array:
        """Return the ray indices in the pool of each of `pixels`, with -1 for excluded rays."""
        mask = self.nonzero_mask
        ray_index = np.where(mask, np.arange(mask.size).reshape(mask.shape), -1)
        shifted = (shift_image(ray_index, *offset, -1) for offset in iterate_offsets(radius))
        neighbours = np.stack([image.ravel()[pixels] for image in shifted], -1)
        positions, _, errors, significances = echoes.reshape(-1, 2, 4).T
        centre = positions[0, pixels, None]
        tolerance = 0.12 * self.responses.width + 2 * errors[0, pixels, None]
        near_match, far_match = (
            abs(values[neighbours] - centre) < tolerance for values in positions
        )
        # If a neighbour's other echo is highly significant, this ray would have detected it too.
        near_weak, far_weak = (
            ~(values[neighbours] > HIGH_SIGNIFICANCE) for values in significances
        )
        similar_mask = (near_match & far_weak) | ((far_match | np.isnan(centre)) & near_weak)
        return np.column_stack([pixels, np.where(similar_mask, neighbours, -1)])

    def _sum_histograms(self, members: Array) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed counts and exposure, and the mean backscatter, of each pool."""
        sizes = (members >= 0).sum(1)
        rays = self._copy_to_device(members[members >= 0]).long()
        offsets = self._copy_to_device(sizes.cumsum() - sizes).long()
        counts = embedding_bag(rays, self.counts, offsets, mode="sum")
        exposure = embedding_bag(rays, self.exposure, offsets, mode="sum")
        backscatter = exposure[:, : self.backscatter.shape[1]]
        if backscatter.numel():
            photons = embedding_bag(rays, self._backscatter_counts, offsets, mode="sum")
            backscatter = photons / backscatter.clamp_min(1e-6)
        return counts, exposure, backscatter

    @cached_property
    def _backscatter_counts(self) -> Tensor:
        return (
            self._copy_to_device(self.backscatter) * self.exposure[:, : self.backscatter.shape[1]]
        )

    def _copy_to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.counts.device)
