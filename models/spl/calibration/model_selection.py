"""Comparison of two sensor models on a sample of histograms, by BIC."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import kl_div
from torch import Tensor

from models.array_types import Array
from models.spl.backends.interface import Kernels
from models.spl.sensor.backscatter import search_with_backscatter
from models.spl.sensor.echo_search import (
    ECHO_COUNT,
    SearchCriteria,
    compute_expected_rate,
)
from models.spl.sensor.impulse_response import ImpulseResponses
from models.spl.sensor.pileup import Pileup

MAX_SAMPLE_BINS = 2**20  # summed over the compared rays
MIN_Z_SCORE = 3.0
WINSOR_QUANTILE = 0.8  # limits the influence of rays that neither model fits


class SensorModel(NamedTuple):
    """The parameters that all rays of a capture share."""

    responses: ImpulseResponses
    pileup: Pileup
    backscatter_profile: Array  # (K,) photons per bin; empty without a scattering medium


def fit_sample(
    counts: Array,
    gated_bin_mask: Array,
    model: SensorModel,
    criteria: SearchCriteria,
    kernels: Kernels,
) -> tuple[Tensor, Tensor]:
    """Return the exposure and the echo fits of `counts` (P,B) under `model`, on the CPU."""
    device_counts = torch.from_numpy(counts).to(kernels.device)
    ungated_mask = torch.from_numpy(~gated_bin_mask).to(device_counts)
    exposure = kernels.compute_exposure(device_counts, model.pileup) * ungated_mask
    profile = torch.from_numpy(model.backscatter_profile).to(device_counts)
    fits = search_with_backscatter(
        kernels.search_echoes, device_counts, exposure, profile, model.responses, criteria
    )
    return exposure.cpu(), fits.cpu()


def is_better_model(
    counts: Array,
    gated_bin_mask: Array,
    model: SensorModel,
    baseline: SensorModel,
    kernels: Kernels,
) -> bool:
    """Return whether `model` has a significantly lower BIC than `baseline` on `counts` (P,B)."""
    counts = counts[: max(1, MAX_SAMPLE_BINS // counts.shape[1])]
    baseline_bic = _compute_bic(counts, gated_bin_mask, baseline, kernels)
    improvement = baseline_bic - _compute_bic(counts, gated_bin_mask, model, kernels)
    limit = np.quantile(abs(improvement), WINSOR_QUANTILE)
    improvement = improvement.clip(-limit, limit)
    return bool(improvement.sum() > MIN_Z_SCORE * np.linalg.norm(improvement))


def _compute_bic(
    counts: Array, gated_bin_mask: Array, model: SensorModel, kernels: Kernels
) -> Array:
    """Return the BIC of each ray, from the Poisson deviance of the predicted counts.

    The first-photon likelihood is unsuitable for this comparison: it conditions on the observed
    counts, and therefore always favours fewer cycles.
    """
    (responses, pileup, _), (ray_count, bin_count) = model, counts.shape
    criteria = SearchCriteria(2 * math.log(bin_count), max(responses.width / 2, 2))
    _, fits = fit_sample(counts, gated_bin_mask, model, criteria, kernels)
    rate = compute_expected_rate(fits, responses, torch.arange(bin_count).float())[0]
    mean = rate.double().numpy() * ~gated_bin_mask
    if math.isfinite(pileup.cycles):
        live_cycles = np.full(ray_count, float(pileup.cycles))
        for bin_index in range(bin_count):
            mean[:, bin_index] = live_cycles * -np.expm1(-mean[:, bin_index] / pileup.cycles)
            live_cycles -= mean[:, bin_index]
            if bin_index >= pileup.dead_bins:
                live_cycles += mean[:, bin_index - pileup.dead_bins]
    deviance = 2 * kl_div(counts, mean.clip(1e-6)).sum(1)
    return np.asarray(deviance + criteria.penalty * fits[:, ECHO_COUNT].numpy())
