"""An estimated orientation, and the consensus of several. This module does not import torch."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

# Estimates for one sensor differ by up to this angle, because the ground's slope varies.
MAX_SENSOR_SPREAD_DEG = 10.0


class Orientation(NamedTuple):
    up: tuple[float, ...]
    unit: str
    is_supported: bool = True  # False if the evidence was too weak, so that these are defaults

    def matches(self, other: "Orientation") -> bool:
        """Return whether both could be estimates for one sensor."""
        return self.unit == other.unit and measure_angle(self.up, other.up) <= MAX_SENSOR_SPREAD_DEG


def measure_angle(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the angle between two vectors, in degrees."""
    cosine = math.sumprod(first, second) / (math.hypot(*first) * math.hypot(*second))
    return math.degrees(math.acos(min(max(cosine, -1), 1)))


def find_consensus(estimates: Sequence[Orientation]) -> Orientation | None:
    """Return the median of the supported estimates that agree, if those are the majority."""
    supported = [estimate for estimate in estimates if estimate.is_supported]
    groups = ([other for other in supported if other.matches(one)] for one in supported)
    largest = max(groups, key=len, default=[])
    if 2 * len(largest) <= len(supported):
        return None
    components = zip(*(estimate.up for estimate in largest), strict=True)
    return Orientation(tuple(round(median(values), 3) for values in components), largest[0].unit)
