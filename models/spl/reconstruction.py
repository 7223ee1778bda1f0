"""The stages of a reconstruction, from an open capture to depth maps in memory."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from models.array_types import Array
from models.spl import checkpoint
from models.spl.backends.interface import Kernels
from models.spl.calibration.calibrator import Calibration, calibrate_sensor
from models.spl.capture.reader import Capture
from models.spl.echoes.detection import Echoes, detect_echoes, iterate_histogram_blocks
from models.spl.fields.occupancy_grid import build_occupancy_grid
from models.spl.fields.renderer import LossConfig
from models.spl.fitting.ray_sampler import EchoWindows, build_ray_sampler
from models.spl.fitting.trainer import FieldTrainer
from models.spl.job import ProgressCallback, scale_progress
from models.spl.layers import Layers, complete_anchors, render_layers
from models.spl.progress import ProgressTracker
from models.spl.rays.classification import classify_rays
from models.spl.rays.pose_check import check_poses
from models.spl.rays.ray_classes import IGNORED, RayClassification
from models.spl.settings import ReconstructionSettings

# The fraction of the "echoes" stage that the search takes. Ray classification takes the remainder.
SEARCH_STAGE_FRACTION = 0.9


@dataclass(frozen=True)
class Observations:
    """The measurements extracted from the histograms, to which the field is fitted."""

    calibration: Calibration
    echoes: Echoes
    windows: EchoWindows
    classification: RayClassification
    bin_metres: float  # The range interval of one bin, after calibration has merged bins.

    @property
    def pulse_width_metres(self) -> float:
        """The width of the visible impulse response, in metres of range."""
        return self.calibration.responses.width * self.bin_metres


@dataclass(frozen=True)
class Reconstruction:
    """The fitted field, its rendered layers and the observations that produced it."""

    observations: Observations
    trainer: FieldTrainer
    layers: Layers  # The captured views, followed by the query views.
    anchors: Array  # (V, H, W, 2) near and far echo ranges, completed from the field.
    view_agreement: float | None  # None if the poses could not be checked.

    @property
    def echo_state(self) -> Array:
        """The number of returns of each captured ray, with shape (V, H, W)."""
        return np.asarray(np.isfinite(self.anchors).sum(-1), np.uint8)


def reconstruct_scene(
    capture: Capture,
    settings: ReconstructionSettings,
    kernels: Kernels,
    tracker: ProgressTracker | None = None,
) -> Reconstruction:
    """Extract the echoes, check the poses, fit the field and render both layers."""
    tracker, header = tracker or ProgressTracker(), capture.header
    observations = extract_observations(capture, settings, kernels, tracker)
    classification = observations.classification
    with tracker.track_stage("fitting") as report_progress:
        view_agreement, warnings = check_poses(
            classification.anchors,
            classification.range_error,
            capture.rays,
            header.poses,
            observations.pulse_width_metres,
            settings,
        )
        tracker.warnings += warnings
        report_progress(0)
        trainer = create_trainer(capture, observations, settings, kernels)
        _train_field(trainer, tracker, report_progress)
    with tracker.track_stage("rendering") as report_progress:
        poses = np.concatenate([header.poses, header.query_poses])
        rays = np.where(capture.valid_ray_mask[..., None], capture.rays, np.nan)
        layers = render_layers(
            trainer.field, trainer.occupancy, poses, rays, kernels, report_progress
        )
    anchors = complete_anchors(classification, layers, observations.pulse_width_metres / 4)
    return Reconstruction(observations, trainer, layers, anchors, view_agreement)


def extract_observations(
    capture: Capture,
    settings: ReconstructionSettings,
    kernels: Kernels,
    tracker: ProgressTracker | None = None,
) -> Observations:
    """Calibrate the sensor, detect the echoes of every ray, and classify the rays."""
    tracker, header = tracker or ProgressTracker(), capture.header
    tracker.warnings += header.warnings
    calibration, echoes, searched_row_count = _restore_or_calibrate_sensor(
        capture, settings, kernels, tracker
    )
    bin_metres = header.bin_metres * calibration.merge_factor
    with tracker.track_stage("echoes") as report_progress:
        windows, empty_view_mask = _search_histograms(
            capture, calibration, echoes, searched_row_count, kernels, tracker, report_progress
        )
        classification = classify_rays(
            echoes.compute_ranges(capture, calibration),
            echoes.error * bin_metres,
            echoes.amplitude,
            capture.rays,
            header.poses,
            capture.dead_pixel_mask,
            calibration.responses.width * bin_metres,
            scale_progress(report_progress, SEARCH_STAGE_FRACTION, 1),
        )
    # A ray without an echo indicates free space, but a view without photons is a dropped frame.
    if empty_view_mask.any():
        classification.ray_class[empty_view_mask] = IGNORED
        classification.target_range[empty_view_mask] = np.nan
        views = ", ".join(map(str, np.flatnonzero(empty_view_mask)))
        tracker.warnings.append(f"views with no photons were left out of the fit: {views}")
    return Observations(calibration, echoes, windows, classification, bin_metres)


def _restore_or_calibrate_sensor(
    capture: Capture, settings: ReconstructionSettings, kernels: Kernels, tracker: ProgressTracker
) -> tuple[Calibration, Echoes, int]:
    """Return the calibration, the echoes detected so far, and the number of rows searched."""
    header = capture.header
    saved_arrays = tracker.load_checkpoint(checkpoint.ECHO_CHECKPOINT)
    with tracker.track_stage("calibrating") as report_progress:
        if saved_arrays:
            calibration, echoes, searched_row_count = checkpoint.deserialise_echoes(saved_arrays)
            tracker.resumed_from_step = 0
        else:
            calibration = calibrate_sensor(capture, settings.first_photon, kernels, report_progress)
            echoes = Echoes.create_empty(header.view_count, header.row_count, header.column_count)
            searched_row_count = 0
            tracker.schedule_checkpoint(
                checkpoint.ECHO_CHECKPOINT,
                partial(checkpoint.serialise_echoes, calibration, echoes, searched_row_count),
            )
        tracker.warnings += calibration.warnings
    return calibration, echoes, searched_row_count


def _search_histograms(
    capture: Capture,
    calibration: Calibration,
    echoes: Echoes,
    searched_row_count: int,
    kernels: Kernels,
    tracker: ProgressTracker,
    report_progress: ProgressCallback,
) -> tuple[EchoWindows, Array]:
    """Fill `echoes` for the rows after `searched_row_count`, which spans all views.

    Return the histogram windows around every ray's echoes, and a mask of views without photons.
    """
    header = capture.header
    shape = header.view_count, header.row_count, header.column_count
    windows = EchoWindows.create_empty(shape, calibration.responses)
    fraction_per_row = SEARCH_STAGE_FRACTION / (header.view_count * header.row_count)
    empty_view_mask = np.ones(header.view_count, bool)
    for block in iterate_histogram_blocks(capture, calibration, kernels):
        empty_view_mask[block.view] = empty_view_mask[block.view] and not block.counts.any()
        start_row = block.view * header.row_count + block.rows.start
        end_row = block.view * header.row_count + block.rows.stop
        if end_row > searched_row_count:
            report_block_progress = scale_progress(
                report_progress, start_row * fraction_per_row, end_row * fraction_per_row
            )
            detect_echoes(block, echoes, capture, calibration, kernels, report_block_progress)
            tracker.schedule_checkpoint(
                checkpoint.ECHO_CHECKPOINT,
                partial(checkpoint.serialise_echoes, calibration, echoes, end_row),
            )
        windows.extract_block(block, echoes, calibration.responses)
        report_progress(end_row * fraction_per_row)
    return windows, empty_view_mask


def create_trainer(
    capture: Capture, observations: Observations, settings: ReconstructionSettings, kernels: Kernels
) -> FieldTrainer:
    """Build the occupancy grid, the ray sampler and an untrained field for `observations`."""
    classification, rays, poses = observations.classification, capture.rays, capture.header.poses
    occupancy = build_occupancy_grid(
        classification, rays, poses, observations.pulse_width_metres, settings.heads
    )
    occupancy = replace(occupancy, cells=occupancy.cells.to(kernels.device))
    sampler = build_ray_sampler(
        classification,
        observations.echoes,
        observations.windows,
        occupancy,
        rays,
        poses,
        kernels.device,
    )
    loss_config = LossConfig(
        observations.calibration.responses,
        occupancy.step_metres / observations.bin_metres,
        settings.localisation,
        settings.partition if settings.heads == 2 else 0.0,
    )
    return FieldTrainer(sampler, occupancy, loss_config, settings, kernels)


def _train_field(
    trainer: FieldTrainer, tracker: ProgressTracker, report_progress: ProgressCallback
) -> None:
    """Run the remaining training steps, starting from a compatible checkpoint if one exists."""
    saved_arrays = tracker.load_checkpoint(checkpoint.TRAINER_CHECKPOINT)
    if saved_arrays and checkpoint.restore_trainer(trainer, saved_arrays):
        tracker.resumed_from_step = trainer.completed_steps
    tracker.completed_steps, tracker.total_steps = trainer.completed_steps, trainer.total_steps
    serialise_state = partial(checkpoint.serialise_trainer, trainer)
    while trainer.completed_steps < trainer.total_steps:
        trainer.run_step()
        tracker.completed_steps = trainer.completed_steps
        tracker.schedule_checkpoint(checkpoint.TRAINER_CHECKPOINT, serialise_state)
        report_progress(trainer.completed_steps / trainer.total_steps)
