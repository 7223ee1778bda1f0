"""The training checkpoint: one safetensors file with the model's manifest in its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from models.atomic_file import write_atomically
from models.errors import ModelError
from models.js3c.serialisation.manifest import Manifest

FORMAT_VERSION = 1
_SEGMENTATION_PREFIX = "head."


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint. Export needs only `manifest` and `segmentation_state`."""

    manifest: Manifest
    segmentation_state: Mapping[str, Tensor]  # the segmentation network's state dict
    training_state: Mapping[str, Tensor] = field(default_factory=dict)  # all other tensors
    progress: str = "{}"  # the training progress, as JSON


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    tensors = {
        _SEGMENTATION_PREFIX + name: tensor
        for name, tensor in checkpoint.segmentation_state.items()
    }
    tensors |= checkpoint.training_state
    metadata = {
        "echosweep_checkpoint": str(FORMAT_VERSION),
        "manifest": checkpoint.manifest.to_json(),
        "progress": checkpoint.progress,
    }
    # safetensors rejects tensors that share memory, so each one is cloned.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        # `save_file` would ignore the umask and create a file that only its owner can read.
        temporary_path.write_bytes(safetensors.torch.save(copies, metadata))


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a file that `save_checkpoint` wrote. Raise `ModelError` for any other file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is corrupt or is not a checkpoint ({error}): use another checkpoint"
        ) from error
    version = metadata.get("echosweep_checkpoint")
    if version is None:
        raise ModelError(f"{path} was not written by `echosweep train`: use a run's checkpoint")
    if version != str(FORMAT_VERSION):
        raise ModelError(
            f"{path} has checkpoint format version {version}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade echosweep"
        )
    segmentation_state, training_state = {}, {}
    for name, tensor in tensors.items():
        if name.startswith(_SEGMENTATION_PREFIX):
            segmentation_state[name.removeprefix(_SEGMENTATION_PREFIX)] = tensor
        else:
            training_state[name] = tensor
    manifest = Manifest.from_json(metadata["manifest"])
    return Checkpoint(manifest, segmentation_state, training_state, metadata["progress"])
