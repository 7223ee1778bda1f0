"""Selection of the frames to evaluate."""

from collections.abc import Sequence

from models.clouds.class_schemes import ClassScheme
from models.datasets.semantic_kitti import Frame
from models.datasets.splits import select_frames, split_frames
from models.errors import InputError
from models.js3c.serialisation.checkpoint import Checkpoint
from models.training import resume
from models.training.config import TrainingConfig

VALIDATION_SPLIT_NAMES = ("val", "valid")


def select_evaluation_frames(
    frames: Sequence[Frame], split: str, scheme: ClassScheme, config: TrainingConfig | None
) -> list[Frame]:
    """Select `split`. `train` and `val` are those of a run's `config`, or else the defaults."""
    train, val = (config.train, config.val) if config else (None, None)
    labelled = [frame for frame in frames if frame.label_path]
    if split == "test":
        selected = [frame for frame in frames if not frame.label_path]
        if not selected and scheme.name == "semanticposs":  # It has no separate test set.
            selected = split_frames(frames, scheme).val
    elif split == "train":
        selected = split_frames(frames, scheme, train, val).train
    elif split not in VALIDATION_SPLIT_NAMES:
        selected = select_frames(frames, split)
    elif val:
        selected = select_frames(labelled, val)
    else:
        selected = split_frames(frames, scheme, train).val
        if not selected and not config:  # The data set is too small to have a validation split.
            selected = labelled
    if not selected:
        raise InputError(f"the {split} split is empty: pass sequences, or all, to --split")
    return selected


def require_run_split(checkpoint: Checkpoint, frames: Sequence[Frame], split: str) -> None:
    """Reject `train` or `val` on other data than the run's, where `val` could be training data."""
    if split != "train" and split not in VALIDATION_SPLIT_NAMES:
        return
    key = resume.TRAINING_SCANS_KEY if split == "train" else resume.VALIDATION_SCANS_KEY
    if resume.Progress.from_checkpoint(checkpoint).fixed[key] != resume.compute_fingerprint(frames):
        raise InputError(f"these are not {key} of that run: pass sequences, or all, to --split")
