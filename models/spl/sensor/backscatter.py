"""The range-dependent background from a scattering medium, such as fog.

All rays share one profile g_b of K bins, the rate in free space. The echoes of a ray divide it into
segments, and each segment has its own non-negative scale: the pixel gain before the first echo,
a smaller value behind a screen, and 0 behind an opaque surface. The resulting rate is stored in
the K backscatter columns of the ray's fit, which the echo search treats as known.
"""

import torch
from torch import Tensor

from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BACKGROUND,
    BROADENING,
    ECHO_COUNT,
    FIT_COLUMN_COUNT,
    MAX_ECHOES,
    POSITION,
    SearchCriteria,
    SearchKernel,
)
from models.spl.sensor.impulse_response import (
    BROADENED,
    HIDDEN,
    PHASES_PER_BIN,
    VISIBLE,
    ImpulseResponses,
)

PEAK_END_FRACTION = 0.7  # the first peak ends where the rate falls below this fraction of it
SEARCH_ROUNDS = 2  # searches that follow an update of the segment scales
SCALE_ITERATIONS = 2  # of Fisher scoring, per update
MAX_BATCH_BINS = 2**18  # summed over the rays of one update


def search_with_backscatter(
    search_echoes: SearchKernel,
    counts: Tensor,
    exposure: Tensor,
    profile: Tensor,
    responses: ImpulseResponses,
    criteria: SearchCriteria,
) -> Tensor:
    """Return the fits (P,FIT_COLUMN_COUNT + K) of `counts`, with the backscatter `profile` (K,).

    With an empty `profile`, this is a single call of `search_echoes`.
    """
    initial_fits = counts.new_zeros(len(counts), FIT_COLUMN_COUNT + len(profile))
    if not len(profile):
        return search_echoes(counts, exposure, initial_fits, responses, criteria)
    # The first peak of the profile precedes almost every surface, and so gives the pixel gain.
    leading = slice(0, int((profile >= PEAK_END_FRACTION * profile.max()).nonzero().max()) + 1)
    mean_rate = counts[:, len(profile) :].sum(1) / exposure[:, len(profile) :].sum(1).clamp_min(1)
    photons = (counts[:, leading] - exposure[:, leading] * mean_rate[:, None]).sum(1)
    gain = photons.clamp_min(0) / (exposure[:, leading] @ profile[leading]).clamp_min(1e-6)
    initial_fits[:, FIT_COLUMN_COUNT:] = gain[:, None] * profile
    fits = search_echoes(counts, exposure, initial_fits, responses, criteria)
    batch_size = max(1, MAX_BATCH_BINS // len(profile))
    for _ in range(SEARCH_ROUNDS):
        for start in range(0, len(fits), batch_size):
            rays = slice(start, start + batch_size)
            initial_fits[rays, FIT_COLUMN_COUNT:] = _fit_segment_scales(
                counts[rays], exposure[rays], fits[rays], profile, responses
            )
        fits = search_echoes(counts, exposure, initial_fits, responses, criteria)
    return fits


def compute_segment_windows(fits: Tensor, bin_count: int, pulse_width: float) -> Tensor:
    """Return (P,MAX_ECHOES + 1,bin_count): the weight of each bin in each segment of a ray."""
    bins = torch.arange(bin_count, device=fits.device)
    echo_mask = torch.arange(MAX_ECHOES, device=fits.device) < fits[:, ECHO_COUNT, None]
    positions = fits[:, POSITION : POSITION + MAX_ECHOES].where(echo_mask, torch.inf)
    before = ((positions[..., None] - bins) / pulse_width + 0.5).clamp(0, 1)
    ones = torch.ones_like(before[:, :1])
    return before.diff(dim=1, prepend=torch.zeros_like(ones), append=ones).clamp_min(0)


def _fit_segment_scales(
    counts: Tensor, exposure: Tensor, fits: Tensor, profile: Tensor, responses: ImpulseResponses
) -> Tensor:
    """Return the backscatter (P,K) that maximises the likelihood, for the echoes of `fits`."""
    counts, exposure = counts[:, : len(profile)], exposure[:, : len(profile)]
    echo_rate = render_echo_rate(fits, responses, len(profile))
    design = compute_segment_windows(fits, len(profile), responses.width) * profile
    # Segments barely overlap, so the normal equations are treated as diagonal.
    terms = torch.stack([counts - exposure * echo_rate, exposure * profile], -1)
    backscatter = fits[:, FIT_COLUMN_COUNT:]
    for _ in range(SCALE_ITERATIONS):
        score, information = (design @ (terms / (echo_rate + backscatter)[..., None])).unbind(-1)
        scales = (score / information.clamp_min(1e-9)).clamp_min(0)
        scales = scales.cummin(1).values  # a surface cannot increase the transmittance
        backscatter = (scales[:, None] @ design)[:, 0]
    return backscatter


def render_echo_rate(fits: Tensor, responses: ImpulseResponses, bin_count: int) -> Tensor:
    """Return the rate (P,bin_count) of the constant background and the echoes of `fits`.

    Unlike `compute_expected_rate`, this visits only the taps of each echo, and has no Jacobian.
    """
    table, tap_count = responses.table.to(fits), responses.tap_count
    taps = torch.arange(tap_count, device=fits.device) - responses.zero_bin_index
    padded = fits[:, BACKGROUND, None].repeat(1, bin_count + 2)
    for echo in range(MAX_ECHOES):
        position = fits[:, POSITION + echo]
        phase = ((position - position.floor()) * PHASES_PER_BIN).round().long()
        response = table[HIDDEN if echo else VISIBLE, phase]
        if echo == 0:
            response = response.lerp(table[BROADENED, phase], fits[:, BROADENING, None])
        amplitude = fits[:, AMPLITUDE + echo] * (fits[:, ECHO_COUNT] > echo)
        index = (position.floor().long()[:, None] + taps + 1).clamp(0, bin_count + 1)
        padded.scatter_add_(1, index, amplitude[:, None] * response)
    return padded[:, 1:-1]
