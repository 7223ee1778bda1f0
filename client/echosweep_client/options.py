"""The query options of the routes. The server validates them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np


class SegmentOptions(TypedDict, total=False):
    model: str | None
    votes: int | None
    logits: bool
    format: str | None
    columns: int | str | Sequence[str] | None
    intensity_field: str | None
    intensity_scale: float | None
    units: str | None
    up: str | Sequence[float] | None
    ego_box: str | Sequence[float] | None


class ReconstructOptions(TypedDict, total=False):
    steps: int | None
    seed: int
    cycles: int | None
    dead_time_s: float | None
    pose_axes: Literal["opencv", "opengl"]
    invert_poses: bool
    first_photon: bool
    heads: int
    localisation: float
    partition: float
    webhook: str | None


def format_query(options: Mapping[str, Any]) -> dict[str, str]:
    """Format each option that is not None. A sequence becomes a comma-separated list."""
    return {
        name: ",".join(map(str, np.ravel(value))) if np.ndim(value) else str(value)
        for name, value in options.items()
        if value is not None
    }
