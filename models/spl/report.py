"""Builds the content of report.json. Its keys are public names."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from models.array_types import Array
from models.spl.capture.header import CaptureHeader
from models.spl.progress import ProgressTracker
from models.spl.rays.ray_classes import EDGE, SCREEN_ONLY
from models.spl.reconstruction import Observations, Reconstruction
from models.spl.settings import ReconstructionSettings


def build_report(
    reconstruction: Reconstruction,
    header: CaptureHeader,
    settings: ReconstructionSettings,
    thread_count: int,
    tracker: ProgressTracker,
) -> dict[str, Any]:
    """Return the settings, estimates, fit quality and timings as JSON-serialisable values."""
    trainer = reconstruction.trainer
    return {
        "settings": asdict(settings) | {"steps": trainer.total_steps},
        "capture": {
            "views": header.view_count,
            "rows": header.row_count,
            "columns": header.column_count,
            "bins": header.bin_count,
            "query_views": len(header.query_poses),
            "bin_metres": header.bin_metres,
            "zero_bin": header.zero_bin,
        },
        "calibration": _describe_calibration(reconstruction.observations, header),
        "rays": _count_ray_classes(reconstruction),
        "fit": _describe_fit(reconstruction),
        "run": {
            "engine": trainer.kernels.name,
            "device": str(trainer.kernels.device),
            "threads": thread_count,
            "resumed_from_step": tracker.resumed_from_step,
            "seconds": tracker.stage_seconds,
        },
        "warnings": list(tracker.warnings),
    }


def _describe_calibration(observations: Observations, header: CaptureHeader) -> dict[str, Any]:
    calibration = observations.calibration
    pileup, responses = calibration.pileup, calibration.responses
    has_pileup = math.isfinite(pileup.cycles)
    merged_bin_width_s = header.bin_width_s * calibration.merge_factor
    is_estimated = {
        "cycles": has_pileup and header.cycles is None,
        "dead_time_s": has_pileup and header.dead_time_s is None,
        "response": header.response is None,
    }
    return {
        "cycles": round(pileup.cycles) if has_pileup else None,
        "dead_time_s": pileup.dead_bins * merged_bin_width_s if has_pileup else None,
        "estimated": [name for name in is_estimated if is_estimated[name]],
        "pulse_metres": round(observations.pulse_width_metres, 4),
        "response_bin_width_s": merged_bin_width_s,
        "response_zero_index": responses.zero_bin_index,
        "visible_response": responses.table[0, 0].double().round(decimals=7).tolist(),
        "hidden_response": responses.table[2, 0].double().round(decimals=7).tolist(),
    }


def _count_ray_classes(reconstruction: Reconstruction) -> dict[str, Any]:
    classification = reconstruction.observations.classification
    inferred_mask = np.isfinite(reconstruction.anchors) & np.isnan(classification.anchors)
    return {
        "echo_state": np.bincount(reconstruction.echo_state.ravel(), minlength=3).tolist(),
        "far_anchor_from_field": int(inferred_mask.sum()),
        "screen_only": int((classification.ray_class == SCREEN_ONLY).sum()),
        "edges": int((classification.ray_class == EDGE).sum()),
    }


def _describe_fit(reconstruction: Reconstruction) -> dict[str, Any]:
    layers, trainer = reconstruction.layers, reconstruction.trainer
    anchors = reconstruction.observations.classification.anchors
    view_agreement = reconstruction.view_agreement
    surface_count = max(int(np.isfinite(layers.hidden).sum()), 1)
    loss_names = "waveform", "localisation", "partition"
    return {
        "view_agreement": view_agreement and round(view_agreement, 4),
        "foreground_residual_metres": _compute_median_residual(layers.foreground, anchors[..., 0]),
        "hidden_residual_metres": _compute_median_residual(layers.hidden, anchors[..., 1]),
        "hidden_measured_share": round(int(layers.hidden_support.sum()) / surface_count, 4),
        "losses": dict(zip(loss_names, trainer.mean_losses.tolist(), strict=True)),
        "sample_spacing_metres": round(trainer.occupancy.step_metres, 4),
    }


def _compute_median_residual(depth: Array, anchors: Array) -> float | None:
    """Return the median of |depth − anchor| over the rays that have an anchor.

    Return None if no ray has an anchor, or if most of those rays have no rendered surface.
    """
    residuals = abs(depth[: len(anchors)] - anchors)[np.isfinite(anchors)]
    median = np.median(np.nan_to_num(residuals, nan=np.inf)) if len(residuals) else np.inf
    return round(float(median), 4) if np.isfinite(median) else None
