"""Estimation of each point's beam index, for files that have no ring field."""

import numpy as np

from models.array_types import Array

MIN_BEAM_COUNT, MAX_BEAM_COUNT = 8, 256
FALLBACK_BAND_COUNT = 64
_ELEVATION_BIN_RAD = np.radians(0.04)


def estimate_beam_indices(azimuth: Array, elevation: Array) -> Array:
    """Return (N,) int64 indices from the point order, elevation gaps or uniform elevation bands."""
    if len(azimuth) < 2:
        return np.zeros(len(azimuth), np.int64)
    if (indices := _index_by_revolution(azimuth, elevation)) is not None:
        return indices
    if (indices := _index_by_elevation_gaps(elevation)) is not None:
        return indices
    low, high = np.quantile(elevation, [0.001, 0.999])
    bands = (elevation - low) / max(high - low, 1e-6) * FALLBACK_BAND_COUNT
    return np.asarray(bands.clip(0, FALLBACK_BAND_COUNT - 1), np.int64)


def _index_by_revolution(azimuth: Array, elevation: Array) -> Array | None:
    """Count revolutions in a beam-major file. KITTI's off-centre lasers overlap in elevation."""
    steps = np.diff(azimuth, prepend=azimuth[0])
    steps *= np.sign(np.median(steps[::7])) or 1
    # A small negative step is noise, and a large one is a gap that wraps around.
    steps = (steps + 0.5) % (2 * np.pi) - 0.5
    revolutions = (np.cumsum(steps, dtype=np.float64) / (2 * np.pi)).clip(0).astype(np.int64)
    is_beam_major = np.median(np.abs(np.diff(elevation))[::7]) < 2 * _ELEVATION_BIN_RAD
    if is_beam_major and MIN_BEAM_COUNT <= revolutions[-1] + 1 <= MAX_BEAM_COUNT:
        return np.asarray(revolutions)
    return None


def _index_by_elevation_gaps(elevation: Array) -> Array | None:
    """Number the peaks of the elevation histogram, if they are narrow and well separated."""
    bins = ((elevation + np.pi / 2) / _ELEVATION_BIN_RAD).astype(np.int64)
    counts = np.bincount(bins)
    peak_mask = counts > 0.02 * counts.max()
    bin_to_beam = np.cumsum(peak_mask & ~np.roll(peak_mask, 1))
    beam_count = bin_to_beam[-1]
    is_narrow = peak_mask.sum() <= 4 * beam_count and counts[peak_mask].sum() > 0.95 * len(bins)
    if is_narrow and MIN_BEAM_COUNT <= beam_count <= MAX_BEAM_COUNT:
        return np.asarray(bin_to_beam[np.minimum(bins + 1, len(counts) - 1)], np.int64)
    return None
