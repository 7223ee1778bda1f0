"""Writes the result files of a reconstruction, and reads a saved field."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from plyfile import PlyData, PlyElement
from safetensors import SafetensorError, safe_open

from models.array_types import Array
from models.atomic_file import write_atomically
from models.errors import InputError
from models.spl.capture.archive import translate_read_errors
from models.spl.capture.reader import Capture
from models.spl.fields.hash_grid import Field
from models.spl.fields.occupancy_grid import OccupancyGrid
from models.spl.fitting.trainer import FieldTrainer
from models.spl.intensity import Intensities, compute_intensities, compute_world_points
from models.spl.job import RESULT_FILES
from models.spl.layers import Layers
from models.spl.mesh_export import build_mesh, write_mesh
from models.spl.preview import draw_preview
from models.spl.progress import ProgressTracker
from models.spl.reconstruction import Reconstruction
from models.spl.report import build_report
from models.spl.settings import ReconstructionSettings

FORMAT_VERSION = 1
# Beyond this sensor coordinate, PLY files use float64. Float32 would round map coordinates to
# decimetres.
MAX_FLOAT32_COORDINATE_METRES = 4096
# A view is almost empty if it has at most this fraction of the captured views' surface pixels.
MIN_RELATIVE_COVERAGE = 0.02


def write_results(
    output_directory: Path,
    reconstruction: Reconstruction,
    capture: Capture,
    settings: ReconstructionSettings,
    thread_count: int,
    tracker: ProgressTracker,
) -> dict[str, Any]:
    """Write `RESULT_FILES` to `output_directory`, and return the content of report.json.

    Existing results are replaced only after every new file has been written.
    """
    layers, rays = reconstruction.layers, capture.rays
    poses = np.concatenate([capture.header.poses, capture.header.query_poses])
    captured, queried = np.split(layers.foreground, [capture.header.view_count])
    tracker.warnings += list_empty_view_warnings(queried, captured, "query_poses")
    with ExitStack() as stack:
        paths = {
            name: stack.enter_context(write_atomically(output_directory / name))
            for name in RESULT_FILES
        }
        with tracker.track_stage("writing") as report_progress:
            intensities = _compute_layer_intensities(reconstruction, capture, poses)
            np.savez(
                paths["depth.npz"],
                foreground=layers.foreground,
                hidden=layers.hidden,
                hidden_support=layers.hidden_support,
                foreground_intensity=intensities.foreground,
                hidden_intensity=intensities.hidden,
                screen_transmittance=intensities.screen_transmittance,
                echo_state=reconstruction.echo_state,
                anchors=reconstruction.anchors,
                poses=poses,
                rays=rays,
                format_version=FORMAT_VERSION,
            )
            report_progress(0.4)
            _write_geometry(paths, layers, intensities, poses, rays)
            report_progress(0.9)
            paths["field.safetensors"].write_bytes(_serialise_field(reconstruction.trainer))
            draw_preview(reconstruction).save(paths["preview.png"])
        report = {
            "format_version": FORMAT_VERSION,
            **build_report(reconstruction, capture.header, settings, thread_count, tracker),
        }
        paths["report.json"].write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    return report


def list_empty_view_warnings(depth: Array, captured_depth: Array, name: str) -> list[str]:
    """Return a warning if any view of `depth` is almost empty. `name` is the array of its poses."""
    min_coverage = MIN_RELATIVE_COVERAGE * np.isfinite(captured_depth).mean()
    empty_views = np.flatnonzero(np.isfinite(depth).mean((1, 2)) <= min_coverage)
    if not len(empty_views):
        return []
    return [
        f"{len(empty_views)} of the {len(depth)} `{name}` see almost none of the scene, starting "
        f"with `{name}`[{empty_views[0]}]: check that they have the same frame, units and "
        "convention as the captured poses"
    ]


def _compute_layer_intensities(
    reconstruction: Reconstruction, capture: Capture, poses: Array
) -> Intensities:
    observations, layers = reconstruction.observations, reconstruction.layers
    return compute_intensities(
        layers.foreground,
        layers.hidden,
        poses,
        capture.rays,
        observations.echoes.compute_ranges(capture, observations.calibration),
        observations.echoes.amplitude,
        observations.pulse_width_metres / 2,
    )


def _write_geometry(
    paths: dict[str, Path], layers: Layers, intensities: Intensities, poses: Array, rays: Array
) -> None:
    """Write both point clouds and the mesh, in the world frame."""
    is_far = abs(poses[:, :3, 3]).max() > MAX_FLOAT32_COORDINATE_METRES
    coordinate_dtype = "<f8" if is_far else "<f4"
    comment = f"echosweep format_version {FORMAT_VERSION}"
    hidden_properties = {
        "measured": layers.hidden_support.view(np.uint8),
        "intensity": intensities.hidden,
    }
    for name, depth, properties in (
        ("foreground.ply", layers.foreground, {"intensity": intensities.foreground}),
        ("hidden.ply", layers.hidden, hidden_properties),
    ):
        surface_mask = np.isfinite(depth)
        points = compute_world_points(depth, poses, rays, surface_mask).astype(coordinate_dtype)
        columns = [*points.T, *(image[surface_mask] for image in properties.values())]
        vertices = np.rec.fromarrays(columns, names=["x", "y", "z", *properties])
        element = PlyElement.describe(vertices, "vertex")
        PlyData([element], byte_order="<", comments=[comment]).write(paths[name])
    mesh = build_mesh(layers.hidden, poses, rays)
    write_mesh(paths["hidden_mesh.ply"], *mesh, coordinate_dtype, comment)


def _serialise_field(trainer: FieldTrainer) -> bytes:
    """Return the content of field.safetensors. The keys are part of the stored format."""
    field, grid = trainer.field, trainer.occupancy
    tensors = {
        "table": field.table,
        "first": field.first,
        "second": field.second,
        "scales": field.scales,
        "cells": grid.cells,
    }
    metadata = {
        "format_version": FORMAT_VERSION,
        "one_head": field.one_head,
        "corner": grid.corner.tolist(),
        "step": grid.step_metres,
        "cell": grid.cell_steps,
        "detail": grid.pixel_steps,
        "radiance_unit": trainer.sampler.radiance_unit,
    }
    cpu_tensors = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    return safetensors.torch.save(cpu_tensors, {"echosweep": json.dumps(metadata)})


def read_field(path: Path) -> tuple[Field, OccupancyGrid]:
    """Read a field.safetensors file, and return the first two arguments of `render_layers`."""
    with translate_read_errors(str(path), SafetensorError), safe_open(path, "pt") as file:
        metadata = json.loads((file.metadata() or {}).get("echosweep", "{}"))
        if (version := metadata.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version}, not {FORMAT_VERSION}: it is not a fitted "
                "field, or it requires a newer echosweep"
            )
        table, first, second, scales, cells = (
            file.get_tensor(key) for key in ("table", "first", "second", "scales", "cells")
        )
    grid = OccupancyGrid(
        cells, np.array(metadata["corner"]), metadata["step"], metadata["cell"], metadata["detail"]
    )
    return Field(table, first, second, scales, metadata["one_head"]), grid
