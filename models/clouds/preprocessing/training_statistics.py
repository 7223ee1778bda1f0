"""Statistics of a model's training data. This module imports no numerical library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingData:
    """The reference for adapting an input to a model, and for reporting how the input differs.

    The names, order and defaults of the fields are part of the model digest.
    """

    # Quantiles at evenly spaced levels from 0 to 1. Empty if only the range [0, 1] is known.
    intensity_quantiles: tuple[float, ...] = ()
    intensity_optional: bool = False  # Whether training included sweeps without intensity.
    points_per_sweep: float | None = None
    points_per_voxel: float | None = None
    median_range_m: float | None = None
