"""Detects histograms whose time axis was declared as rows or columns.

Summed over both image axes, the counts have narrow echoes above a flat background. Summed over
time and one image axis, they vary smoothly across the other image axis.
"""

import numpy as np

from models.array_types import Array
from models.spl.capture.blocks import Block
from models.spl.capture.header import MIN_BINS

# The time axis is suspect if its excess counts are spread over more than this fraction of it.
MIN_SUSPECT_OCCUPANCY = 0.3
BASELINE_PERCENTILE = 10


class AxisProfiles:
    """The counts of the first view, summed onto the row, column and bin axes."""

    def __init__(self, view_shape: tuple[int, ...]) -> None:
        self._rows, self._columns, self._bins = (np.zeros(size) for size in view_shape)

    def add_block(self, block: Block) -> Block:
        """Accumulate `block`, and return it unchanged."""
        view, rows, counts = block
        if view == 0:
            pixel_totals = counts.sum(axis=-1, dtype=np.float64)
            self._rows[rows] = pixel_totals.sum(axis=1)
            self._columns += pixel_totals.sum(axis=0)
            self._bins += counts.sum(axis=(0, 1), dtype=np.float64)
        return block

    def list_warnings(self, setting: str) -> list[str]:
        """Return a warning that names `setting` if an image axis looks like the time axis."""
        time_excess, time_occupancy = _measure_excess(self._bins)
        if time_occupancy < MIN_SUSPECT_OCCUPANCY:
            return []
        for name, profile in (("rows", self._rows), ("columns", self._columns)):
            excess, occupancy = _measure_excess(profile)
            if len(profile) >= MIN_BINS and excess > time_excess and occupancy < time_occupancy:
                return [
                    f"the counts form pulses along the {len(profile)} {name}, not along the "
                    f"{len(self._bins)} bins, so {name} may be the time axis: check {setting}"
                ]
        return []


def _measure_excess(profile: Array) -> tuple[float, float]:
    """Return the counts above the baseline, and the effective fraction of the axis they occupy."""
    excess = np.maximum(profile - np.percentile(profile, BASELINE_PERCENTILE), 0)
    total = float(excess.sum())
    return total, total**2 / (len(excess) * float(excess @ excess)) if total else 1.0
