"""Simulates a capture through a screen, a clean capture without it, and the ground truth."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from models.array_types import Array
from models.atomic_file import write_atomically
from models.errors import LimitError
from models.spl.capture.blocks import Block
from models.spl.capture.header import DEFAULT_LIMITS, MAX_BINS, MAX_VIEWS, SPEED_OF_LIGHT
from models.spl.capture.rays import build_camera_matrix, compute_pixel_rays
from models.spl.capture.writer import check_capture_suffix, write_capture
from models.spl.job import ProgressCountCallback, ignore_progress
from models.spl.simulate.scene import RayHits, Room, intersect_screen, sample_arc_poses
from models.spl.simulate.sensor import Pulse, sample_counts
from models.validation import check_choice, declare_option, validate_fields

BIN_WIDTH_S, ZERO_BIN = 7.5e-10, 12.0
BIN_METRES = SPEED_OF_LIGHT * BIN_WIDTH_S / 2
DISTORTION = np.array([-0.14, 0.025, 0.001, -0.0005, 0.0])
REFERENCE_FLUX = 8.0  # Photons per cycle from a surface with albedo 1 at a range of 1 m.
BLOCK_BINS = 2**22
EDGE_THRESHOLD_METRES = 0.3  # A larger range spread within a pixel makes it an edge pixel.
MARKER_ARRAY_NAME = "simulated"  # Distinguishes simulated files from measured ones.

SIZE_PRESETS = {  # (views, queries, rows, columns, bins)
    "tiny": (3, 1, 24, 32, 128),
    "small": (4, 2, 48, 64, 192),
    "half": (10, 6, 96, 128, 672),
    "full": (10, 6, 192, 256, 672),
}


@dataclass(frozen=True)
class ScreenMaterial:
    """The optical properties and the shape of a screen."""

    albedo: float
    transmittance: float  # For one pass through the screen.
    scattering: float  # The broadening of the transmitted pulse, from 0 to 1.
    fold_amplitude: float = 0.0  # In metres.


SCREEN_MATERIALS = {
    "mesh": ScreenMaterial(0.12, 0.65, 0.2),
    "net": ScreenMaterial(0.3, 0.5, 0.5),
    "curtain": ScreenMaterial(0.55, 0.38, 1.0, fold_amplitude=0.05),
    "none": None,
}


@dataclass(frozen=True)
class SimulationConfig:
    """The parameters of a simulation. Fields up to `light` are flags of `simulate screen`."""

    views: int = declare_option(4, minimum=1, maximum=MAX_VIEWS // 2)
    queries: int = declare_option(2, minimum=0, maximum=MAX_VIEWS // 2)
    rows: int = declare_option(48, minimum=1, maximum=1024)
    columns: int = declare_option(64, minimum=1, maximum=1024)
    bins: int = declare_option(192, minimum=64, maximum=MAX_BINS)
    screen: Literal["mesh", "net", "curtain", "none"] = "net"
    seed: int = declare_option(0, minimum=0, maximum=2**32 - 1)
    light: float = declare_option(1.0, "Scale factor of the laser power.", minimum=0, maximum=1000)
    ambient_rate: float = declare_option(1.5e-4, "Photons per cycle and bin.", minimum=0, maximum=1)
    pulse_width_bins: float = declare_option(8.0, minimum=0.5, maximum=64)
    cycles: int = declare_option(6000, minimum=1, maximum=2**32 - 1)
    dead_bins: int = declare_option(14, "Dead time in bins.", minimum=0, maximum=MAX_BINS)
    dead_pixel_fraction: float = declare_option(0.003, minimum=0, maximum=0.5)

    @classmethod
    def from_preset(cls, size: str, **overrides: Any) -> Self:
        """Return the configuration for a key of `SIZE_PRESETS`, with `overrides` applied."""
        check_choice("size", size, SIZE_PRESETS)
        return replace(cls(*SIZE_PRESETS[size]), **overrides)

    def __post_init__(self) -> None:
        validate_fields(self)
        ray_count = (self.views + self.queries) * self.rows * self.columns
        if ray_count > DEFAULT_LIMITS.max_rays or ray_count * self.bins > DEFAULT_LIMITS.max_bins:
            raise LimitError(
                f"{ray_count:,} rays of {self.bins} bins exceed the capture limits of "
                f"{DEFAULT_LIMITS.max_rays:,} rays and {DEFAULT_LIMITS.max_bins:,} bins in total: "
                "use fewer views, pixels or bins"
            )


@dataclass(frozen=True)
class SimulatedArrays:
    """The outputs of a simulation, each as keyword arguments for `numpy.savez`."""

    capture: dict[str, Any]
    clean: dict[str, Any]  # Its views are the captured views, followed by the query views.
    truth: dict[str, Any]


@dataclass(frozen=True)
class SimulatedFiles:
    """The output paths of a simulation."""

    capture: Path
    clean: Path
    truth: Path


def simulate_screen(config: SimulationConfig) -> SimulatedArrays:
    """Return in memory the same arrays that `write_simulation` streams to files."""
    simulator = _Simulator(config)

    def build_capture(clean: bool) -> dict[str, Any]:
        counts = np.concatenate([counts for _, _, counts in simulator.iter_blocks(clean)])
        histograms = np.ascontiguousarray(counts).reshape(simulator.get_shape(clean))
        return {"histograms": histograms} | simulator.build_metadata(clean)

    return SimulatedArrays(
        build_capture(clean=False), build_capture(clean=True), simulator.compute_truth()
    )


def write_simulation(
    output_path: Path,
    config: SimulationConfig,
    report_progress: ProgressCountCallback = ignore_progress,
) -> SimulatedFiles:
    """Write the three files of a simulation. `output_path` is a directory or the capture's path."""
    files = resolve_output_paths(output_path)
    simulator = _Simulator(config)

    def iter_blocks_with_progress(clean: bool) -> Iterator[Block]:
        for view, rows, counts in simulator.iter_blocks(clean):
            completed_views = clean * config.views + view + rows.stop / config.rows
            report_progress(completed_views, config.views + len(simulator.poses))
            yield view, rows, counts

    dtype = np.min_scalar_type(config.cycles)
    for path, clean in ((files.capture, False), (files.clean, True)):
        metadata, shape = simulator.build_metadata(clean), simulator.get_shape(clean)
        write_capture(path, metadata, shape, dtype, iter_blocks_with_progress(clean))
    with write_atomically(files.truth) as temporary_path:
        np.savez_compressed(temporary_path, **simulator.compute_truth())
    return files


def resolve_output_paths(path: Path) -> SimulatedFiles:
    """Return the paths that `write_simulation` writes for the output `path`."""
    if not path.suffix or path.is_dir():
        return SimulatedFiles(path / "capture.npz", path / "clean.npz", path / "truth.npz")
    check_capture_suffix(path)
    return SimulatedFiles(path, path.with_suffix(".clean.npz"), path.with_suffix(".truth.npz"))


class _Simulator:
    """The room, the sensor and the poses that `config.seed` determines.

    Methods with a `clean` parameter describe the capture without the screen when it is true.
    """

    def __init__(self, config: SimulationConfig) -> None:
        self.config = config
        rng = np.random.default_rng(config.seed)
        self.room = Room.sample_layout(rng)
        self.material = SCREEN_MATERIALS[config.screen]
        view_positions = np.linspace(-1, 1, config.views) * (config.views > 1)
        # The first view is the one nearest to the centre of the arc.
        view_positions = view_positions[np.argsort(abs(view_positions), kind="stable")]
        query_positions = np.linspace(-1, 1, config.queries + 2)[1:-1] + 0.05
        self.poses = sample_arc_poses(np.concatenate([view_positions, query_positions]), rng)

        image_shape = config.rows, config.columns
        focal_length = 0.68 * max(image_shape)
        self.intrinsics = build_camera_matrix(
            focal_length, focal_length, (config.columns - 1) / 2, (config.rows - 1) / 2
        )
        self.rays = compute_pixel_rays(self.intrinsics, DISTORTION, *image_shape)
        # Each pixel is supersampled 2 × 2, so a pixel on a depth edge has two echoes.
        self.subpixel_rays = [
            compute_pixel_rays(
                self.intrinsics + np.outer([*shift, 0], [0, 0, 1]), DISTORTION, *image_shape
            )
            for shift in itertools.product((-0.25, 0.25), repeat=2)
        ]
        self.range_offset = rng.normal(0, 0.02, image_shape)
        self.dead_pixel_mask = rng.random(image_shape) < config.dead_pixel_fraction

        width = config.pulse_width_bins
        scattering = self.material.scattering if self.material else 0
        edge_sigma = 0.3 + 0.12 * width
        self.direct_pulse = Pulse.create_flat_top(width, edge_sigma, 0.04)
        self.transmitted_pulse = Pulse.create_flat_top(
            width, edge_sigma * (1 + 0.6 * scattering), 0.04 + 0.22 * scattering
        )

    def get_shape(self, clean: bool) -> tuple[int, int, int, int]:
        """Return the shape (V, H, W, B) of the histograms."""
        view_count = len(self.poses) if clean else self.config.views
        return view_count, self.config.rows, self.config.columns, self.config.bins

    def build_metadata(self, clean: bool) -> dict[str, Any]:
        """Return every capture array except `histograms`."""
        view_count = self.get_shape(clean)[0]
        query_poses = self.poses[view_count:]
        range_offset = np.where(self.dead_pixel_mask, np.nan, self.range_offset)
        return ({"query_poses": query_poses} if len(query_poses) else {}) | {
            "poses": self.poses[:view_count],
            "bin_width_s": BIN_WIDTH_S,
            "zero_bin": ZERO_BIN,
            "intrinsics": self.intrinsics,
            "distortion": DISTORTION[:4],
            "cycles": self.config.cycles,
            "dead_time_s": self.config.dead_bins * BIN_WIDTH_S,
            "range_offset": range_offset.astype(np.float32),
            MARKER_ARRAY_NAME: True,
        }

    def iter_blocks(self, clean: bool) -> Iterator[Block]:
        """Yield the sampled counts, ordered by view and then by row."""
        view_count, row_count, column_count, bin_count = self.get_shape(clean)
        block_height = max(1, BLOCK_BINS // (column_count * bin_count))
        first_rows = range(0, row_count, block_height)
        for view, first_row in itertools.product(range(view_count), first_rows):
            rows = slice(first_row, min(first_row + block_height, row_count))
            rates = self._compute_rates(view, rows, None if clean else self.material)
            rng = np.random.default_rng([self.config.seed, clean, view, first_row])
            counts = sample_counts(rates, self.config.cycles, self.config.dead_bins, rng)
            yield view, rows, counts.reshape(-1, column_count, bin_count)

    def compute_truth(self) -> dict[str, Any]:
        """Return the ground-truth arrays of the captured and the query views."""
        views = [self._compute_view_truth(view) for view in range(len(self.poses))]
        foreground, hidden, object_mask, edge_mask = (
            np.reshape(arrays, self.get_shape(clean=True)[:3])
            for arrays in zip(*views, strict=True)
        )
        max_range = (self.config.bins - 1 - ZERO_BIN) * BIN_METRES
        occluded_mask = foreground < hidden
        has_far_echo = occluded_mask & (hidden < max_range)
        echo_state = (foreground < max_range).astype(np.uint8) + has_far_echo
        return {
            "foreground": foreground.astype(np.float32),
            "hidden": hidden.astype(np.float32),
            "behind_screen": occluded_mask,
            "object": object_mask,
            "edge": edge_mask,
            "echo_state": (echo_state * ~self.dead_pixel_mask)[: self.config.views],
            "poses": self.poses,
            "rays": self.rays,
            "bin_metres": BIN_METRES,
            MARKER_ARRAY_NAME: True,
        }

    def _compute_view_truth(self, view: int) -> tuple[Array, Array, Array, Array]:
        """Return the flattened foreground range, hidden range, object mask and edge mask."""
        # Index 0 is the pixel centre.
        casts = [
            self._cast_rays(view, rays, self.material) for rays in (self.rays, *self.subpixel_rays)
        ]
        hidden = np.array([opaque.range for opaque, _, _ in casts])
        foreground = np.minimum(hidden, [screen.range for _, screen, _ in casts])
        range_spread = np.maximum(np.ptp(foreground, axis=0), np.ptp(hidden, axis=0))
        _, _, object_mask = casts[0]
        return foreground[0], hidden[0], object_mask, range_spread > EDGE_THRESHOLD_METRES

    def _cast_rays(
        self, view: int, rays: Array, material: ScreenMaterial | None
    ) -> tuple[RayHits, RayHits, Array]:
        """Return the opaque hits, the screen hits, and a mask of hits on the figure or crate."""
        origin, rays = self.poses[view, :3, 3], rays.reshape(-1, 3) @ self.poses[view, :3, :3].T
        opaque_hits, object_mask = self.room.cast_rays(origin, rays)
        if material is None:
            screen_hits = RayHits(np.full(len(rays), np.inf), np.zeros(len(rays)))
        else:
            hits = intersect_screen(origin, rays, material.fold_amplitude)
            screen_hits = RayHits(hits.range, hits.reflectance * material.albedo)
        return opaque_hits, screen_hits, object_mask

    def _compute_rates(self, view: int, rows: slice, material: ScreenMaterial | None) -> Array:
        """Return the incident photons per cycle for each pixel in `rows` and each bin."""
        range_offset = self.range_offset[rows].ravel()
        rates = np.full((len(range_offset), self.config.bins), self.config.ambient_rate, np.float32)
        flux = REFERENCE_FLUX * self.config.light / len(self.subpixel_rays)
        round_trip_transmittance = material.transmittance**2 if material else 1
        for rays in self.subpixel_rays:
            opaque_hits, screen_hits, _ = self._cast_rays(view, rays[rows], material)
            occluded_mask = np.isfinite(screen_hits.range)
            for pulse, hits, mask, transmittance in (
                (self.direct_pulse, screen_hits, occluded_mask, 1),
                (self.direct_pulse, opaque_hits, ~occluded_mask, 1),
                (self.transmitted_pulse, opaque_hits, occluded_mask, round_trip_transmittance),
            ):
                positions = ZERO_BIN + (hits.range + range_offset) / BIN_METRES
                amplitudes = transmittance * flux * hits.reflectance / hits.range**2
                pulse.add_echoes(rates, np.where(mask, positions, np.inf), amplitudes)
        rates[self.dead_pixel_mask[rows].ravel()] = 0
        return rates
