"""The optional file of an exported model that holds its joint network for scene completion.

The file is self-contained, so segmentation never reads it and a temperature does not affect it.
"""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from models.errors import ModelError
from models.js3c.joint_network import CompletionConfig
from models.js3c.serialisation.manifest import COMPLETION_FILENAME, Manifest
from models.js3c.serialisation.model_directory import read_model_file

_CROP_SIZE_KEY, _INTERACTION_KEY = "config.crop_size", "config.interaction"
_GROUND_Z_KEY = "config.ground_z_m"


def encode_completion_file(
    config: CompletionConfig, state: Mapping[str, Tensor], compact: bool
) -> bytes:
    """Serialise a `JointNetwork` state. With `compact`, the weights are fp16."""
    tensors = {
        k: (v.half() if compact and v.ndim > 1 else v).contiguous() for k, v in state.items()
    }
    tensors[_CROP_SIZE_KEY] = torch.tensor(config.crop_size)
    tensors[_INTERACTION_KEY] = torch.tensor(config.interaction)
    tensors[_GROUND_Z_KEY] = torch.tensor(config.ground_z_m, dtype=torch.float64)
    return safetensors.torch.save(tensors)


def read_completion_file(
    directory: Path, manifest: Manifest
) -> tuple[CompletionConfig, dict[str, Tensor]]:
    if COMPLETION_FILENAME not in manifest.files:
        raise ModelError(
            f"the model {directory.name} has no completion branch: train one with voxel targets, "
            "and export it with `echosweep export --completion`"
        )
    state = safetensors.torch.load(read_model_file(directory, manifest, COMPLETION_FILENAME))
    config = CompletionConfig(
        int(state.pop(_CROP_SIZE_KEY)),
        bool(state.pop(_INTERACTION_KEY)),
        float(state.pop(_GROUND_Z_KEY)),
    )
    return config, state
