"""Conversion of predicted classes to the ASPRS classification codes of LAS."""

import numpy as np

from models.array_types import Array
from models.clouds.class_schemes import ClassScheme
from models.clouds.labelled_cloud import LabelledCloud

UNCLASSIFIED = 1
GROUND_CODES = (2, 11)  # Ground and road surface.
LOW_VEGETATION, MEDIUM_VEGETATION = 3, 4  # High vegetation is 5.
NOISE_CODES = (7, 18)  # Low noise and high noise.
VEGETATION_HEIGHTS_M = (0.5, 2.0)  # The heights at which medium and high vegetation start.
_CELL_SIZE_M = 1.0
_GROUND_NEIGHBOUR_COUNT = 5


def compute_asprs_classes(result: LabelledCloud) -> Array:
    """Return each point's ASPRS code as (N,) uint8."""
    categories = result.scheme.categories
    uses_raw_ids = _has_asprs_ids(result.scheme)
    codes = [category.raw_ids[0] if uses_raw_ids else category.asprs for category in categories]
    classes: Array = np.array([*codes, UNCLASSIFIED], np.uint8).take(result.labels)
    # A scheme that names the three vegetation codes itself needs no estimate of the height.
    if not uses_raw_ids and LOW_VEGETATION not in codes and result.preprocessed_xyz is not None:
        valid_mask = result.labels >= 0
        classes[valid_mask] = _split_vegetation(classes[valid_mask], result.preprocessed_xyz)
    return classes


def _has_asprs_ids(scheme: ClassScheme) -> bool:
    """Return whether `scheme` assigns no ASPRS codes, and each of its ids is such a code."""
    return all(
        category.asprs == UNCLASSIFIED
        and (category.raw_ids[0] <= 22 or 64 <= category.raw_ids[0] <= 255)  # Others are reserved.
        for category in scheme.categories
    )


def _split_vegetation(classes: Array, xyz: Array) -> Array:
    """Reassign medium vegetation by its height above the nearest predicted ground."""
    from scipy.spatial import KDTree

    vegetation_mask, ground_mask = classes == MEDIUM_VEGETATION, np.isin(classes, GROUND_CODES)
    if not (vegetation_mask.any() and ground_mask.any()):
        return classes
    ground, vegetation = xyz[ground_mask], xyz[vegetation_mask]
    ground_cells, cell_indices = _group_by_cell(ground)
    cell_heights = np.full(len(ground_cells), np.inf)
    np.minimum.at(cell_heights, cell_indices, ground[:, 2].astype(float))
    vegetation_cells, cell_indices = _group_by_cell(vegetation)
    ranks = list(range(1, min(_GROUND_NEIGHBOUR_COUNT, len(ground_cells)) + 1))
    _, neighbours = KDTree(ground_cells).query(vegetation_cells, ranks)
    # The median ignores isolated cells that were mislabelled as ground.
    heights = vegetation[:, 2] - np.median(cell_heights[neighbours], axis=1)[cell_indices]
    classes[vegetation_mask] = LOW_VEGETATION + np.digitize(heights, VEGETATION_HEIGHTS_M)
    return classes


def _group_by_cell(xyz: Array) -> tuple[Array, Array]:
    """Return the (K, 2) occupied cells of a horizontal grid, and each point's index into them."""
    cells = np.floor(xyz[:, :2] / _CELL_SIZE_M).astype(float)
    keys, indices = np.unique(cells[:, 0] + 1j * cells[:, 1], return_inverse=True)
    return np.column_stack([keys.real, keys.imag]), indices
