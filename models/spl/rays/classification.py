"""Classification of each ray, and its target range in each layer, from the detected echoes.

The number of returns does not determine the class. A mixed pixel at the edge of an opaque object
has two returns without a screen, and a single return belongs to the screen alone if the echo
behind it was too weak to detect.
"""

import numpy as np
from scipy import ndimage

from models.array_types import Array
from models.spl.job import ProgressCallback
from models.spl.rays.depth_completion import complete_hidden_ranges
from models.spl.rays.neighbourhood import (
    compute_gradients,
    count_neighbours,
    iterate_offsets,
    shift_image,
    smooth_ranges,
)
from models.spl.rays.opacity import restore_opaque_surfaces
from models.spl.rays.ray_classes import (
    EDGE,
    IGNORED,
    NO_RETURN,
    SCREEN_ONLY,
    SHARED_SURFACE,
    TWO_RETURNS,
    RayClassification,
)
from models.spl.rays.screen_detection import grow_screen_region, vote_screen_cells

MIN_ERROR_DIVISOR = 1000  # a range error is at least the pulse width divided by this
MIN_SCREEN_FRACTION = 0.001  # of all rays, in the interior of two-return regions
EDGE_WINDOW_PIXELS = 5  # the side of the window that is searched for both surfaces of an edge
MIN_EDGE_SUPPORT_PIXELS = 3  # in that window; tolerates pixels that missed a weak echo
MIN_COVERAGE_FRACTION = 0.4  # of a pixel; a surface that covers less is discarded
MIN_DROPOUT_NEIGHBOURS = 5  # of 8, with a return, that make a pixel without one a dropout
MIN_SILHOUETTE_NEIGHBOURS = 2  # of 8, without a return, that put a pixel on a silhouette


def classify_rays(
    ranges: Array,
    errors: Array,
    amplitudes: Array,
    rays: Array,
    poses: Array,
    dead_pixel_mask: Array,
    pulse_width_metres: float,
    report_progress: ProgressCallback,
) -> RayClassification:
    """Classify rays from the `ranges`, `errors` and `amplitudes` (V,H,W,2) of their echoes."""
    classifier = _RayClassifier(ranges, errors, amplitudes, rays, pulse_width_metres)
    classifier.resolve_edges(report_progress)
    classifier.initialise_targets()
    classifier.ignore_dropouts(dead_pixel_mask)
    classifier.detect_screen(poses, report_progress)
    classifier.ignore_silhouettes()
    classifier.complete_hidden_layer(report_progress)
    return classifier.build_result()


class _RayClassifier:
    """The arrays (V,H,W,…) that the passes of `classify_rays` update in place."""

    target_range: Array  # set by `initialise_targets`
    target_error: Array

    def __init__(
        self,
        ranges: Array,
        errors: Array,
        amplitudes: Array,
        rays: Array,
        pulse_width_metres: float,
    ) -> None:
        self.rays, self.pulse_width_metres = rays, pulse_width_metres
        self.anchors = ranges.astype(np.float32)
        self.anchor_errors = errors.clip(pulse_width_metres / MIN_ERROR_DIVISOR, pulse_width_metres)
        self.amplitudes = amplitudes
        self.intensity = amplitudes * self.anchors**2  # compensated for range
        near_mask, far_mask = np.moveaxis(np.isfinite(self.anchors), -1, 0)
        self.ray_class = np.where(far_mask, TWO_RETURNS, near_mask).astype(np.uint8)

    def resolve_edges(self, report_progress: ProgressCallback) -> None:
        """Reduce each mixed pixel to one echo. Without a screen, any two-return pixel is mixed."""
        interior_mask = ndimage.binary_erosion(
            self.ray_class == TWO_RETURNS, np.ones((1, 3, 3)), border_value=1
        )
        has_screen = bool(interior_mask.mean() >= MIN_SCREEN_FRACTION)
        for view, ray_class in enumerate(self.ray_class):
            echo_arrays = self.anchors[view], self.anchor_errors[view], self.intensity[view]
            _resolve_view_edges(ray_class, *echo_arrays, has_screen)
            report_progress(0.1)

    def initialise_targets(self) -> None:
        """Copy the anchors to the targets, and smooth the foreground layer."""
        self.target_range = self.anchors.copy()
        self.target_error = self.anchor_errors.astype(np.float32)
        for ranges, errors in zip(self.target_range, self.target_error, strict=True):
            ranges[..., 0], errors[..., 0] = smooth_ranges(ranges[..., 0], errors[..., 0])

    def ignore_dropouts(self, dead_pixel_mask: Array) -> None:
        """Ignore dead pixels, and pixels that have no return although most neighbours do."""
        for ray_class in self.ray_class:
            enclosed_mask = count_neighbours(ray_class != NO_RETURN) >= MIN_DROPOUT_NEIGHBOURS
            ray_class[((ray_class == NO_RETURN) & enclosed_mask) | dead_pixel_mask] = IGNORED

    def detect_screen(self, poses: Array, report_progress: ProgressCallback) -> None:
        """Reclassify the single returns that are from the screen as SCREEN_ONLY."""
        if not (self.ray_class == TWO_RETURNS).any():
            return
        rays, pulse_width_metres = self.rays, self.pulse_width_metres
        near_ranges = self.target_range[..., 0]
        vote_screen_cells(self.ray_class, near_ranges, rays, poses, pulse_width_metres)
        for view, ray_class in enumerate(self.ray_class):
            ranges, intensity = self.target_range[view], self.intensity[view]
            grow_screen_region(ray_class, ranges, intensity, rays, pulse_width_metres)
            report_progress(0.3)
        restore_opaque_surfaces(
            self.ray_class, self.target_range, self.amplitudes, rays, poses, pulse_width_metres
        )

    def ignore_silhouettes(self) -> None:
        """Ignore partially covered pixels next to the sky, which would dilate their surface."""
        for view, ray_class in enumerate(self.ray_class):
            intensity = self.intensity[view, ..., 0]
            neighbours = [shift_image(intensity, *offset) for offset in iterate_offsets(1)]
            silhouette_mask = (
                ((ray_class == SHARED_SURFACE) | (ray_class == SCREEN_ONLY))
                & (count_neighbours(ray_class == NO_RETURN) >= MIN_SILHOUETTE_NEIGHBOURS)
                & (intensity < MIN_COVERAGE_FRACTION * np.fmax.reduce(neighbours))
            )
            ray_class[silhouette_mask] = IGNORED
            self.target_range[view, silhouette_mask, 0] = np.nan

    def complete_hidden_layer(self, report_progress: ProgressCallback) -> None:
        """Copy opaque surfaces to the hidden layer, and infer the ranges behind the screen."""
        opaque_mask = (self.ray_class == SHARED_SURFACE) | (self.ray_class == EDGE)
        for array in (self.target_range, self.target_error):
            array[opaque_mask, 1] = array[opaque_mask, 0]
        for view, ray_class in enumerate(self.ray_class):
            report_progress(0.5 + 0.5 * view / len(self.ray_class))
            ranges, errors = self.target_range[view], self.target_error[view]
            complete_hidden_ranges(ray_class, ranges, errors, self.rays, self.pulse_width_metres)

    def build_result(self) -> RayClassification:
        """Compute the surface slopes, and mark empty layers with an infinite target range."""
        ray_class, target_range = self.ray_class, self.target_range
        slope = np.zeros((*target_range.shape, 2), np.float32)
        for view, layer in np.ndindex(len(ray_class), 2):
            inverse_range = 1 / target_range[view, ..., layer]
            gradients = compute_gradients(inverse_range)
            slope[view, :, :, layer] = np.nan_to_num(gradients / inverse_range[..., None])
        self.anchors[ray_class == EDGE, 1] = np.nan
        target_range[ray_class == NO_RETURN] = np.inf
        target_range[(ray_class == SCREEN_ONLY) & np.isnan(target_range[..., 1]), 1] = np.inf
        return RayClassification(ray_class, self.anchors, target_range, self.target_error, slope)


def _resolve_view_edges(
    ray_class: Array, ranges: Array, errors: Array, intensity: Array, has_screen: bool
) -> None:
    """Retain one echo in pixels on an opaque edge, and in pixels that the screen barely covers."""
    near, far = ranges[..., 0], ranges[..., 1]
    last_range, midpoint = np.nan_to_num(np.fmax(near, far), nan=np.inf), (near + far) / 2
    rank, window = MIN_EDGE_SUPPORT_PIXELS, EDGE_WINDOW_PIXELS
    # Nearby pixels detect only the near surface, or only the far surface.
    near_only_mask = ndimage.rank_filter(last_range, rank - 1, window, mode="mirror") < midpoint
    far_only_mask = (
        ndimage.rank_filter(np.nan_to_num(near), -rank, window, mode="mirror") > midpoint
    )
    edge_mask = (ray_class == TWO_RETURNS) & ((far_only_mask & near_only_mask) | (not has_screen))

    full_intensity = intensity.copy()  # of each surface, in a pixel that it covers completely
    for offset in iterate_offsets(1):
        neighbour_range = shift_image(near, *offset)
        neighbour_intensity = shift_image(intensity[..., 0], *offset)
        for layer, mask in enumerate((neighbour_range < midpoint, neighbour_range > midpoint)):
            matching_intensity = np.where(mask, neighbour_intensity, 0)
            full_intensity[..., layer] = np.fmax(full_intensity[..., layer], matching_intensity)
    near_coverage, far_coverage = np.moveaxis(intensity / full_intensity, -1, 0)
    use_far_mask = np.where(
        edge_mask,
        near_coverage < far_coverage,
        far_only_mask & (near_coverage < MIN_COVERAGE_FRACTION),
    )
    resolved_mask = edge_mask | use_far_mask
    for array in (ranges, errors, intensity):
        array[use_far_mask, 0] = array[use_far_mask, 1]
        array[resolved_mask, 1] = np.nan
    ray_class[resolved_mask] = EDGE
