"""Confidence calibration: the expected calibration error, and temperature scaling."""

import numpy as np

from models.array_types import Array

BIN_COUNT = 15
CANDIDATE_TEMPERATURES = np.geomspace(0.5, 4, 37)


def compute_calibration_sums(confidence: Array, is_correct: Array) -> Array:
    """Return the (BIN_COUNT,) sums of confidence minus correctness. They add across scans."""
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(np.intp)
    return np.bincount(bins, confidence.astype(np.float64) - is_correct, BIN_COUNT)


def compute_calibration_error(calibration_sums: Array, point_count: int) -> float:
    """Return the mean over points of their bin's gap between confidence and accuracy."""
    return float(np.abs(calibration_sums).sum() / max(point_count, 1))


def compute_temperature_sums(logits: Array, is_correct: Array) -> Array:
    """Return the calibration sums of (N, classes) `logits` for each candidate temperature."""
    margins = logits - logits.max(axis=1, keepdims=True)
    return np.stack(
        [
            compute_calibration_sums(1 / np.exp(margins / np.float32(t)).sum(axis=1), is_correct)
            for t in CANDIDATE_TEMPERATURES
        ]
    )


def select_temperature(temperature_sums: Array) -> float:
    """Return the candidate with the lowest calibration error, or 1 if there were no points."""
    errors = np.abs(temperature_sums).sum(axis=1)
    return round(float(CANDIDATE_TEMPERATURES[errors.argmin()]), 3) if errors.any() else 1.0
