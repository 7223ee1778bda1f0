"""Normalisation of a sensor's intensity to the scale of a model's training data.

The divisor is a standard full-scale value, or such a value divided by a power of two. This
quantisation keeps it constant across the sweeps of a recording, unlike each sweep's maximum.

No divisor suits a distribution with a much longer upper tail than the training data's, such as
uncalibrated signal strength. Such values are matched to the training distribution by rank.
"""

from dataclasses import dataclass, field

import numpy as np

from models.array_types import Array
from models.clouds.point_cloud import subsample_rows
from models.clouds.preprocessing.training_statistics import TrainingData

STANDARD_FULL_SCALES = (0.01, 1.0, 100.0, 255.0, 4095.0, 65535.0)
LEVEL_QUANTILE = 0.75  # A sweep's "level" is this quantile of its positive intensities.
DEFAULT_TRAINING_LEVEL = 0.35  # For a model without statistics, with remission in [0, 1].
MAX_LEVEL_RATIO = 3.0  # The levels of one sensor's sweeps differ by less than this factor.
MAX_TAIL_RATIO = 2.0  # Their upper tail lengths differ by less than this factor.


@dataclass(frozen=True)
class AdaptedIntensity:
    values: Array | None = None  # (N,) float32: (raw - offset) / scale and clipped, or rank-matched
    scale: float | None = None
    offset: float = 0.0
    action: str = "none in the file"  # The result reports this as `input.intensity.action`.
    warnings: list[str] = field(default_factory=list)
    is_rank_matched: bool = False


@dataclass(frozen=True)
class _Distribution:
    """A summary of the finite intensities of one sweep."""

    minimum: float
    maximum: float
    offset: float  # The value that maps to zero.
    positive_sample: Array  # A sorted subsample of the values above `offset`, minus `offset`.


def adapt_intensity(
    raw_values: Array | None, requested_scale: float | None, training_data: TrainingData
) -> AdaptedIntensity:
    """Normalise `raw_values` (N,) by `requested_scale`, or by an estimated scale if it is None."""
    if raw_values is None or not len(raw_values):
        return _omit_intensity(training_data, "none")
    with np.errstate(over="ignore"):
        values = raw_values.astype(np.float32)
    distribution = _summarise_and_impute(values)
    if distribution is None:
        return _omit_intensity(training_data, "none: no value is finite")
    if _is_placeholder(distribution, requested_scale, training_data):
        return _omit_intensity(training_data, f"none: every value is {distribution.maximum:g}")
    if requested_scale is None and _has_long_tail(distribution, training_data):
        return _match_by_rank(values, distribution, training_data)

    scale = requested_scale or _estimate_scale(distribution, training_data)
    _rescale_in_place(values, distribution, scale, _get_training_maximum(training_data))
    action = "used as it is" if scale == 1 else f"divided by {scale:g}"
    if distribution.offset:
        action = f"raised by {-distribution.offset:g}, then {action}"
    warnings = []
    if requested_scale is not None and len(distribution.positive_sample):
        warnings = _check_requested_scale(distribution, scale, training_data)
    elif scale != 1 or distribution.offset:
        warnings.append(
            f"intensity was {action} to match the model: set intensity_scale={scale:g} to use "
            "this scale for every sweep of a recording"
        )
    return AdaptedIntensity(values, scale, distribution.offset, action, warnings)


def _omit_intensity(training_data: TrainingData, action: str) -> AdaptedIntensity:
    if training_data.intensity_optional:
        return AdaptedIntensity(action=action)
    warning = "the cloud has no usable intensity, and this model was trained only with it"
    return AdaptedIntensity(action=action, warnings=[f"{warning}: expect lower accuracy"])


def _summarise_and_impute(values: Array) -> _Distribution | None:
    """Summarise the finite `values`, and replace the others in place with the median."""
    finite_values, minimum, maximum = values, float(values.min()), float(values.max())
    if not np.isfinite(maximum - minimum):
        finite_values = values[np.isfinite(values)]
        if not len(finite_values):
            return None
        minimum, maximum = float(finite_values.min()), float(finite_values.max())
    sample = np.sort(subsample_rows(finite_values, 4096))
    if finite_values is not values:
        values[~np.isfinite(values)] = _get_quantile(sample, 0.5)
    # A signed scale, such as decibels, is shifted so that its weakest return is zero.
    is_signed = _get_quantile(sample, 0.25) < 0
    offset = float(np.floor(_get_quantile(sample, 0.001))) if is_signed else 0.0
    return _Distribution(minimum, maximum, offset, sample[sample > offset] - offset)


def _is_placeholder(
    distribution: _Distribution, requested_scale: float | None, training_data: TrainingData
) -> bool:
    """Return whether the field is a constant that should be treated as missing intensity."""
    value = distribution.minimum
    if value != distribution.maximum:
        return False
    if not training_data.intensity_optional and 0 <= value <= _get_training_maximum(training_data):
        return False  # The model requires intensity, and this value is in its range.
    return requested_scale is None or value == 0


def _estimate_scale(distribution: _Distribution, training_data: TrainingData) -> float:
    sample = distribution.positive_sample
    if not len(sample) or distribution.minimum == distribution.maximum:
        return 1.0
    maximum = distribution.maximum - distribution.offset
    level = _get_quantile(sample, LEVEL_QUANTILE)
    training_level = _compute_training_level(training_data)
    training_maximum = _get_training_maximum(training_data)
    if not training_data.intensity_quantiles and 0.05 < maximum <= 1:
        return 1.0  # Only the model's range is known, and the values are within it.
    has_similar_level = 1 / MAX_LEVEL_RATIO < level / training_level < MAX_LEVEL_RATIO
    if training_maximum > 1 and maximum <= 2 * training_maximum and has_similar_level:
        return 1.0  # The model was trained on unnormalised values similar to these.
    robust_maximum = float(sample[-1 - len(sample) // 500])
    for upper_bound in (maximum, robust_maximum):
        candidates = [scale for scale in STANDARD_FULL_SCALES if upper_bound <= scale * 1.01]
        full_scale = candidates[0] if candidates else STANDARD_FULL_SCALES[-1]
        if candidates and level / full_scale * training_maximum >= training_level / MAX_LEVEL_RATIO:
            return full_scale / training_maximum
    exponent = round(np.log2(max(level / training_level / full_scale, 1e-30)))
    # Round to the six digits that messages show, so that passing the scale back reproduces it.
    return float(f"{full_scale * 2.0**exponent:g}")


def _rescale_in_place(
    values: Array, distribution: _Distribution, scale: float, training_maximum: float
) -> None:
    offset = distribution.offset
    with np.errstate(over="ignore"):
        if offset:
            values -= np.float32(offset)
        if scale != 1:
            values /= np.float32(scale)
    if distribution.minimum < offset or (distribution.maximum - offset) / scale > training_maximum:
        np.clip(values, 0, training_maximum, out=values)


def _check_requested_scale(
    distribution: _Distribution, scale: float, training_data: TrainingData
) -> list[str]:
    """Return a warning if `scale` leaves the intensity unlike the training data."""
    level = _get_quantile(distribution.positive_sample, LEVEL_QUANTILE)
    ratio = level / scale / _compute_training_level(training_data)
    if not 1 / MAX_LEVEL_RATIO**2 < ratio < MAX_LEVEL_RATIO:
        return [
            f"with intensity_scale={scale:g}, intensity is {ratio:.2g} times that of the "
            f"model's training data: its maximum is {distribution.maximum:g}, so check the scale"
        ]
    if _has_long_tail(distribution, training_data):
        return [
            "intensity has a much longer upper tail than the model's training data, which no "
            "scale corrects: accuracy is likely to be higher without intensity_scale"
        ]
    return []


def _has_long_tail(distribution: _Distribution, training_data: TrainingData) -> bool:
    """Compare log(90th percentile / median), which is scale-invariant, with the training data's."""
    sample = distribution.positive_sample
    training_quantiles = [value for value in training_data.intensity_quantiles if value > 0]
    if len(sample) < 500 or len(training_quantiles) < 4:
        return False
    training_median, training_p90 = np.quantile(training_quantiles, (0.5, 0.9))
    tail_length = np.log(_get_quantile(sample, 0.9) / _get_quantile(sample, 0.5))
    return bool(tail_length > MAX_TAIL_RATIO * np.log(training_p90 / training_median))


def _match_by_rank(
    values: Array, distribution: _Distribution, training_data: TrainingData
) -> AdaptedIntensity:
    """Map each of `values` to the training intensity at the same quantile."""
    sorted_values, quantiles = np.sort(values), training_data.intensity_quantiles
    knots = np.unique(sorted_values[np.linspace(0, len(values) - 1, 129).astype(np.intp)])
    # Tied values take their mean rank.
    rank_sums = sorted_values.searchsorted(knots) + sorted_values.searchsorted(knots, "right")
    targets = np.interp(rank_sums / (2 * len(values)), np.linspace(0, 1, len(quantiles)), quantiles)
    matched = np.interp(values, knots, targets).astype(np.float32)
    action = "matched by rank to the model's training data"
    warning = (
        f"intensity, from {distribution.minimum:g} to {distribution.maximum:g} with a long upper "
        f"tail, was {action}"
    )
    return AdaptedIntensity(matched, action=action, warnings=[warning], is_rank_matched=True)


def _get_training_maximum(training_data: TrainingData) -> float:
    return max((1.0, *training_data.intensity_quantiles))


def _compute_training_level(training_data: TrainingData) -> float:
    quantiles = [value for value in training_data.intensity_quantiles if value > 0]
    if len(quantiles) < 4:
        return DEFAULT_TRAINING_LEVEL
    return float(np.quantile(quantiles, LEVEL_QUANTILE))


def _get_quantile(sorted_values: Array, fraction: float) -> float:
    return float(sorted_values[int(fraction * (len(sorted_values) - 1))])
