"""Train the orientation estimator's network, and write its weights.

    python -m models.training.orientation OUTPUT.safetensors [SEQUENCE_DIRECTORY ...]

The first stage uses simulated scans. The second adds real ones, in SemanticKITTI's layout. A
sequence that is listed several times is drawn more often.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation
from torch.nn import functional

from models.array_types import Array
from models.datasets.semantic_kitti import Frame, find_frames, group_by_sequence, read_poses
from models.datasets.synthetic.random_scans import RandomScan, simulate_random_scan
from models.geometry.orientation.network import HypothesisScorer
from models.geometry.orientation.planes import find_planes, fit_level_plane
from models.geometry.orientation.windows import WindowSampler, rasterise_window
from models.geometry.sampling import thin_to_voxels

# The ratios between the supported units, most often those of the closest pairs.
UNIT_RATIOS = (2.54, 2.54, 3.05, 3.28, 3.28, 3.28, 3.94, 10, 10, 12, 30.5)
MAX_CORRECT_TILT_DEG, MIN_INCORRECT_TILT_DEG = 10, 20
BATCH_SIZE = 128

_logger = logging.getLogger(__name__)


class Example(NamedTuple):
    packed_raster: Array
    fraction: float
    is_correct: bool


def draw_real_scan(sequences: Sequence[list[Frame]], rng: np.random.Generator) -> RandomScan:
    """Return a scan of a random sequence, as another sensor would see it or merged into a map."""
    sequence = sequences[int(rng.integers(len(sequences)))]
    frames = sequence[rng.integers(len(sequence)) :][: rng.integers(2, 11)]
    poses = read_poses(frames) if rng.random() < 0.25 else None
    frames = frames[:1] if poses is None else frames
    clouds = []
    for index, frame in enumerate(frames):
        xyz = np.fromfile(frame.scan_path, np.float32).reshape(-1, 4)[:: len(frames), :3]
        if poses is not None:
            pose = np.linalg.inv(poses[0]) @ poses[index]
            xyz = xyz @ pose[:3, :3].T + pose[:3, 3]
        clouds.append(xyz)
    xyz = np.concatenate(clouds)
    if poses is None and rng.random() < 0.35:
        elevation_deg = np.degrees(np.arctan2(xyz[:, 2], np.hypot(xyz[:, 0], xyz[:, 1])))
        phase = elevation_deg / rng.uniform(0.8, 2.2) + rng.random()
        xyz = xyz[phase % 1 < rng.uniform(0.2, 0.4)]
    if rng.random() < 0.45:
        azimuth_deg = np.degrees(np.arctan2(xyz[:, 1], xyz[:, 0])) + rng.uniform(0, 360)
        xyz = xyz[azimuth_deg % 360 < rng.choice([60, 70, 80, 120, 180])]
    if rng.random() < 0.2:
        xyz = thin_to_voxels(xyz, rng.uniform(0.1, 0.3))
    return RandomScan((xyz * rng.lognormal(0, 0.1, 3)).astype(np.float32), poses is not None)


def generate_examples(seed: int, sequences: Sequence[list[Frame]] = ()) -> Iterator[Example]:
    """Yield right and wrong hypotheses for a scan of `sequences`, or else for a simulated one."""
    rng = np.random.default_rng(seed)
    scan = draw_real_scan(sequences, rng) if sequences else simulate_random_scan(rng)
    if len(scan.xyz) < 1000:
        return
    rotation = Rotation.random(rng=rng).as_matrix().astype(np.float32)
    xyz, up = np.einsum("ik,nk->ni", rotation, scan.xyz), rotation[:, 2]
    map_fraction = 10 ** -rng.uniform(0, 2) if scan.is_map and rng.random() < 0.5 else 1
    for scale in 1, 1, 1, rng.choice(UNIT_RATIOS), *(1 / rng.choice(UNIT_RATIOS, 2)):
        sampler = WindowSampler(xyz, centre_rank=float(rng.choice([0, rng.uniform(0, 0.6)])))
        window = sampler.cut_window(scale * rng.lognormal(0, 0.08))
        if window is None:
            continue
        points = window.points[:, : rng.choice([8192, int(2 ** rng.uniform(9.5, 13))])]
        planes = find_planes(points)
        planes = [fit_level_plane(points, up), *planes, *(plane.flip() for plane in planes)]
        tilts = np.degrees(np.arccos(np.clip([plane.normal @ up for plane in planes], -1, 1)))
        upright = rng.permutation(np.flatnonzero(tilts < MAX_CORRECT_TILT_DEG))[:1]
        tilted = rng.permutation(np.flatnonzero(tilts > MIN_INCORRECT_TILT_DEG))
        for index in *upright, *tilted[: 1 if scale == 1 else rng.integers(2)]:
            raster = np.packbits(rasterise_window(points, planes[index]), axis=2)
            # A larger window holds more of a large map.
            fraction = window.fraction * min(1, map_fraction / scale if map_fraction < 1 else 1)
            yield Example(raster, fraction, bool(scale == 1 and index in upright))


def train_scorer(scorer: HypothesisScorer, examples: list[Example], step_count: int) -> None:
    rng = np.random.default_rng(0)
    rasters, fractions, targets = map(np.array, zip(*examples, strict=True))
    optimiser = torch.optim.AdamW(scorer.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, step_count, pct_start=0.1)
    mean_loss = 0.0
    for step in range(step_count):
        rows = rng.integers(len(examples), size=BATCH_SIZE)
        batch = np.rot90(rasters[rows], rng.integers(4), (1, 2))[:, :: rng.choice([-1, 1])]
        batch = np.roll(batch, rng.integers(-2, 2, 2), (1, 2))
        unpacked = np.unpackbits(np.ascontiguousarray(batch)).reshape(*batch.shape[:3], -1)
        log_odds = scorer(torch.from_numpy(unpacked), torch.from_numpy(fractions[rows]).float())
        loss = functional.binary_cross_entropy_with_logits(
            log_odds, torch.from_numpy(targets[rows]).float()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        mean_loss += (loss.item() - mean_loss) / min(step + 1, 100)
        if step % 200 == 0:
            _logger.info("step %d of %d: loss %.4f", step, step_count, mean_loss)


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    output_path, *directories = map(Path, sys.argv[1:])
    sequences = [
        frames for path in directories for frames in group_by_sequence(find_frames([path]))
    ]
    torch.manual_seed(0)
    scorer = HypothesisScorer()
    examples = [example for seed in range(7000) for example in generate_examples(seed)]
    train_scorer(scorer, examples, 3190)
    if sequences:
        real = [example for seed in range(2500) for example in generate_examples(seed, sequences)]
        train_scorer(scorer, real + examples[: len(real)], 1600)
    save_file(scorer.state_dict(), output_path)


if __name__ == "__main__":
    main()
