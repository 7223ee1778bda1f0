"""The impulse response lookup, as a device function for the Triton kernels."""

import triton
import triton.language as tl

from models.spl.sensor import impulse_response

VISIBLE, BROADENED, HIDDEN = map(
    tl.constexpr, (impulse_response.VISIBLE, impulse_response.BROADENED, impulse_response.HIDDEN)
)
PHASES_PER_BIN = tl.constexpr(impulse_response.PHASES_PER_BIN)


@triton.jit
def interpolate_response(
    table: tl.tensor,
    response_index: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return a response at `offsets` and its derivative by the position, or 0 outside `mask`."""
    tap = tl.ceil(offsets)
    phase = (tap - offsets) * PHASES_PER_BIN
    phase_index = tl.minimum(tl.floor(phase), PHASES_PER_BIN - 1.0)
    in_bounds_mask = mask & (tap >= -zero_bin_index) & (tap < tap_count - zero_bin_index)
    pointers = table + (
        (phase_index.to(tl.int32) + response_index * (PHASES_PER_BIN + 1)) * tap_count
        + tap.to(tl.int32)
        + zero_bin_index
    )
    lower = tl.load(pointers, in_bounds_mask, 0.0)
    upper = tl.load(pointers + tap_count, in_bounds_mask, 0.0)
    return lower + (upper - lower) * (phase - phase_index), (upper - lower) * PHASES_PER_BIN
