"""Helpers for training runs that are small enough for a test."""

import json

import torch

from models.js3c.serialisation.checkpoint import load_checkpoint
from models.sparse.backends.cpu.engine import CpuEngine
from models.training.data.batch import collate_samples
from models.training.loop import run_training
from models.training.resume import LAST_CHECKPOINT, Progress
from models.training.run import TrainingRequest, TrainingRun

TINY_SETTINGS = {
    "architecture.widths": [16, 16, 32],
    "architecture.voxels_per_metre": 4,
    "batch": 2,
    "steps": 4,
    "completion": False,
    "completion_crop": 16,
}
DETERMINISTIC_FLAGS = ("--engine", "cpu", "--precision", "fp32", "--threads", "1")
CUSTOM_CLASSES = {
    "ground": [40, 48, 72],
    "built": [50, 51, 80, 81],
    "plant": [70, 71],
    "car": {"ids": [10], "colour": [1, 2, 3]},
}


def create_run(dataset, directory, parent=None, voxel_root=None, base=TINY_SETTINGS, **settings):
    roots = dataset if isinstance(dataset, list) else [dataset]
    request = TrainingRequest(roots, directory, base | settings, parent, voxel_root)
    return TrainingRun(request, CpuEngine("fp32"))


def finish_run(training_run):
    return list(run_training(training_run))


def load_batch(training_run, batch_index):
    return collate_samples(training_run.sampler.sample_batch(batch_index))


def write_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(TINY_SETTINGS | settings))
    return path


def read_progress(directory, filename=LAST_CHECKPOINT):
    return Progress.from_checkpoint(load_checkpoint(directory / filename))


def parse_scores(output):
    """Parse the JSON in the `output` of `evaluate --json`, which may also contain messages."""
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


def assert_same_state(first_directory, second_directory, tolerance=0):
    """Compare the weights, averaged weights and optimiser state of two runs."""
    states = [
        dict(load_checkpoint(directory / LAST_CHECKPOINT).training_state)
        for directory in (first_directory, second_directory)
    ]
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)
