"""The ray classes, which determine how a ray supervises the two layers of the field."""

from dataclasses import dataclass

from models.array_types import Array

NO_RETURN = 0  # both layers are empty along the ray
SHARED_SURFACE = 1  # one return, from a surface that belongs to both layers
TWO_RETURNS = 2  # the near return is from the screen, and the far one is from the hidden scene
SCREEN_ONLY = 3  # one return, from the screen
EDGE = 4  # a mixed pixel, assigned to the surface that covers more of it
IGNORED = 5  # a dead pixel, an isolated dropout, or a pixel that is mostly sky


@dataclass(frozen=True)
class RayClassification:
    """Arrays whose leading axes are (V,H,W). A layer axis is foreground, then hidden."""

    ray_class: Array
    anchors: Array  # (…,2) measured near and far ranges in metres; an EDGE ray has only one
    target_range: Array  # (…,layer) metres; infinite if the layer is empty, NaN if unknown
    range_error: Array  # (…,layer) the standard error of `target_range`, in metres
    slope: Array  # (…,layer,2) the relative gradient of 1 / `target_range` per row and column
