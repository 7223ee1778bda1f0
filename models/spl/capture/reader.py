"""Opens a capture for computation: rays, normalised poses and streamed histograms."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.archive import Archive
from models.spl.capture.blocks import AXES, Block, read_blocks
from models.spl.capture.header import (
    DEFAULT_LIMITS,
    CaptureHeader,
    open_bounded_archive,
    read_header,
)
from models.spl.capture.rays import compute_pixel_rays
from models.spl.settings import CaptureLimits, ReconstructionSettings

MAX_PHOTON_COUNT = 1e15
OPENGL_TO_OPENCV = np.diag([1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True)
class Capture:
    """An open capture. Its histograms remain in `archive` until they are iterated."""

    header: CaptureHeader  # With the settings applied: sensor-to-world poses in OpenCV axes.
    rays: Array  # (H, W, 3) unit vectors in the sensor frame.
    valid_ray_mask: Array  # (H, W). Where it is False, `rays` has the placeholder (0, 0, 1).
    range_offset: Array  # (H, W) in metres, and 0 at dead pixels.
    dead_pixel_mask: Array  # (H, W). The histograms of these pixels are read as zeros.
    archive: Archive

    def iter_blocks(self) -> Iterator[Block]:
        """Yield (view, rows, float32 counts (rows, W, B)) in one pass over the file."""
        histograms = self.archive.open_array("histograms")
        for view, rows, values in read_blocks(histograms, AXES[-len(histograms.shape) :]):
            with np.errstate(over="ignore", invalid="ignore"):
                counts = values.astype(np.float32, order="C")
            counts[self.dead_pixel_mask[rows]] = 0
            if values.dtype.kind != "u":
                check_counts((view, rows, counts), "`histograms`")
            yield view, rows, counts

    def iter_views(self) -> Iterator[Array]:
        """Yield the float32 counts (H, W, B) of each view in one pass over the file."""
        view_blocks = []
        for _, rows, counts in self.iter_blocks():
            view_blocks.append(counts)
            if rows.stop == self.header.row_count:
                yield counts if len(view_blocks) == 1 else np.concatenate(view_blocks)
                view_blocks = []

    def compute_ranges(self, positions: Array) -> Array:
        """Convert echo `positions` (..., H, W) from bins to metres, with NaN at dead pixels."""
        ranges = (positions - self.header.zero_bin) * self.header.bin_metres - self.range_offset
        return np.where(self.dead_pixel_mask, np.nan, ranges)


@contextmanager
def open_capture(
    path: Path,
    settings: ReconstructionSettings = ReconstructionSettings(),
    limits: CaptureLimits = DEFAULT_LIMITS,
) -> Iterator[Capture]:
    """Open and validate the capture at `path`. The counts are validated as they are read."""
    with path.open("rb") as file:
        yield read_capture(open_bounded_archive(file, limits), settings, limits)


def read_capture(
    archive: Archive, settings: ReconstructionSettings, limits: CaptureLimits
) -> Capture:
    """Read every array of `archive` except `histograms`, and apply the overrides in `settings`."""
    header = read_header(archive, limits)
    range_offset = np.zeros((header.row_count, header.column_count))
    if "range_offset" in archive.names:
        range_offset = archive.open_array("range_offset").read_all().astype(np.float64, order="C")
    if np.isinf(range_offset).any():
        raise InputError(
            "`range_offset` contains infinity: provide metres, or NaN for a dead pixel"
        )
    declared_dead_mask = np.isnan(range_offset)
    warnings: list[str] = []
    if header.intrinsics is None:
        rays = _read_rays(archive, declared_dead_mask)
    else:
        rays, warnings = _compute_lens_rays(header, header.intrinsics)
    valid_ray_mask = np.asarray(np.isfinite(rays).all(axis=-1))
    rays[~valid_ray_mask] = 0, 0, 1
    dead_pixel_mask = declared_dead_mask | ~valid_ray_mask
    if dead_pixel_mask.all():
        raise InputError("`range_offset` is NaN, which marks a dead pixel, for every pixel")
    header = replace(
        header,
        poses=normalise_poses(header.poses, settings),
        query_poses=normalise_poses(header.query_poses, settings),
        cycles=header.cycles if settings.cycles is None else float(settings.cycles),
        dead_time_s=header.dead_time_s if settings.dead_time_s is None else settings.dead_time_s,
        warnings=(*header.warnings, *warnings),
    )
    range_offset = np.where(dead_pixel_mask, 0.0, range_offset)
    return Capture(header, rays, valid_ray_mask, range_offset, dead_pixel_mask, archive)


def normalise_poses(poses: Array, settings: ReconstructionSettings) -> Array:
    """Return `poses` as sensor-to-world transforms in OpenCV axes, with orthonormal rotations."""
    poses = poses.copy()
    u, _, vh = np.linalg.svd(poses[:, :3, :3])
    poses[:, :3, :3] = u @ vh
    poses[:, 3] = 0, 0, 0, 1
    if settings.invert_poses:
        poses = np.linalg.inv(poses)
    return poses @ OPENGL_TO_OPENCV if settings.pose_axes == "opengl" else poses


def check_counts(block: Block, subject: str) -> None:
    """Raise `InputError` at the first negative, non-finite or oversized count in `block`."""
    view, rows, counts = block
    if counts.min() >= 0 and float(counts.max()) <= MAX_PHOTON_COUNT:  # NaN fails both tests.
        return
    valid_mask = (counts >= 0) & (counts <= np.float64(MAX_PHOTON_COUNT))
    row, column, bin_index = np.unravel_index(valid_mask.argmin(), valid_mask.shape)
    value = counts[row, column, bin_index]
    if not np.isfinite(value):
        requirement = "must be finite; mark a dead pixel with NaN in `range_offset`"
    elif value < 0:
        requirement = "cannot be negative; do not subtract the background"
    else:
        requirement = f"cannot exceed {MAX_PHOTON_COUNT:g}"
    raise InputError(
        f"{subject} contains {value:g} at view {view}, row {rows.start + row}, column {column}, "
        f"bin {bin_index}: photon counts {requirement}"
    )


def _read_rays(archive: Archive, dead_pixel_mask: Array) -> Array:
    """Return the normalised `rays` array. Only dead pixels may have non-finite rays."""
    rays = archive.open_array("rays").read_all().astype(np.float64, order="C")
    with np.errstate(all="ignore"):
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    rays[~rays.any(axis=-1)] = np.nan
    invalid_pixels = np.argwhere(~np.isfinite(rays).all(axis=-1) & ~dead_pixel_mask)
    if len(invalid_pixels):
        row, column = invalid_pixels[0]
        raise InputError(
            f"`rays` is zero or not finite at row {row}, column {column}: provide a direction, "
            "or mark the pixel as dead with NaN in `range_offset`"
        )
    return rays


def _compute_lens_rays(header: CaptureHeader, intrinsics: Array) -> tuple[Array, list[str]]:
    """Return unit rays, with NaN where the distortion is not invertible, and any warnings."""
    rays = compute_pixel_rays(intrinsics, header.distortion, header.row_count, header.column_count)
    invalid_count = int(np.isnan(rays[..., 2]).sum())
    pixel_count = header.row_count * header.column_count
    if invalid_count > pixel_count / 2:
        raise InputError(
            f"`distortion` and `intrinsics` define no ray for {invalid_count:,} of {pixel_count:,} "
            "pixels: check that the order is (k1, k2, p1, p2) and the focal lengths are in pixels"
        )
    warning = f"`distortion` defines no ray for {invalid_count:,} outer pixels: treated as dead"
    return rays, [warning] if invalid_count else []
