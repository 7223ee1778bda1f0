"""The run state that a checkpoint stores, and the compatibility checks for resuming from it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from models.datasets.semantic_kitti import Frame
from models.errors import InputError, ModelError
from models.js3c.joint_network import KITTI_GROUND_Z_M, CompletionConfig
from models.js3c.serialisation.checkpoint import Checkpoint, load_checkpoint
from models.js3c.serialisation.manifest import Manifest
from models.training.config import Settings, TrainingConfig, build_config
from models.training.trainer import AVERAGE_PREFIX, extract_prefixed

LAST_CHECKPOINT, BEST_CHECKPOINT = "last.safetensors", "best.safetensors"
PROGRESS_VERSION = 1

# The keys of `Progress.fixed`. Checkpoints store them, and error messages quote them.
PRESET_KEY = "preset"
TRAINING_SCANS_KEY = "the training scans"
VALIDATION_SCANS_KEY = "the validation scans"
TARGETS_KEY = "the voxel targets"
CLASSES_KEY = "the classes"
SENSOR_KEY = "the sensor"
PARENT_KEY = "the parent head"
BATCHES_PER_STEP_KEY = "processes × accumulate"
LABEL_COUNTS_KEY = "the labels"
DATASETS_KEY = "the data set options"
LABEL_FIELD_KEY = "the label field"
UNLABELLED_SCANS_KEY = "the unlabelled scans"

# Settings that may change on resumption. `accumulate` is constrained by BATCHES_PER_STEP_KEY.
MUTABLE_SETTINGS = {
    *("steps", "epochs", "votes", "accumulate", "loaders", "max_minutes", "cache_mb"),
    *("checkpoint_every", "validate_every", "validation_scans"),
}


@dataclass
class Progress:
    """The non-tensor state of a run. The field names are the JSON keys in a checkpoint."""

    settings: Settings  # The settings that the user provided.
    recipe: Settings  # Every recipe field, so that new defaults cannot change the run.
    fixed: dict[str, Any]  # Other values that must not change on resumption.
    parent: str | None  # The parent model's manifest, as JSON.
    step: int = 0
    best: float | None = None  # The best validation mIoU.
    version: int = PROGRESS_VERSION
    elapsed_s: float = 0.0  # The training time, which is recorded only with `max_minutes`.
    ground_z_m: float = KITTI_GROUND_Z_M  # The ground level in the scans that have targets.
    temperature: float = 1.0  # The divisor of the exported classifier's logits.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        fields = json.loads(checkpoint.progress)
        if fields.get("version") != PROGRESS_VERSION:
            raise ModelError(
                f"the checkpoint's training state has version {fields.get('version')}, and this "
                f"release reads version {PROGRESS_VERSION}: upgrade echosweep"
            )
        return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def merge_settings(self, overrides: Settings) -> Settings:
        """Return the stored settings and recipe, with `overrides` applied."""
        stored = self.settings | self.recipe
        if "epochs" in overrides:
            del stored["steps"]
        return stored | overrides


def load_last_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None for a new run."""
    if (directory / LAST_CHECKPOINT).exists():
        return load_checkpoint(directory / LAST_CHECKPOINT)
    if (directory / BEST_CHECKPOINT).exists():
        raise InputError(
            f"{directory} contains {BEST_CHECKPOINT} but no {LAST_CHECKPOINT} to resume from: "
            "choose another directory"
        )
    return None


def read_checkpoint_config(checkpoint: Checkpoint) -> TrainingConfig:
    """Return the recipe, splits and sensor options of the run that wrote `checkpoint`."""
    progress = Progress.from_checkpoint(checkpoint)
    settings = {
        name: progress.settings.get(name)
        for name in ("train", "val", "sensor", "datasets", "label_field")
    }
    return build_config(settings | progress.recipe, checkpoint.manifest)


def read_completion_branch(
    checkpoint: Checkpoint,
) -> tuple[CompletionConfig, dict[str, Tensor]] | None:
    """Return the configuration and averaged weights of a joint run's network, or None."""
    progress = Progress.from_checkpoint(checkpoint) if checkpoint.training_state else None
    if progress is None or not progress.recipe["completion"]:
        return None
    state = extract_prefixed(checkpoint.training_state, AVERAGE_PREFIX)
    state.pop("task_weights.raw", None)
    crop_size, interaction = progress.recipe["completion_crop"], progress.recipe["interaction"]
    return CompletionConfig(crop_size, interaction, progress.ground_z_m), state


def compute_fingerprint(frames: Sequence[Frame]) -> str:
    """Return a hash of the frames' names and sizes that is independent of the data set's path."""
    listing = [(frame.sequence, frame.name, frame.scan_path.stat().st_size) for frame in frames]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def require_same_run(stored: Progress, current: Progress, directory: Path) -> None:
    """Raise `InputError` if an immutable value that both states define differs."""
    # The JSON round trip converts tuples to lists, as in a stored state.
    old, new = (json.loads(json.dumps(state.recipe | state.fixed)) for state in (stored, current))
    changed_keys = [
        key for key in old if key not in MUTABLE_SETTINGS and old[key] != new.get(key, old[key])
    ]
    if changed_keys:
        raise InputError(
            f"{directory} contains a run that differs in {', '.join(changed_keys)}: repeat its "
            "settings to resume it, or choose another directory"
        )


def require_remaining_steps(step: int, steps: int, stored: Manifest, current: Manifest) -> None:
    """Reject a manifest change that no further step would write to a checkpoint."""
    has_changed = (stored.votes, stored.notice) != (current.votes, current.notice)
    if steps < step or (steps == step and has_changed):
        raise InputError(
            f"this run has already completed {step} steps, and steps={steps}: increase steps to "
            "change it"
        )
