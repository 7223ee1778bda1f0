"""Detection of the near and far echo of each ray: search, spatial filtering and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import maximum_filter
from torch import Tensor

from models.array_types import Array
from models.spl.backends.interface import Kernels
from models.spl.calibration.calibrator import Calibration
from models.spl.capture.reader import Capture
from models.spl.echoes.filtering import (
    ECHO_AMPLITUDE,
    ECHO_ERROR,
    ECHO_POSITION,
    MIN_SUPPORT,
    EchoSelector,
    count_echoes,
)
from models.spl.echoes.pooling import PooledSearch
from models.spl.job import ProgressCallback, scale_progress
from models.spl.sensor.backscatter import search_with_backscatter
from models.spl.sensor.echo_search import BACKGROUND, FIT_COLUMN_COUNT

MIN_POOLED_SUPPORT = 3  # neighbours that confirm an echo of low significance
SEARCH_PROGRESS = 0.45  # the fraction of a block's progress before pooling
POOLING_PASSES = ((1, SEARCH_PROGRESS, 0.9), (3, 0.9, 1.0))  # radius, start and end progress


@dataclass(frozen=True)
class Echoes:
    """The near and far echo (V,H,W,2) of each ray, with NaN for a missing echo.

    Bins are the merged bins of the calibration. The attribute names are keys in job checkpoints.
    """

    position: Array  # bins
    amplitude: Array  # photons, before pile-up
    error: Array  # the standard error of `position`
    background: Array  # (V,H,W) photons per bin

    @classmethod
    def create_empty(cls, view_count: int, row_count: int, column_count: int) -> "Echoes":
        shape = view_count, row_count, column_count
        position, amplitude, error = np.full((3, *shape, 2), np.nan, np.float32)
        return cls(position, amplitude, error, np.zeros(shape, np.float32))

    def compute_ranges(self, capture: Capture, calibration: Calibration) -> Array:
        """Return the range (V,H,W,2) of each echo, in metres."""
        positions = np.moveaxis(calibration.unmerge_positions(self.position.astype(float)), -1, 0)
        return np.moveaxis(capture.compute_ranges(positions), 0, -1)


@dataclass(frozen=True)
class HistogramBlock:
    """Consecutive rows of one view, as tensors (rays,B) on the device."""

    view: int
    rows: slice
    counts: Tensor
    exposure: Tensor


def iterate_histogram_blocks(
    capture: Capture, calibration: Calibration, kernels: Kernels
) -> Iterator[HistogramBlock]:
    """Yield the calibrated counts and the exposure of each block of `capture`."""
    for view, rows, counts in capture.iter_blocks():
        photons = torch.from_numpy(calibration.convert_counts(counts))
        photons = photons.flatten(0, 1).to(kernels.device)
        exposure = kernels.compute_exposure(photons, calibration.pileup)
        if calibration.gated_bin_mask.any():
            exposure *= torch.from_numpy(~calibration.gated_bin_mask).to(exposure)
        yield HistogramBlock(view, rows, photons, exposure)


def detect_echoes(
    block: HistogramBlock,
    echoes: Echoes,
    capture: Capture,
    calibration: Calibration,
    kernels: Kernels,
    report_progress: ProgressCallback,
) -> None:
    """Detect the echoes of `block`, and write them to its rows of `echoes`."""
    header = capture.header
    responses = calibration.responses
    merge_factor = calibration.merge_factor
    ray_count, bin_count = block.counts.shape
    criteria = calibration.get_search_criteria(bin_count)
    shape = ray_count // header.column_count, header.column_count
    report_search_progress = scale_progress(report_progress, 0, SEARCH_PROGRESS)
    fits = _search_block(block, calibration, kernels, report_search_progress)
    backscatter = fits[:, FIT_COLUMN_COUNT:]
    fits = fits[:, :FIT_COLUMN_COUNT].reshape(*shape, FIT_COLUMN_COUNT)

    zero_bins = header.zero_bin + capture.range_offset[block.rows] / header.bin_metres
    zero_bins = ((zero_bins - (merge_factor - 1) / 2) / merge_factor).astype(np.float32)
    tolerance = responses.width / 2 + 0.5
    selector = EchoSelector(
        fits, zero_bins, tolerance, criteria.penalty, calibration.max_bounce_ratio
    )
    echo_list = selector.remove_unsupported(selector.select_pairs(selector.echoes), MIN_SUPPORT)

    nonzero_mask = (block.counts.sum(1) > 0).cpu().numpy().reshape(shape)
    background = fits[..., BACKGROUND]
    search = PooledSearch(
        block.counts,
        block.exposure,
        background,
        backscatter,
        nonzero_mask,
        responses,
        criteria,
        kernels,
    )
    echo_list = _add_pooled_echoes(echo_list, search, selector, report_progress)

    index = block.view, block.rows
    echoes.position[index] = echo_list[..., ECHO_POSITION]
    echoes.amplitude[index] = echo_list[..., ECHO_AMPLITUDE]
    echoes.error[index] = echo_list[..., ECHO_ERROR]
    echoes.background[index] = background


def _search_block(
    block: HistogramBlock,
    calibration: Calibration,
    kernels: Kernels,
    report_progress: ProgressCallback,
) -> Array:
    """Return the fits of the individual rays of `block`, with their backscatter columns."""
    ray_count, bin_count = block.counts.shape
    responses, criteria = calibration.responses, calibration.get_search_criteria(bin_count)
    profile = torch.from_numpy(calibration.backscatter_profile).to(block.counts)
    chunk_size, chunks = max(1, kernels.chunk_bins // bin_count), []
    for start in range(0, ray_count, chunk_size):
        rays = slice(start, start + chunk_size)
        counts, exposure = block.counts[rays], block.exposure[rays]
        fits = search_with_backscatter(
            kernels.search_echoes, counts, exposure, profile, responses, criteria
        )
        chunks.append(fits.cpu())
        report_progress(start / ray_count)
    return torch.cat(chunks).numpy()


def _add_pooled_echoes(
    echo_list: Array,
    search: PooledSearch,
    selector: EchoSelector,
    report_progress: ProgressCallback,
) -> Array:
    """Return `echo_list` with the pooled echoes that both the ray and its neighbours support."""
    for radius, start, end in POOLING_PASSES:
        echo_count = count_echoes(echo_list)
        pixel_mask = search.nonzero_mask & (echo_count < 2)
        if radius > 1:  # large pools are expensive, so restrict them to rays near the screen
            pixel_mask &= (echo_count == 1) & maximum_filter(echo_count == 2, 2 * radius + 1)
        report_pass_progress = scale_progress(report_progress, start, end)
        fits = search.search_pools(echo_list, pixel_mask, radius, report_pass_progress)
        pooled = selector.select_pairs(selector.extract_echoes(fits))
        accepted_mask = count_echoes(pooled) > echo_count
        accepted_mask &= ~search.find_rejected_echoes(pooled, echo_list)
        candidates = np.where(accepted_mask[..., None, None], pooled, echo_list)
        supported = selector.remove_unsupported(candidates, MIN_POOLED_SUPPORT)
        accepted_mask &= count_echoes(supported) > echo_count
        echo_list = np.where(accepted_mask[..., None, None], pooled, echo_list)
    return echo_list
