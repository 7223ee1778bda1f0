"""The search over units and ground planes, in which a network scores each hypothesis."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from models.array_types import Array
from models.geometry.orientation.network import load_scorer
from models.geometry.orientation.planes import (
    Plane,
    count_plane_inliers,
    find_planes,
    fit_level_plane,
    measure_wall_support,
)
from models.geometry.orientation.result import Orientation, measure_angle
from models.geometry.orientation.windows import (
    MIN_WINDOW_POINTS,
    Window,
    WindowSampler,
    rasterise_window,
)

# Scores and penalties are log odds.
ACCEPT_SCORE = 2.0  # The default hypothesis needs no search above this.
MIN_SCORE = -2.5  # Below this, no hypothesis has enough evidence to replace the default.
SPARSE_POINT_COUNT = 2000  # A smaller cloud is more ambiguous, so it needs ACCEPT_SCORE instead.
UNIT_PENALTY = 1.0  # for a unit other than the default
# The best hypothesis must exceed the default one by this margin, or by twice it for a consensus.
MIN_MARGIN = 3.5
FINALIST_COUNT = 3
# The finalists are scored again in windows at these distance quantiles from the cloud's median.
CENTRE_RANKS = (0.15, 0.35, 0.6)
# Ground within the first angle of an axis is level. Up to the second, walls can show a slope.
MAX_LEVEL_TILT_DEG, MAX_SLOPE_DEG = 5.0, 17.0
MIN_GROUND_FRACTION = 0.07
MIN_WALL_SUPPORT = 0.01
# The ground has at least this fraction of the inliers of any plane within this angle of it.
MIN_INLIER_RATIO, MAX_SLICE_ANGLE_DEG = 0.5, 40.0

_AXES = np.concatenate([np.eye(3), -np.eye(3)])


class _Hypothesis(NamedTuple):
    unit: str
    window: Window
    plane: Plane


def estimate_orientation(
    xyz: Array,
    metres_per_unit: Mapping[str, float],
    default: Orientation,
    *,
    is_up_known: bool = False,
    is_consensus: bool = False,
) -> Orientation:
    """Estimate the up direction and the unit of the finite points `xyz` (N, 3).

    The candidate units are the keys of `metres_per_unit`. With `is_up_known`, the direction of
    `default` is kept. With `is_consensus`, `default` comes from other sweeps of the same sensor,
    so replacing it needs more evidence.
    """
    unsupported = default._replace(is_supported=is_consensus)
    if len(xyz) < MIN_WINDOW_POINTS:
        return unsupported
    default_up = np.divide(default.up, np.linalg.norm(default.up))
    sampler = WindowSampler(xyz)
    level = _fit_hypothesis(sampler, default.unit, metres_per_unit, default_up)
    if (
        level is not None
        and (is_up_known or _is_level(level, default.up))
        and _score_hypotheses([level])[0] > ACCEPT_SCORE
    ):
        return default

    hypotheses = _list_hypotheses(sampler, metres_per_unit, default_up, not is_up_known)
    if not hypotheses:
        return unsupported
    scores = _score_hypotheses(hypotheses)
    penalties = UNIT_PENALTY * np.array([other.unit != default.unit for other in hypotheses])
    finalists = set(np.argsort(penalties - scores)[:FINALIST_COUNT])
    is_default = np.array(
        [
            other.unit == default.unit and _measure_tilt(other, default.up) <= MAX_SLOPE_DEG
            for other in hypotheses
        ]
    )
    rival = max(np.flatnonzero(is_default), key=scores.__getitem__, default=None)
    samplers = [WindowSampler(xyz, rank) for rank in CENTRE_RANKS]
    for index in finalists if rival is None else finalists | {rival}:
        unit, _, plane = hypotheses[index]
        others = [_fit_hypothesis(other, unit, metres_per_unit, plane.normal) for other in samplers]
        scores[index] = np.mean([scores[index], *_score_hypotheses(list(filter(None, others)))])
    best = max(finalists, key=(scores - penalties).__getitem__)
    if rival is not None and scores[best] < scores[rival] + MIN_MARGIN * (1 + is_consensus):
        best = rival
    min_score = ACCEPT_SCORE if len(xyz) < SPARSE_POINT_COUNT else MIN_SCORE
    if scores[best] < min_score or not _has_ground(hypotheses[best]):
        return unsupported
    up = default.up if is_up_known else _choose_vertical(hypotheses[best], hypotheses)
    estimate = Orientation(up, hypotheses[best].unit)
    return default if is_consensus and estimate.matches(default) else estimate


def _fit_hypothesis(
    sampler: WindowSampler, unit: str, metres_per_unit: Mapping[str, float], up: Array
) -> _Hypothesis | None:
    """Return the hypothesis for `unit` whose ground is about normal to `up`, if it has a window."""
    window = sampler.cut_window(metres_per_unit[unit])
    return window and _Hypothesis(unit, window, fit_level_plane(window.points, up))


def _list_hypotheses(
    sampler: WindowSampler, metres_per_unit: Mapping[str, float], up: Array, search_planes: bool
) -> list[_Hypothesis]:
    hypotheses = []
    for unit in metres_per_unit:
        if level := _fit_hypothesis(sampler, unit, metres_per_unit, up):
            planes = _add_flipped(find_planes(level.window.points)) if search_planes else []
            candidates = [level, *(level._replace(plane=plane) for plane in planes)]
            hypotheses += [other for other in candidates if not _is_dominated(other, planes)]
    return hypotheses


def _is_level(hypothesis: _Hypothesis, up: Sequence[float]) -> bool:
    if _measure_tilt(hypothesis, up) > MAX_LEVEL_TILT_DEG:
        return False
    return not _is_dominated(hypothesis, _add_flipped(find_planes(hypothesis.window.points, 2)))


def _add_flipped(planes: list[Plane]) -> list[Plane]:
    return planes + [plane.flip() for plane in planes]


def _is_dominated(hypothesis: _Hypothesis, planes: Sequence[Plane]) -> bool:
    """Return whether one of `planes` is far larger and similar in direction.

    The hypothesis is then a slice through tilted ground, which the network takes for a hillside.
    """
    similar = [
        plane
        for plane in planes
        if _measure_tilt(hypothesis, plane.normal.tolist()) <= MAX_SLICE_ANGLE_DEG
    ]
    counts = count_plane_inliers(hypothesis.window.points[:, :2048], [hypothesis.plane, *similar])
    return bool(counts[0] < MIN_INLIER_RATIO * counts.max())


@torch.no_grad()
def _score_hypotheses(hypotheses: Sequence[_Hypothesis]) -> Array:
    if not hypotheses:
        return np.empty(0)
    rasters = np.stack([rasterise_window(window.points, plane) for _, window, plane in hypotheses])
    fractions = torch.tensor([hypothesis.window.fraction for hypothesis in hypotheses])
    scores: Array = load_scorer()(torch.from_numpy(rasters.view(np.uint8)), fractions).numpy()
    return scores


def _has_ground(hypothesis: _Hypothesis) -> bool:
    """Return whether the plane is a surface. The network has not seen volumes of random points."""
    normal, offset = hypothesis.plane
    planes = [Plane(normal, offset + shift_m) for shift_m in (0, -0.3, 0.3)]
    on_plane, *beside = count_plane_inliers(hypothesis.window.points, planes)
    point_count = hypothesis.window.points.shape[1]
    return bool(on_plane > max(*beside, MIN_GROUND_FRACTION * point_count))


def _choose_vertical(best: _Hypothesis, hypotheses: Sequence[_Hypothesis]) -> tuple[float, ...]:
    """Return the nearest coordinate axis if the ground is level or sloped, and else its normal.

    The network hardly distinguishes a road from a bank beside it, so the inlier counts decide.
    """
    points, axis = best.window.points, _AXES[np.argmax(_AXES @ best.plane.normal)]
    candidates = [fit_level_plane(points, axis), fit_level_plane(points, best.plane.normal)]
    candidates += [other.plane for other in hypotheses if other.unit == best.unit]
    planes = [
        plane for plane in candidates if _measure_tilt(best, plane.normal.tolist()) <= MAX_SLOPE_DEG
    ]
    inlier_counts = count_plane_inliers(points, planes)
    tilts_deg = np.array([measure_angle(plane.normal.tolist(), axis.tolist()) for plane in planes])
    normal, tilt_deg = planes[inlier_counts.argmax()].normal, tilts_deg[inlier_counts.argmax()]
    level_count = inlier_counts[tilts_deg <= MAX_LEVEL_TILT_DEG].max(initial=0)
    is_axis = level_count >= MIN_INLIER_RATIO * inlier_counts.max()
    if not is_axis and tilt_deg <= MAX_SLOPE_DEG:
        for_axis, for_normal = measure_wall_support(points, np.array([axis, normal]))
        is_axis = for_axis > for_normal + MIN_WALL_SUPPORT
    # The reply reports these digits, so passing them as the `up` option repeats the result.
    return tuple(((axis if is_axis else normal.round(3)) + 0.0).tolist())


def _measure_tilt(hypothesis: _Hypothesis, up: Sequence[float]) -> float:
    return measure_angle(hypothesis.plane.normal.tolist(), up)
