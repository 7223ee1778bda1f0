"""The first-photon detection model with dead time.

With N laser cycles and a dead time of W bins, the counts h determine the number of live cycles:

    n_b = N − Σ_{j=b−W}^{b−1} h_j,        h_b ~ Binomial(n_b, 1 − exp(−λ_b / N))

λ_b is the incident rate in bin b, in photons per histogram. The binomial log-likelihood is
approximated by h_b ln λ_b − e_b λ_b, where the *exposure* e_b is defined so that both have their
maximum at the same λ_b. Their curvatures differ by (h_b / n_b)² / 12. In this form, pixels are
pooled by summing their counts and their exposures.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Keeps the rate finite in a saturated bin, where every live cycle detected a photon.
MAX_DETECTION_PROBABILITY = 0.999


@dataclass(frozen=True)
class Pileup:
    """The parameters N and W of the model. Infinite `cycles` gives Poisson statistics."""

    cycles: float = math.inf
    dead_bins: int = 0


def count_dead_cycles(counts: Tensor, dead_bins: int) -> Tensor:
    """Return Σ_{j=b−W}^{b−1} h_j along the last axis of `counts`, where W is `dead_bins`."""
    dead_cycles = counts.double().cumsum(-1) - counts
    if dead_bins < counts.shape[-1]:
        dead_cycles[..., dead_bins:] -= dead_cycles[..., : counts.shape[-1] - dead_bins].clone()
    return dead_cycles.to(counts.dtype)


def compute_exposure(counts: Tensor, pileup: Pileup) -> Tensor:
    """Return the exposure (P,B) in [0, 1]. `counts` / exposure is the maximum-likelihood rate."""
    if math.isinf(pileup.cycles):
        return torch.ones_like(counts)
    live_cycles = (pileup.cycles - count_dead_cycles(counts, pileup.dead_bins)).clamp_min(0)
    probability = (counts / live_cycles.clamp_min(1e-6)).clamp(1e-12, MAX_DETECTION_PROBABILITY)
    return live_cycles / pileup.cycles * probability / -torch.log1p(-probability)
