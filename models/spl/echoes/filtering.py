"""Spatial filtering of the echoes of one image.

An echo list is an array (H,W,echoes,4) in time order, padded with NaN. `zero_bins` (H,W) is the
position of range 0 in each pixel. `tolerance` is the maximum difference, in bins, between echoes
from the same surface in neighbouring pixels.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_propagation, distance_transform_edt, maximum_filter, uniform_filter

from models.array_types import Array
from models.spl.rays.neighbourhood import iterate_offsets, shift_image
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    ECHO_COUNT,
    EVIDENCE,
    MAX_ECHOES,
    POSITION,
    POSITION_ERROR,
)

# Indices of the last axis of an echo list. The significance is the evidence / the BIC penalty.
ECHO_POSITION, ECHO_AMPLITUDE, ECHO_ERROR, ECHO_SIGNIFICANCE = range(4)
# BIC alone has a false detection rate of about 2% per ray. Above this significance, an echo is
# accepted without supporting neighbours.
HIGH_SIGNIFICANCE = 3.0
MIN_SUPPORT = 2  # neighbours that confirm an echo of lower significance
MIN_LAYER_PIXELS = 16  # of a secondary screen layer
# A further screen transmits in most of a window whose side is the image width / the divisor.
SCREEN_WINDOW_DIVISOR, MIN_SCREEN_WINDOW_PIXELS, MIN_TRANSMITTED_FRACTION = 8, 5, 0.7


class SecondaryScreenLayer(NamedTuple):
    """An additional layer of the screen, or a ghost echo of the screen."""

    position: float  # bins from range 0
    pixel_mask: Array


class EchoSelector:
    """Finds further screens in the `fits` of an image, and selects the echoes to reconstruct."""

    def __init__(
        self,
        fits: Array,
        zero_bins: Array,
        tolerance: float,
        penalty: float,
        max_bounce_ratio: float = 0,
    ) -> None:
        self.max_bounce_ratio = max_bounce_ratio
        self.zero_bins, self.tolerance, self.penalty = zero_bins, tolerance, penalty
        self.echoes = self.remove_unsupported(self.extract_echoes(fits), MIN_SUPPORT)
        self.screen_positions = locate_transmissive_surfaces(self.echoes, zero_bins, tolerance)
        remaining = remove_surface_echoes(self.echoes, zero_bins, tolerance, self.screen_positions)
        self.layers = find_secondary_screen_layers(remaining, zero_bins, tolerance)

    def extract_echoes(self, fits: Array) -> Array:
        """Return the echo list of `fits`, without echoes as weak as the sensor's multipath."""
        echoes = extract_echo_list(fits, self.zero_bins, self.penalty)
        if not self.max_bounce_ratio:
            return echoes
        amplitudes = echoes[..., ECHO_AMPLITUDE]
        bounce_mask = amplitudes < self.max_bounce_ratio * amplitudes[..., :1]
        return select_echoes(echoes, ~bounce_mask)

    def remove_unsupported(self, echoes: Array, min_support: int) -> Array:
        return remove_unsupported_echoes(echoes, self.zero_bins, self.tolerance, min_support)

    def select_pairs(self, echoes: Array) -> Array:
        """Return (H,W,2,4): the first echo, and the echo of the opaque surface behind it."""
        echoes = remove_surface_echoes(
            echoes, self.zero_bins, self.tolerance, self.screen_positions
        )
        return select_near_and_far(echoes, self.zero_bins, self.tolerance, self.layers)


def extract_echo_list(fits: Array, zero_bins: Array, penalty: float) -> Array:
    """Return the echoes of `fits` (H,W,FIT_COLUMN_COUNT) that have a positive range."""
    columns = (POSITION, AMPLITUDE, POSITION_ERROR, EVIDENCE)
    echoes = np.stack([fits[..., column : column + MAX_ECHOES] for column in columns], -1)
    echoes[..., ECHO_SIGNIFICANCE] /= penalty
    fitted_mask = np.arange(MAX_ECHOES) < fits[..., ECHO_COUNT, None]
    return select_echoes(echoes, fitted_mask & (echoes[..., ECHO_POSITION] > zero_bins[..., None]))


def select_echoes(echoes: Array, mask: Array) -> Array:
    """Return the echoes in `mask` (H,W,echoes), sorted by position."""
    echoes = np.where(mask[..., None], echoes, np.nan)
    return np.take_along_axis(echoes, np.argsort(echoes[..., ECHO_POSITION])[..., None], -2)


def count_echoes(echoes: Array) -> Array:
    """Return the number of echoes (H,W) in each pixel."""
    return np.asarray(np.isfinite(echoes[..., ECHO_POSITION]).sum(-1))


def count_supporting_neighbours(echoes: Array, zero_bins: Array, tolerance: float) -> Array:
    """Return, for each echo, the number of 8-connected neighbours with an echo at its range."""
    positions = np.moveaxis(echoes[..., ECHO_POSITION], -1, 0) - zero_bins
    support = np.zeros(positions.shape, np.int8)
    for offset in iterate_offsets(1):
        matches = [abs(positions - shift_image(image, *offset)) < tolerance for image in positions]
        support += np.logical_or.reduce(matches)
    return np.moveaxis(support, 0, -1)


def remove_unsupported_echoes(
    echoes: Array, zero_bins: Array, tolerance: float, min_support: int
) -> Array:
    """Remove echoes of low significance that have fewer than `min_support` matching neighbours."""
    supported_mask = count_supporting_neighbours(echoes, zero_bins, tolerance) >= min_support
    significant_mask = echoes[..., ECHO_SIGNIFICANCE] > HIGH_SIGNIFICANCE
    return select_echoes(echoes, supported_mask | significant_mask)


def locate_transmissive_surfaces(echoes: Array, zero_bins: Array, tolerance: float) -> Array:
    """Return the position (H,W) of a further screen behind the first, from range 0, or NaN.

    A surface is a screen if it has a later echo throughout an area. An opaque object has one only
    in a band along its outline.
    """
    middle = echoes[..., 1, ECHO_POSITION] - zero_bins
    support = count_supporting_neighbours(echoes, zero_bins, tolerance)[..., 1]
    transmitted_mask = (count_echoes(echoes) == MAX_ECHOES) & (support >= 3)
    window_size = max(MIN_SCREEN_WINDOW_PIXELS, middle.shape[1] // SCREEN_WINDOW_DIVISOR)
    density = uniform_filter(transmitted_mask * 1.0, window_size, mode="constant")
    seed_mask = transmitted_mask & (density > MIN_TRANSMITTED_FRACTION)
    if not seed_mask.any():
        return np.full(middle.shape, np.nan)
    screen_mask = binary_propagation(seed_mask, mask=transmitted_mask)
    # Extend the screen to the pixels in which the echo from behind it was not detected.
    distance, nearest = distance_transform_edt(~screen_mask, return_indices=True)
    return np.where(distance <= window_size, middle[*nearest], np.nan)


def remove_surface_echoes(
    echoes: Array, zero_bins: Array, tolerance: float, positions: Array
) -> Array:
    """Remove the echo nearest to `positions` (H,W), if it matches and is not the first."""
    distance = abs(echoes[..., ECHO_POSITION] - (zero_bins + positions)[..., None])
    distance[..., 0] = np.inf
    nearest_mask = distance == np.fmin.reduce(distance, -1, keepdims=True)
    return select_echoes(echoes, ~(nearest_mask & (distance < tolerance)))


def find_secondary_screen_layers(
    echoes: Array, zero_bins: Array, tolerance: float
) -> list[SecondaryScreenLayer]:
    """Find transmissive layers between the screen and the scene, nearer to the screen.

    The outline of a hidden object also gives a middle echo. An object is distinguished by its
    opaque interior, and by the reduced signal from behind it.
    """
    first, middle, last = np.moveaxis(echoes[..., ECHO_POSITION], -1, 0) - zero_bins
    relative_positions = echoes[..., ECHO_POSITION] - zero_bins[..., None]
    interior_mask = count_supporting_neighbours(echoes, zero_bins, tolerance)[..., 1] >= 7
    candidate_mask = last - middle > middle - first
    layers, remaining_mask = [], candidate_mask.copy()
    while remaining_mask.sum() >= MIN_LAYER_PIXELS:
        position = float(np.sort(middle[remaining_mask])[remaining_mask.sum() // 2])
        surface_mask = abs(middle - position) < tolerance
        remaining_mask &= ~surface_mask
        layer_mask = surface_mask & candidate_mask
        if layer_mask.sum() < MIN_LAYER_PIXELS:
            continue
        far_mask = relative_positions > (2 * position - first)[..., None]
        far_photons = (echoes[..., ECHO_AMPLITUDE] * far_mask).sum(-1, where=far_mask)
        vicinity_mask = maximum_filter(layer_mask, 5)
        unoccluded_photons = far_photons[vicinity_mask & ~surface_mask]
        # A weak echo is more likely to be a ghost, so it needs less transmission to be a layer.
        significance = np.median(echoes[surface_mask, 1, ECHO_SIGNIFICANCE])
        min_transmission = 0.7 if significance > HIGH_SIGNIFICANCE else 0.4
        is_transmissive = len(unoccluded_photons) > 0 and (
            far_photons[vicinity_mask & surface_mask].mean()
            > min_transmission * unoccluded_photons.mean()
        )
        min_interior_pixels = max(MIN_LAYER_PIXELS, 0.6 * (surface_mask & interior_mask).sum())
        if is_transmissive or (layer_mask & interior_mask).sum() >= min_interior_pixels:
            median_position = float(np.median(middle[layer_mask]))
            layers.append(SecondaryScreenLayer(median_position, maximum_filter(layer_mask, 21)))
    return layers


def select_near_and_far(
    echoes: Array, zero_bins: Array, tolerance: float, layers: list[SecondaryScreenLayer]
) -> Array:
    """Return (H,W,2,4): the first echo and the strongest later one, excluding those of `layers`."""
    for position, pixel_mask in layers:
        relative_positions = echoes[..., ECHO_POSITION] - zero_bins[..., None]
        layer_mask = abs(relative_positions - position) < 2 * tolerance
        # A first echo belongs to the layer only if its pixel missed the echo of the screen.
        first = relative_positions[..., 0]
        neighbours = (shift_image(first, *offset) for offset in iterate_offsets(1))
        nearer_count = np.sum([neighbour < first - 2 * tolerance for neighbour in neighbours], 0)
        weak_mask = echoes[..., 0, ECHO_SIGNIFICANCE] < 5 * HIGH_SIGNIFICANCE
        layer_mask[..., 0] &= (nearer_count >= 4) & weak_mask
        echoes = select_echoes(echoes, ~(layer_mask & pixel_mask[..., None]))
    strongest = 1 + np.nan_to_num(echoes[..., 1:, ECHO_AMPLITUDE]).argmax(-1)
    return np.take_along_axis(echoes, np.stack([0 * strongest, strongest], -1)[..., None], -2)
