"""The paper's ablations, scored on the query views as F1 at two bins / mean range error.

    python -m benchmarks.spl_ablations [SCENE...]

A scene is a directory with `capture.npz` and `truth.npz`, as `echosweep simulate screen` writes.
With several scenes, the table holds the means.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from models.array_types import Array
from models.runtime.threads import configure_threads
from models.spl.backends.registry import create_cpu_kernels
from models.spl.capture.reader import Capture, open_capture
from models.spl.layers import render_layers
from models.spl.mesh_export import build_mesh
from models.spl.reconstruction import Observations, create_trainer, extract_observations
from models.spl.settings import ReconstructionSettings
from models.spl.simulate.screen import SimulationConfig, write_simulation

VARIANTS = {
    "Whole method": ReconstructionSettings(),
    "One head": ReconstructionSettings(heads=1),
    "No localisation": ReconstructionSettings(localisation=0),
    "No partition": ReconstructionSettings(partition=0),
    "No first-photon model": ReconstructionSettings(first_photon=False),
}
REGIONS = ("Foreground", "Hidden", "Behind the screen", "Object")
MISS_PENALTY_METRES = 2.0


def render_variants(capture: Capture, baselines_only: bool) -> Iterator[tuple[str, Array]]:
    """Yield each variant's name and its two depth layers, of shape (2, Q, H, W)."""
    kernels = create_cpu_kernels()
    observations = extract_observations(capture, ReconstructionSettings(), kernels)
    yield "Anchors projected alone", project_anchors(capture, observations)
    yield "Anchors fused into a mesh", fuse_anchors(capture, observations)
    for name, settings in list(VARIANTS.items())[: 1 if baselines_only else None]:
        variant_observations = (
            observations
            if settings.first_photon
            else extract_observations(capture, settings, kernels)
        )
        trainer = create_trainer(capture, variant_observations, settings, kernels)
        while trainer.completed_steps < trainer.total_steps:
            trainer.run_step()
        views = capture.header.query_poses, capture.rays
        layers = render_layers(trainer.field, trainer.occupancy, *views, kernels, lambda _: None)
        yield name, np.stack([layers.foreground, layers.hidden])


def project_anchors(capture: Capture, observations: Observations) -> Array:
    """Render without a field: each pixel takes its nearest first anchor and last anchor."""
    header, anchors = capture.header, observations.classification.anchors
    pixels = cKDTree(capture.rays.reshape(-1, 3))
    pitch = pixels.query(pixels.data, 2)[0][:, 1]
    depth = np.full((2, len(header.query_poses), pixels.n), np.nan)
    for layer, ranges in enumerate((anchors[..., 0], np.fmax(anchors[..., 0], anchors[..., 1]))):
        points = compute_world_points(ranges, header.poses, capture.rays)[np.isfinite(ranges)]
        for view, pose in enumerate(header.query_poses):
            local = (points - pose[:3, 3]) @ pose[:3, :3]
            distance = np.linalg.norm(local, axis=1)
            offset, pixel = pixels.query(
                local / distance[:, None], distance_upper_bound=pitch.max()
            )
            visible = offset < pitch[pixel.clip(0, pixels.n - 1)]
            np.fmin.at(depth[layer, view], pixel[visible], distance[visible])
    return depth.reshape(2, -1, header.row_count, header.column_count)


def fuse_anchors(capture: Capture, observations: Observations) -> Array:
    """Render without a field: fuse the field's own target ranges into a mesh, and ray-cast it."""
    header, targets = capture.header, observations.classification.target_range
    layers = []
    for ranges in np.moveaxis(np.where(np.isfinite(targets), targets, np.nan), -1, 0):
        vertices, triangles = build_mesh(ranges, header.poses, capture.rays)
        corners = vertices[triangles]
        layers.append([cast_rays(corners, pose, capture.rays) for pose in header.query_poses])
    return np.array(layers)


def cast_rays(corners: Array, pose: Array, rays: Array) -> Array:
    """Return the range (H, W) of the nearest of the triangles `corners` (n, 3, 3) on each ray."""
    pixels = cKDTree(rays.reshape(-1, 3))
    corners = (corners - pose[:3, 3]) @ pose[:3, :3]
    directions = corners / np.linalg.norm(corners, axis=-1, keepdims=True)
    centres = directions.mean(1)
    radii = np.linalg.norm(directions - centres[:, None], axis=-1).max(1)
    candidates = pixels.query_ball_point(centres, radii, return_sorted=False)
    pixel = np.concatenate(candidates).astype(int)
    corners = corners.repeat([len(indices) for indices in candidates], axis=0)
    # The barycentric coordinates are proportional to the volumes that the ray spans with each edge.
    edge_normals = np.cross(np.roll(corners, 1, axis=1), np.roll(corners, 2, axis=1))
    volumes = np.einsum("nij,nj->ni", edge_normals, pixels.data[pixel])
    hit_mask = ((volumes >= 0).all(1) | (volumes <= 0).all(1)) & (volumes.sum(1) != 0)
    ranges = (edge_normals[:, 0] * corners[:, 0]).sum(1)[hit_mask] / volumes.sum(1)[hit_mask]
    depth = np.full(pixels.n, np.nan)
    np.fmin.at(depth, pixel[hit_mask], np.where(ranges > 0, ranges, np.nan))
    return depth.reshape(rays.shape[:2])


def compute_world_points(ranges: Array, poses: Array, rays: Array) -> Array:
    directions = rays @ poses[:, None, :3, :3].swapaxes(-1, -2)
    return np.asarray(poses[:, None, None, :3, 3] + ranges[..., None] * directions)


def compute_scores(
    depth: Array, truth: dict[str, Array], capture: Capture
) -> Iterator[tuple[float, float]]:
    """Yield the F1 score and mean error of each region, excluding pixels on a depth edge."""
    header = capture.header
    expected = np.stack([truth["foreground"], truth["hidden"]])[:, header.view_count :]
    scored_mask = (~truth["edge"] if "edge" in truth else truth["scored"])[
        ..., header.view_count :, :, :
    ]
    scored_mask = np.broadcast_to(scored_mask, expected.shape)
    masks = (True, True, expected[1] > expected[0], truth["object"][header.view_count :])
    for layer, mask in zip((0, 1, 1, 1), masks, strict=True):
        pair, region_mask = (depth[layer], expected[layer]), scored_mask[layer] & mask
        errors = abs(pair[0] - pair[1])
        errors[np.isnan(pair[0]) ^ np.isnan(pair[1])] = MISS_PENALTY_METRES
        clouds = [
            compute_world_points(r, header.query_poses, capture.rays)[region_mask & np.isfinite(r)]
            for r in pair
        ]
        precision_recall = [
            np.mean(cKDTree(a).query(b)[0] < 2 * header.bin_metres) if len(b) else 0.0
            for a, b in (clouds, clouds[::-1])
        ]
        yield (
            2 * precision_recall[0] * precision_recall[1] / max(sum(precision_recall), 1e-9),
            float(np.nanmean(errors[region_mask])),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", type=Path, help="default: a simulated half-size scene")
    parser.add_argument(
        "--baselines", action="store_true", help="compare only the whole method with the baselines"
    )
    options = parser.parse_args()
    configure_threads()
    table = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not options.scenes:
            write_simulation(
                Path(temporary_directory), SimulationConfig.from_preset("half", screen="curtain")
            )
        for directory in options.scenes or [Path(temporary_directory)]:
            truth = dict(np.load(directory / "truth.npz"))
            with open_capture(directory / "capture.npz") as capture:
                for name, depth in render_variants(capture, options.baselines):
                    table[name].append(list(compute_scores(depth, truth, capture)))
    print(f"| Variant | {' | '.join(REGIONS)} |\n|---|---|---|---|---|")
    for name, rows in table.items():
        cells = (f"{f1:.3f} / {error:.3f}" for f1, error in np.mean(rows, 0))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
